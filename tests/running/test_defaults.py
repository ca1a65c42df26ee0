"""Which pairs a command takes, and what it refuses."""

import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

import dialoc
from dialoc import DialocError, contrasts
from dialoc.contrasts.shifts import find_shift
from dialoc.registry import analyses
from dialoc.results import load_run
from dialoc.running import shell
from dialoc.running.planning import Job
from tests.support import command, data, refused


@pytest.fixture
def by_topic(d1):
    ids = [f"{topic}-{number}" for topic in ("kitchen", "sea", "school", "sport") for number in range(50)]
    pd.DataFrame({"id": ids, "text_a": d1.texts_a, "text_b": d1.texts_b}).to_csv("topics.csv", index=False)
    return ids


def taken(name, **settings):
    analysis = analyses()[name]
    where = {"corpus": "topics.csv"} if name == "geometry" else {"contrast": ("topics.csv",)}
    (read,) = analysis.prepare(analysis.settings(**where, **settings)).data
    return list(read.ids) if name == "geometry" else [pair.id for pair in read], read.provenance["taken"]


def test_the_default_draws_from_the_whole_file_and_a_limit_or_the_paper_takes_the_first(by_topic):
    for name, count in {"patching": 50, "heads": 60}.items():
        ids, how = taken(name)
        assert len(ids) == count and len({pair_id.split("-")[0] for pair_id in ids}) == 4
        assert how == f"{count} of 200 pairs, drawn at random" and ids != taken(name, seed=1)[0]
    assert taken("patching", limit=50) == (by_topic[:50], "the first 50 of 200 pairs")
    assert taken("patching", protocol="paper") == (by_topic[:50], "the first 50 usable of 200 pairs")
    assert taken("gap", limit=50, sample=60) == (by_topic[:50], "the first 50 of 200 pairs")
    assert taken("gap", limit=50, sample=20)[1] == "20 of the first 50 of 200 pairs, drawn at random"
    assert taken("gap") == taken("geometry") == (by_topic, "")


def test_geometry_draws_too_and_its_sentence_is_a_row_of_the_file(d1):
    rows = {"id": range(600), "text_a": d1.texts_a * 3, "text_b": d1.texts_b * 3}
    pd.DataFrame(rows).to_csv("topics.csv", index=False)
    ids, how = taken("geometry")
    assert len(ids) == 200 and max(map(int, ids)) > 500 and "at random" in how
    left_out = next(row for row in range(600) if str(row) not in ids)
    assert set(taken("geometry", sentence=left_out)[0]) == {*ids, str(left_out)}


def test_the_terminal_and_the_report_say_which_pairs_were_taken(by_topic, tiny, capsys):
    command("study", "--contrast", "topics.csv", "--model", tiny, "--limit", 12, "--out", "study")
    page = Path("study/report.html").read_text(encoding="utf-8")
    assert "topics: the first 12 of 200 pairs." in capsys.readouterr().err
    assert "the first 12 of 200 pairs" in page and "drawn at random" not in page


def slipped(contrast, row, by=1):
    """As after deleting `by` cells of side b, or inserting as many."""
    b = contrast.texts_b
    b = b[:row] + b[row + by :] + [""] * by if by > 0 else (b[:row] + [""] * -by + b[row:])[: len(b)]
    return contrast.texts_a, b


@pytest.mark.parametrize(
    "line",
    [
        "gap --contrast slipped.csv",
        "patching --contrast slipped.csv --limit 5",
        "study --contrast slipped.csv",
        "geometry --corpus slipped.csv",
        "decoupling --corpus slipped.csv",
        "contrasts import slipped.csv --out x.jsonl",
    ],
)
def test_every_command_refuses_shifted_rows_and_names_the_line(line, d1, capsys):
    pd.DataFrame(dict(zip(["Bokmål", "Nynorsk"], slipped(d1[:40], 12), strict=True))).to_csv("slipped.csv", index=False)
    assert "slipped.csv, line 14: from about here on" in refused(capsys, *line.split())


def test_shifted_lines_and_frames_are_refused_but_can_be_audited_or_meant(d1, capsys):
    sides = dict(zip(["text_a", "text_b"], slipped(d1[:40], 12), strict=True))
    for name, texts in sides.items():
        Path(name).write_text("\n".join(text or "." for text in texts))
    with pytest.raises(DialocError, match="line 13: "):
        contrasts.read_aligned({"nob": "text_a", "nno": "text_b"})
    with pytest.raises(DialocError, match="row 12: "):
        contrasts.audit(pd.DataFrame(sides))
    pd.DataFrame(sides).to_csv("slipped.csv", index=False)
    command("contrasts", "audit", "slipped.csv")
    assert "misaligned" in capsys.readouterr().out
    command("contrasts", "import", "slipped.csv", "--allow-shifted", "--out", "meant.jsonl")
    assert len(dialoc.load_contrast("meant.jsonl")) == 40


