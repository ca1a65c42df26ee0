"""The quick part of benchmarks/placebo.py, and data that holds no variety."""

import re
from pathlib import Path

import pytest
from placebos.trials import TRIALS

from dialoc.results import load_run
from dialoc.results.views import every_claim
from tests.support import command

ROOT = Path(__file__).parents[1]
NO_VARIETY = ROOT / "tests/experiments/files/no_variety.csv"


@pytest.mark.slow
@pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: trial.run.__name__)
def test_a_claim_is_found_where_it_is_planted_and_seldom_in_its_placebo(trial):
    # A planted effect is missed now and then, so a miss gets more seeds.
    assert {"found"} in (set(trial.outcomes(seed, planted=True).values()) for seed in range(5))
    # A claim that passes 5% of its placebos would fail this once in 2,000 times.
    outcomes = [trial.outcomes(seed, planted=False) for seed in range(4)]
    for claim in trial.claims:
        assert [by_claim[claim] for by_claim in outcomes].count("found") <= 2, claim


def test_the_manual_and_the_benchmark_have_every_claim_with_its_placebo():
    built_in = {name: claim for name, claim in every_claim().items() if name != "is longer"}  # that one is a test's
    tests, placebos = (ROOT / "docs/claims.md").read_text(encoding="utf-8").split("## Placebos")
    in_tests = [line.split(" | ")[0] for line in tests.partition("## The tests")[2].splitlines() if line[:3] == "| `"]
    assert set(re.findall(r"`([^`]+)`", "".join(in_tests))) == built_in.keys()
    assert {claim for trial in TRIALS for claim in trial.claims} == built_in.keys()
    rows, placebo = set(), None
    for line in placebos.partition("### A made-up language")[2].splitlines():
        if len(cells := [cell.strip() for cell in line.split("|")]) > 4:
            placebo = cells[3] or placebo
            rows |= {(claim, placebo) for claim in re.findall("`([^`]+)`", cells[2])}
    assert {(claim, trial.placebo) for trial in TRIALS for claim in trial.claims} <= rows
    assert {(name, claim.placebo) for name, claim in built_in.items()} <= rows


@pytest.mark.parametrize(
    "arguments",
    [
        ["gap"],
        ["task", "--choices", "ja", "nei"],
        ["patching"],
        ["patching", "--at", "answer", "--answers", "ja", "nei"],
        ["patching", "--at", "cue"],
        ["patching", "--at", "decision"],
        ["patching", "--component", "mlp"],
        ["circuit"],
        ["route"],
        ["probes"],
        ["heads", "--top", 2],
        ["steering", "--layers", 1, "--strengths", 1, "--max-new-tokens", 2],
        ["replies", "--samples", 4, "--max-new-tokens", 2],
        ["remedies", "--samples", 4, "--max-new-tokens", 2, "--epochs", 1, "--remedy", "examples", "bias", "heads"],
        ["sae", "--width", 32, "--k", 4, "--epochs", 1],
        ["geometry", "--probe-tokens", 20, "--protocol", "paper"],
        ["evaluate", "--comet", "off"],
    ],
    ids=lambda arguments: " ".join(map(str, arguments[:3])),
)
def test_five_idioms_in_four_frames_give_no_finding(arguments, tiny):
    data = "--corpus" if arguments[0] in ("geometry", "evaluate") else "--contrast"
    command(*arguments, "--model", tiny, data, NO_VARIETY, "--out", "run")
    findings = load_run("run").findings().query("claim != 'reconstructs'")  # that one is about the SAE
    assert set(findings["outcome"]) == {"untested"} and findings["sentence"].str.contains("untested").all()
    assert set(findings["claim"]) <= {claim for trial in TRIALS for claim in trial.claims}
