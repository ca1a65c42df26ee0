import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from dialoc.contrasts import Contrast
from dialoc.results import load_run
from tests.support import command, contents, refused, tokenizer


def test_one_module_and_one_line_make_a_whole_analysis(lengths, tiny, other_tiny, d1, capsys, monkeypatch):
    for arguments in (["--help"], ["lengths", "--help"]):
        with pytest.raises(SystemExit, match="0"):
            command(*arguments)
    printed = capsys.readouterr().out
    assert "lengths     count tokens" in printed and "--contrast" in printed

    Path("s.toml").write_text(f"model = ['{tiny}', '{other_tiny}']\n[lengths]\ncontrast = 'd1'\nlimit = 5")
    count, counted = lengths.extra_tokens, []

    def interrupted_once(model, pair):
        counted.append(pair.id)
        if len(counted) == 4:
            raise KeyboardInterrupt
        return count(model, pair)

    monkeypatch.setattr(lengths, "extra_tokens", interrupted_once)
    with pytest.raises(SystemExit, match="130"):
        command("study", "s.toml")
    command("study", "s.toml")
    ids = [pair.id for pair in d1[:5]]
    assert counted == [*ids[:4], *ids[3:], *ids]

    sizes = [len(tokenizer()(pair.text_b)["input_ids"]) - len(tokenizer()(pair.text_a)["input_ids"]) for pair in d1[:5]]
    comparison = load_run("runs/s/comparison-lengths").table("comparison")
    assert comparison[["model", "value"]].values.tolist() == [["tiny", sum(sizes) / 5], ["other", sum(sizes) / 5]]
    page = Path("runs/s/report.html").read_text()
    assert f"Bokmål vs Nynorsk: b takes {sum(sizes) / 5:.1f} more tokens" in page
    assert 'alt="A chart of lengths."' in page
    command("compare", *Path("runs/s").glob("*/lengths-*"), "--out", "both")
    assert len(load_run("both").table("comparison")) == 2


def test_one_declaration_makes_a_claim_that_is_tested_compared_and_reported(lengths, tiny, other_tiny, d1, capsys):
    longer = Contrast("longer", [(pair.text_a, f"{pair.text_b} Ja, det er sant.") for pair in d1[:40]])
    longer.save("longer.jsonl")
    longer.swapped().save("shorter.jsonl")
    for name, outcome in {"longer.jsonl": "found", "shorter.jsonl": "not found"}.items():
        command("lengths", "--model", tiny, "--contrast", name, "--limit", 40, "--out", outcome)
        assert load_run(outcome).findings()[["claim", "outcome"]].values.tolist() == [["is longer", outcome]]
        assert f"[{outcome}]" in capsys.readouterr().out
    command("lengths", "--model", tiny, other_tiny, "--contrast", "longer.jsonl", "--out", "both")
    (compared,) = load_run("both/comparison").findings().itertuples()
    assert compared.outcome == "not found" and "differ in the extra tokens" in compared.sentence
    command("report", "found")
    assert "The same pairs with their sides swapped at random." in Path("report.html").read_text()


def test_what_the_example_of_the_last_release_imports_is_still_there():
    from dialoc.results.findings import Estimate, finding
    from dialoc.results.views import View

    assert finding("d1", "is longer", "by {value:.1f}.", Estimate(2.0)).sentence == "d1: by 2.0." and View().title == ""


def test_a_changed_method_gets_a_new_folder_and_an_older_run_is_shown_as_it_is(lengths, tiny, capsys, monkeypatch):
    base = ["lengths", "--model", tiny, "--limit", 3]
    command(*base)
    command(*base, "--out", "my run")
    before = contents("my run")
    monkeypatch.setattr(lengths, "ANALYSIS", replace(lengths.ANALYSIS, method_version=2))
    command(*base)
    assert len(list(Path("runs/tiny").iterdir())) == 2

    capsys.readouterr()
    command(*base, "--out", "my run")
    printed = capsys.readouterr()
    assert "older version of the method" in printed.err and "more tokens" in printed.out
    assert "holds another run" in refused(capsys, *base, "--out", "my run", "--seed", 1)
    assert "holds another run" in refused(capsys, *base, "--out", "my run", "--limit", 4)
    assert contents("my run") == before
    command("compare", "my run", *Path("runs/tiny").iterdir(), "--out", "mixed")
    assert "differ in the version of the method" in capsys.readouterr().out

    command(*shlex.split(printed.err.partition("anew: dialoc ")[2]))
    assert load_run("my run").method_version == 2


def test_steps_of_an_older_method_are_not_taken_up(lengths, tiny, monkeypatch):
    base = ["lengths", "--model", tiny, "--limit", 3, "--contrast", "d1", "--out", "run"]
    count, offsets = lengths.extra_tokens, [1000, 1000]
    with monkeypatch.context() as older, pytest.raises(IndexError):  # at the third pair
        older.setattr(lengths, "extra_tokens", lambda *own: {"extra": count(*own)["extra"] + offsets.pop()})
        command(*base)
    assert len(list(Path("run/partial").iterdir())) == 2
    monkeypatch.setattr(lengths, "ANALYSIS", replace(lengths.ANALYSIS, method_version=2))
    command(*base)
    assert load_run("run").table("lengths")["extra"].max() < 100 and not Path("run/partial").exists()