@given(st.sampled_from(["d1", "d2", "d3", "spelling"]), st.integers(0, 100), st.sampled_from([-3, -1, 1, 2, 5]))
def test_a_shift_is_found_near_where_it_begins(name, row, by):
    found, other = find_shift(*slipped(dialoc.load_contrast(name), row, by))
    assert other - found == by and row - 6 <= found <= row + (6 if name in ("d1", "spelling") else 40)


@pytest.mark.parametrize("seed", range(3))
def test_free_rewordings_unrelated_sides_and_frames_are_no_shift(seed):
    random = np.random.default_rng(seed)
    for name in ("d1", "d2", "d3", "spelling"):
        pairs = dialoc.load_contrast(name)
        assert find_shift(pairs.texts_a, pairs.texts_b) is None
        assert find_shift(*(list(random.choice(texts, 5000)) for texts in (pairs.texts_a, pairs.texts_b))) is None
    frames = [f"The {animal} {verb} the" for animal in ("dog", "cat", "owl") for verb in ("saw", "ate", "had")] * 5
    assert find_shift([f"{frame} color." for frame in frames], [f"{frame} lorry." for frame in frames]) is None


def test_a_counterbalanced_set_is_no_shift_and_a_slip_near_the_end_is(d1):
    names = [
        (first, second) for first in ("Mary", "Christopher", "Ann", "Bartholomew") for second in ("Jo", "Wilhelmina")
    ]
    both_ways = [f"{x} helped {y}." for pair in names for x, y in (pair, pair[::-1])]
    assert find_shift(both_ways, [both_ways[row ^ 1] for row in range(len(both_ways))]) is None
    assert find_shift(*slipped(d1[:40], 36)) == (36, 37)
    assert find_shift(d1.texts_a[:40], [*d1.texts_b[:39], ""]) is None


@pytest.mark.slow
def test_no_real_corpus_is_taken_for_shifted():
    corpora = [
        dialoc.load_corpus(
            "ntrex", ["eng-US", "eng-GB", "nob", "nno", "por", "por-BR", "zho-CN", "zho-TW"], path=data("ntrex")
        ),
        dialoc.load_corpus("german", path=data("tatoeba")),
        dialoc.load_corpus("finnish-kven", path=data("tatoeba")),
        dialoc.load_corpus("flores", ["arabic"], path=data("flores200_dataset.tar.gz")),
    ]
    for corpus in corpora:
        first, *others = corpus.columns.values()
        assert not [found for other in others if (found := find_shift(first, other))], corpus.name


WORDS = st.sampled_from(
    ["-ise", "--ize", "-h", "-", "--", "-1", "-1a", "-limit", "a b", "--choices", "--x=-y", "'", "ja", "$HOME"]
)


@given(st.lists(WORDS, min_size=2, max_size=4, unique=True), WORDS, WORDS)
def test_every_printed_command_parses_to_its_settings(choices, reply, name):
    analysis = analyses()["task"]
    values = {"choices": tuple(choices), "chat": True, "reply": reply, "template": (f"{name} {{text}}",)}
    experiment = analysis.prepare(analysis.settings(contrast=("d1",), model=(name,), limit=2, **values))
    job = Job(analysis, experiment, name, None, None, Path())
    assert shell.parse(analysis.settings, shlex.split(job.command)[2:], "dialoc") == experiment.settings
    typed = shell.parse(analysis.settings, ["--choices", "-ise", "-ize", "--out", "-run"], "dialoc")
    assert typed == replace(analysis.settings(), choices=("-ise", "-ize"), out=Path("-run"))


def test_a_flag_that_lacks_a_dash_is_no_value():
    with pytest.raises(SystemExit):
        shell.parse(analyses()["task"].settings, ["--choices", "a", "b", "-limit", "3"], "dialoc")


def test_a_studys_recorded_command_runs(tiny, capsys):
    Path("s.toml").write_text(f"model = '{tiny}'\n[task]\ncontrast = 'd1'\nlimit = 2\nchoices = ['-ise', '-ize']")
    command("study", "s.toml")
    (run,) = map(load_run, Path("runs/s/tiny").iterdir())
    command(*shlex.split(run.record["command"])[1:], "--out", "again")
    assert load_run("again").record["key"] == run.record["key"]
