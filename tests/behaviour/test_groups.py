from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from placebos import language
from placebos.language import COMMON, FORMS
from scipy.stats import alexandergovern

import dialoc
from dialoc import Corpus, DialocError, behaviour
from dialoc.behaviour.reply_counts import rise_by_group
from dialoc.inference import Units
from dialoc.models import scoring
from dialoc.results import load_run
from dialoc.running.study_file import read_study
from dialoc.stats import holm
from tests.support import command, plain_logits, refused, tokenizer, twins


def labelled(contrast, labels, **columns):
    pairs = zip(contrast, labels, strict=False)
    return contrast.with_pairs(replace(pair, columns={"kind": label, **columns}) for pair, label in pairs)


def mixed():
    """Pairs of the two varieties, pairs of words that belong to neither, and three that are too few to test."""
    random = np.random.default_rng(0)
    starts, words = (" ".join(random.choice(COMMON, 5)) for _ in range(30)), random.permutation(COMMON).reshape(30, 2)
    neither = [(f"{start} {a}.", f"{start} {b}.") for start, (a, b) in zip(starts, words, strict=True)]
    pairs = [(pair.text_a, pair.text_b) for pair in language.varieties(random, 44, differences=2)] + neither
    return labelled(dialoc.Contrast("pairs", pairs), ["few"] * 3 + [""] + ["Real", "real "] * 20 + ["neither"] * 30)


def test_the_spread_has_the_p_of_an_analysis_of_variance_and_is_not_fooled_by_a_noisy_group_or_by_copies():
    random, groups = np.random.default_rng(0), np.repeat([0, 1, 2], 40)
    for shift in (0, 0.3, 0.6):
        values = random.normal(size=120) + shift * (groups == 1)
        p = Units(range(120)).spread_p(groups, values, np.ones(120))
        assert p == pytest.approx(alexandergovern(*values.reshape(3, 40)).pvalue, abs=0.03)
        assert Units([*range(120)] * 5).spread_p([*groups] * 5, [*values] * 5, np.ones(600)) == p
    noisy = np.arange(72) < 12
    ps = [Units(range(72)).spread_p(noisy, random.normal(size=72) * (1 + 4 * noisy), np.ones(72)) for _ in range(20)]
    assert np.mean(np.array(ps) < 0.05) <= 0.2


def test_the_gap_by_group_is_the_mean_of_its_own_cases_and_a_small_group_is_untested():
    pairs = mixed()
    found = behaviour.gap(language.trained(), pairs, by="kind", cues=2)
    kind = {pair.id: pair.columns["kind"].strip().replace("real", "Real") or None for pair in pairs}
    cases = found.cues.assign(shift=found.cues.eval("m_b - m_a"))
    of_cue, of_choice = cases["cue_id"].map(kind), cases["pair_id"].map(kind)
    table = found.by_group.set_index("group")
    assert table["value"].to_dict() == pytest.approx(cases["shift"].groupby(of_choice).mean().to_dict())
    crossed = found.groups.set_index(["cue_group", "choice_group"])["shift"]
    assert crossed.to_dict() == pytest.approx(cases["shift"].groupby([of_cue, of_choice]).mean().to_dict())
    assert table["tested"].to_dict() == {"Real": True, "few": False, "neither": True} and np.isnan(table["low"]["few"])
    last = found.findings().iloc[-1]
    assert (last.claim, last.outcome) == ("groups differ", "found") and "highest for Real" in last.sentence
    assert last.sentence.endswith("Too few units to test: few.")
    assert "untested" in found.plot(Figure().subplots()).get_yticklabels()[1].get_text()


def test_one_group_is_untested_and_too_many_are_refused(d1):
    assert (
        behaviour.gap(twins()[0], labelled(d1, "x" * 14), by="kind", cues=1).findings()["outcome"].iloc[-1]
        == "untested"
    )
    with pytest.raises(DialocError, match="over the limit of 50"):
        behaviour.gap(twins()[0], labelled(d1, range(60)), by="kind")


@pytest.mark.parametrize("answer", ["label", None])
def test_a_task_finds_the_group_in_which_the_answers_change(answer, d1, monkeypatch):
    pairs = labelled(d1, "xy" * 24, label="ja")
    misleading = {pair.text_b for pair in pairs[::2]}

    def answering(_, answered, label):
        texts = [tokenizer().decode(tokens[1:]).rsplit(" ", 1) for tokens, _ in answered]
        return np.array([float((word == "nei") == (prompt in misleading)) for prompt, word in texts])

    monkeypatch.setattr(scoring, "answer_logprobs", answering)
    found = behaviour.task(twins()[0], pairs, answer=answer, choices=["ja", "nei"], by="kind")
    assert found.by_group["value"].abs().tolist() == [1, 0] and found.findings()["outcome"].iloc[-1] == "found"


def test_replies_rise_after_the_cues_of_the_real_group_alone():
    options = {"samples": 140, "marks": 999, "max_new_tokens": 8, "cues": 1, "drift": 0, "words": FORMS}
    found = behaviour.replies(language.trained(), mixed(), by="kind", **options)
    rise = found.by_group.set_index("group")["value"]
    assert rise["Real"] > 0.3 > abs(rise["neither"]) and found.findings()["outcome"].iloc[-1] == "found"


