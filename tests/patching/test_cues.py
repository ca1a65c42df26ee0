import numpy as np
import pytest

import dialoc
from dialoc import DialocError, behaviour, patching
from dialoc.cues.choices import cued_choices
from dialoc.results import load_run
from tests.support import BACKENDS, command, plain_patched, twins


def plain_m(plain, target, source, **site):
    logits = plain_patched(plain, list(target.context), list(source.context), range(4), **site)
    return (logits[:, target.token_b] - logits[:, target.token_a]).numpy()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_sweep_and_its_null_equal_a_rerun_with_plain_hooks(architecture, backend, d1):
    (model, plain), pairs = twins(architecture, backend), d1[:5]
    cases, _ = cued_choices(model, pairs, 2, 0)
    sweep, null, heads = (
        patching.cue_sweep(model, pairs, cues=2, **options) for options in ({}, {"null": True}, {"component": "head"})
    )
    expected = np.stack([plain_m(plain, case.after_a, case.after_b) for case in cases])
    assert sweep.method == "forks" and len(cases) == 10
    assert np.hstack([sweep.points[["m_a", "m_b"]], sweep.m_patched]) == pytest.approx(expected, abs=1e-4)
    pooled = (expected[:, 2:] - expected[:, :1]).sum(axis=0) / (expected[:, 1] - expected[:, 0]).sum()
    assert sweep.curves()["transfer"].to_numpy() == pytest.approx(pooled, abs=1e-3)
    from_other_cue = [plain_m(plain, case.after_a, cases[n ^ 1].after_a)[2:] for n, case in enumerate(cases)]
    assert null.m_patched == pytest.approx(np.stack(from_other_cue), abs=1e-4)
    one_head = [plain_m(plain, case.after_a, case.after_b, component="head", head=2)[2:] for case in cases]
    assert heads.m_patched[:, 2::4] == pytest.approx(np.stack(one_head), abs=1e-4)


def test_gap_and_the_sweep_measure_the_same_choices(d1):
    model = twins()[0]
    ours, theirs = patching.cue_sweep(model, d1[:16]).preferences(), behaviour.gap(model, d1[:16]).preferences()
    assert ours.iloc[0, 2:].tolist() == pytest.approx(theirs.iloc[0, 2:].tolist(), abs=1e-4)


def test_a_null_must_be_one_and_needs_two_cues(d1):
    model = twins()[0]
    sweep = patching.cue_sweep(model, d1[:4])
    for other in (sweep, patching.cue_sweep(model, d1[:4], null=True, component="mlp")):
        with pytest.raises(DialocError, match="null"):
            sweep.against(other)
    with pytest.raises(DialocError, match="no choice has two cues"):
        patching.cue_sweep(model, d1[:4], cues=1, null=True)


@pytest.mark.parametrize("flags", [["--at", "cue"], ["--at", "cue", "--component", "head"], ["--at", "decision"]])
def test_a_contrast_with_nothing_to_patch_is_untested_and_the_run_goes_on(flags, tiny, other_tiny):
    dialoc.Contrast("lone", [("Jeg vet.", "Jeg vet det.")]).save("lone.jsonl")
    command(
        "patching", "--model", tiny, other_tiny, "--contrast", "lone.jsonl", "d1", "--limit", 16, *flags, "--out", "run"
    )
    run = load_run("run/tiny")
    findings = run.findings().set_index("contrast")
    assert set(findings.loc["lone", "outcome"]) == {"untested"} and set(run.table("null_curves")["contrast"]) == {"d1"}
    # An untrained model shows no shift, and so its curve is not read.
    assert findings.loc["d1", "outcome"].tolist() == ["not found", "untested"]
    assert set(load_run("run/comparison").findings()["outcome"]) == {"untested"}


def test_a_null_alone_claims_nothing_and_reversing_turns_the_names_round(d1):
    model = twins()[0]
    for sweep in (patching.cue_sweep, patching.decision_sweep):
        (only,) = sweep(model, d1[:20], null=True).findings().itertuples()
        assert (only.claim, only.outcome) == ("null transfers", "untested")
    unnamed = [(pair.text_a, pair.text_b) for pair in d1[:4]]
    assert (
        "A cue in side a shifts the choice toward side a"
        in patching.cue_sweep(model, unnamed, reverse=True).findings()["sentence"][0]
    )
