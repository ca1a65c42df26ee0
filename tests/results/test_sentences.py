"""What findings and reports say: no more than was tested, and the same in every place."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from placebos import language

import dialoc
from dialoc import Contrast, steering
from dialoc.causal.claims import shift_finding
from dialoc.contrasts.varieties import variety
from dialoc.cues.claims import preferences
from dialoc.decoupling import Task
from dialoc.decoupling.claims import PROBE, penalty_acts
from dialoc.results import Estimate, load_run
from dialoc.results.findings import finding
from dialoc.steering.claims import steering_findings
from tests.support import command


def page_text():
    return re.sub("<[^>]+>", "", Path("report.html").read_text(encoding="utf-8"))


def test_unnamed_sides_read_well_and_a_cheaper_variety_is_a_finding(capsys):
    for part in (language.trained_weights(), language.tokenizer()):
        part.save_pretrained("knowing")
    language.varieties(np.random.default_rng(0), 50).swapped().save("pairs.jsonl")
    for analysis in (["gap"], ["probes"], ["patching", "--at", "cue"]):
        command(*analysis, "--model", "knowing", "--contrast", "pairs.jsonl", "--out", f"runs/{analysis[0]}")
    command("report", "runs", "--out", "report.html")
    for text in (page_text(), capsys.readouterr().out):
        assert "the second wording" in text and not re.search(r"\b(the|a) the\b", text, re.IGNORECASE)
        assert "The second wording is easier for knowing" in text and "not clearly harder" not in text
    assert re.search(r"found\s+pairs: The second wording is easier", page_text())
    probed = load_run("runs/probes").findings().set_index("claim").loc["beats surface"]
    assert probed.outcome == "not found" and f"the best control, {probed.control} (" in page_text()


def test_a_choice_is_named_and_judged_by_its_words(tiny):
    Contrast("roads", [("The truck came.", "The lorry came."), ("A red elevator.", "A red lift.")]).save("roads.jsonl")
    for analysis, table in ((["gap"], "cues"), (["patching", "--at", "cue"], "patching")):
        command(*analysis, "--model", tiny, "--contrast", "roads.jsonl", "--out", f"runs/{analysis[0]}")
        assert set(load_run(f"runs/{analysis[0]}").table(table)["word_b"]) == {"lorry", "lift"}
    command("report", "runs", "--out", "report.html")
    chances = 1 / (1 + np.exp(-load_run("runs/gap").table("cues")["whole_b"]))
    assert "chances for those two words" in page_text()
    assert any(f"and {100 * chance:.3g}% after" in page_text() for chance in chances)


def test_no_finding_stands_beside_an_interval_that_holds_its_null():
    """One huge shift widens the interval, and leaves the swap test as sure as it was."""
    passed_test, found = 0, 0
    for seed in range(40):
        shifts = np.random.default_rng(seed).lognormal(sigma=1.5, size=12)
        cases = pd.DataFrame({"m_a": 0.0, "m_b": shifts, "unit": range(12)})
        row = preferences("pairs", cases, seed).iloc[0]
        result = shift_finding(row, "the metric")
        assert (result.outcome == "found") == (result.low > 0) == ("is higher" in result.sentence)
        passed_test, found = passed_test + (row.p < 0.05), found + (result.outcome == "found")
    assert 0 < found < passed_test == 40


def test_a_measure_that_misses_real_text_leaves_the_continuations_untested():
    pairs = language.varieties(np.random.default_rng(0), 60)
    options = {"layers": [2], "strengths": [1], "erase": False, "max_new_tokens": 1, "cues": 2}
    result = steering.sweep(language.trained(), *pairs.split(0.5), **options)

    def outcome(rate_of_b):
        rates, table = {"a": 0.0, "b": rate_of_b}, result.table.assign(rate_p=0.5)
        return list(steering_findings(result.preferences.iloc[0], {}, "ab", table, rates))[2].outcome

    assert (outcome(0.09), outcome(0.9)) == ("untested", "not found")


@pytest.mark.parametrize(
    ("ratios", "outcome"),
    [([0.3], "untested"), ([0.9], "not found"), ([0.3, 0.35], "found"), ([0.3, 0.75], "not found")],
)
def test_a_penalty_acts_only_beyond_the_luck_of_its_seeds(ratios, outcome):
    value = np.mean(ratios)
    row = {"value": value, "low": value - 0.01, "high": value + 0.01, "worst_seed": max(ratios), "seeds": len(ratios)}
    rows = pd.DataFrame(row | {"measure": ["all", PROBE], "own": 1, "baseline": 1, "units": 20, "doses": 1})
    assert penalty_acts("online", rows).outcome == outcome


def test_a_number_is_rounded_alike_as_a_share_and_as_a_percentage():
    for count in range(201):
        share = count / 200
        sentence = finding("", "", "{value:.2f} {control_value:.0%}", Estimate(share), control=("", share)).sentence
        assert sentence == f"{Estimate(share):.2f} {Estimate(share):.0%}"
        assert sentence == f"{(count + 1) // 2 / 100:.2f} {(count + 1) // 2}%"


def test_a_dialect_is_shown_by_its_name_and_asked_for_by_its_place():
    assert variety("arz").name == "Egyptian Arabic" and variety("Egypt") == variety("arz")
    texts = {"MSA": [f"جملة {n}" for n in range(40)], "arz": [f"كلام {n}" for n in range(40)]}
    prompt = Task.of(dialoc.Corpus("arabic", texts)).prompt(("MSA", "arz"), "نص")
    assert prompt == "Rewrite the following MSA sentence to the dialect of Egypt:\nMSA: نص\nEgypt:"