def test_equal_rises_do_not_differ_for_the_numbers_of_their_marks():
    random, rows = np.random.default_rng(0), []
    for number in range(80):
        for cue, share, marks in zip("ab", (0.2, 0.8), (5, 45) if number % 2 else (10, 10), strict=True):
            of_b = random.binomial(marks, share)
            rows.append((cue, marks - of_b, of_b, *[str(number)] * 3))
    replies = pd.DataFrame(rows, columns=["cue", "marks_a", "marks_b", "unit", "cue_unit", "cue_id"])
    table = rise_by_group(replies, "kind", {str(number): "xy"[number % 2] for number in range(80)}, 0)
    assert table["value"].tolist() == pytest.approx([0.6, 0.6], abs=0.08) and table["p"][0] > 0.05


def three_varieties(rows=40):
    """`odd` is `base` with another word of no variety in one place."""
    random = np.random.default_rng(0)
    pairs, odd = language.varieties(random, rows, differences=2), []
    for text in pairs.texts_a:
        replaced = random.choice([word for word in text[:-1].split() if word in COMMON])
        odd.append(text.replace(replaced, random.choice([word for word in COMMON if word not in text]), 1))
    return Corpus("three", {"base": pairs.texts_a, "real": pairs.texts_b, "odd": odd})


def test_each_varietys_cues_are_crossed_with_each_ones_choices():
    corpus, plain = three_varieties(), language.trained_weights()
    found = behaviour.confusion(language.trained(), corpus, cues=2)
    table = found.table.set_index(["cue_variety", "choice_variety"])
    assert list(found.gaps) == [("base", "real"), ("base", "odd"), ("real", "odd")] and len(table) == 4
    assert table["low"]["real", "real"] > table["high"].drop(("real", "real")).abs().max()

    shifts, words = [], language.tokenizer()
    for case in found.gaps["base", "real"].cues.itertuples():
        leads = [corpus.columns[name][int(case.cue_id)] for name in ("base", "odd")]
        if {case.word_a, case.word_b} & (set(leads[0][:-1].split()) ^ set(leads[1][:-1].split())):
            continue
        start = corpus.columns["base"][int(case.pair_id)].partition(case.word_a)[0]
        a, b = words(f"{case.word_a} {case.word_b}")["input_ids"]
        logits = [plain_logits(plain, words(f"{lead} {start}")["input_ids"])[-1] for lead in leads]
        shifts.append(float(logits[1][b] - logits[1][a] - logits[0][b] + logits[0][a]))
    assert (table["shift"]["odd", "real"], table["cases"]["odd", "real"]) == pytest.approx(
        (np.mean(shifts), len(shifts)), abs=1e-3
    )

    parts = ["p", "evened_all_p", "evened_p", "unshared_p"]
    alone = [replace(gap, correction=(1, 1)).preferences()[parts].max(axis=None) for gap in found.gaps.values()]
    assert [gap.preferences()[parts].max(axis=None) for gap in found.gaps.values()] == pytest.approx(holm(alone))
    verdicts = found.findings().query("claim == 'follows cue'")
    assert verdicts["outcome"].tolist()[:2] == ["found", "not found"] and "Holm" in verdicts["sentence"].iloc[0]


def test_the_commands_write_the_tables_and_figures_into_a_report(knowing, capsys):
    mixed().save("pairs.jsonl")
    pd.DataFrame(three_varieties(24).columns).rename(columns={"odd": "o/<b>d"}).to_csv("three.csv", index=False)
    base = ["--model", knowing, "--contrast", "pairs.jsonl", "--by", "kind", "--out"]
    command("gap", *base, "runs/gap", "--cues", 1)
    command("task", *base, "runs/task", "--choices", *COMMON[:2])
    command("replies", *base, "runs/replies", "--cues", 1, "--samples", 9, "--max-new-tokens", 2)
    for name in ("gap", "task", "replies"):
        run = load_run(f"runs/{name}")
        assert "by_group" in run.figures and run.findings()["claim"].iloc[-1] == "groups differ"
    assert {"contrast", "cue_group", "choice_group", "shift", "low", "high"} < set(load_run("runs/gap").table("groups"))
    varieties = ["--corpus", "three.csv", "--varieties", "base", "real", "o/<b>d"]
    command("gap", "--model", knowing, *varieties, "--cues", 1, "--out", "runs/corpus")
    run = load_run("runs/corpus")
    assert len(run.table("confusion")) == 4 and len(run.table("ratios")) == 3 and "confusion" in run.figures
    assert "Next: dialoc report" in capsys.readouterr().out.splitlines()[-1]
    command("report", "runs", "--out", "report.html")
    assert "<b>d" not in Path("report.html").read_text(encoding="utf-8")
    assert "takes the place of --contrast" in refused(capsys, "gap", *varieties, "--contrast", "d1")


@pytest.mark.slow
def test_the_one_command_takes_a_corpus(knowing):
    pd.DataFrame(three_varieties(60).columns).to_csv("three.csv", index=False)
    command("study", "--model", knowing, "--corpus", "three.csv", "--varieties", "base", "real", "odd", "--out", "s")
    (gap,), (circuit,), (probes,) = (
        [load_run(p) for p in Path("s/knowing").glob(f"{n}-*")] for n in ("gap", "circuit", "probes")
    )
    assert "confusion" in gap.tables and list(circuit.datasets) == ["three-base-real"] and len(probes.datasets) == 2
    assert read_study(Path("s/study.toml"), {}).entries[0].settings.corpus == "three.csv"


def test_a_studys_shared_corpus_does_not_reach_the_gap():
    Path("s.toml").write_text('corpus = "d1"\ncontrast = "d2"\n[geometry]\n[[gap]]\n[[gap]]\ncorpus = "d3"\n')
    _, plain, crossed = (entry.settings for entry in read_study(Path("s.toml"), {}).entries)
    assert (plain.corpus, plain.contrast, crossed.corpus) == (None, ("d2",), "d3") and crossed.contrast != ("d2",)
