from pathlib import Path

import numpy as np
import pytest
import torch

from dialoc import Contrast, DialocError, Pair, patching
from dialoc.causal.alignment import decision_points
from dialoc.models.encoders import Encoder
from dialoc.patching.site_view import findings, summary
from dialoc.results import load_run
from tests.support import (
    BACKENDS,
    command,
    downloaded,
    plain_activations,
    plain_logits,
    plain_patched,
    plain_transfer,
    refused,
    tokenizer,
    torch_hook,
    twins,
)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("architecture", ["qwen3", "gemma3", "gpt2"])
@pytest.mark.parametrize("component", ["attn", "mlp", "head"])
def test_each_component_in_reverse_equals_a_plain_rerun(component, architecture, backend, d1):
    model, plain = twins(architecture, backend)
    sweep = patching.layer_sweep(model, d1[:2], component=component, reverse=True)
    heads = range(4) if component == "head" else [None]
    expected = np.stack(
        [plain_transfer(plain, d1[:2].swapped(), component=component, head=head) for head in heads], axis=2
    )
    assert sweep.method == "forks"
    np.testing.assert_allclose(sweep.transfer, expected.reshape(2, -1), atol=1e-3)
    with model.hooks(("blocks.0.hook_resid_pre", lambda activation, hook: None)):
        rerun = patching.layer_sweep(model, d1[:2], component=component, reverse=True)
    np.testing.assert_allclose(rerun.transfer, sweep.transfer, atol=1e-3)


def test_decision_points_cut_just_before_the_forms_part():
    real = downloaded("smollm2-135m").tokenizer()
    pair = Pair(
        "Jeg vet ikke om de kommer hit, men han ser en bil.", "Eg vet ikkje om dei kjem hit, men han ser no ein bil."
    )
    points, passed = decision_points(Encoder(real), Contrast("x", [pair]))
    assert [(point.word_a, point.word_b) for point in points] == [("ikke", "ikkje"), ("kommer", "kjem")]
    for point in points:
        assert pair.text_a.startswith(real.decode([*point.case.target, point.case.answer_a[0]]))
        assert pair.text_b.startswith(real.decode([*point.case.source, point.case.answer_b[0]]))
        assert point.case.answer_a[0] != point.case.answer_b[0] and real.decode(point.case.target[-1:]) == real.decode(
            point.case.source[-1:]
        )
    assert passed == {
        "the text before it is the same": 1,
        "one form's tokens begin the other's": 1,
        "the words do not align one to one": 2,
    }


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_decision_curve_equals_a_plain_rerun(backend, d1):
    model, plain = twins("llama", backend)
    margins = []
    for point in decision_points(Encoder(tokenizer()), d1[:6])[0]:
        logits = plain_patched(plain, point.case.target, point.case.source, range(4))
        margins.append((logits[:, point.case.answer_b[0]] - logits[:, point.case.answer_a[0]]).numpy())
    m, sweep = np.array(margins), patching.decision_sweep(model, d1[:6])
    expected = (m[:, 2:] - m[:, :1]).sum(axis=0) / (m[:, 1] - m[:, 0]).sum()
    np.testing.assert_allclose(sweep.curves(fewest=99)["transfer"], expected, atol=1e-3)
    assert sweep.preferences()["share"][0] == (m[:, 1] > m[:, 0]).mean() and len(m) > 10


def test_the_decision_null_takes_side_a_of_the_other_sentence():
    model, plain = twins()
    pairs = Contrast("x", [Pair("Jeg ser ikke", "Eg ser ikkje"), Pair("Hun vil ikke", "Ho vil ikkje")])
    first, second = decision_points(Encoder(tokenizer()), pairs)[0]
    logits = plain_patched(plain, first.case.target, second.case.target, range(4))
    null = patching.decision_sweep(model, pairs, null=True)
    np.testing.assert_allclose(
        null.m_patched[0], logits[2:, first.case.answer_b[0]] - logits[2:, first.case.answer_a[0]], atol=1e-3
    )
    np.testing.assert_allclose(null.points["m_b"], patching.decision_sweep(model, pairs).points["m_b"], atol=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("component", ["resid", "mlp"])
def test_the_position_map_equals_a_plain_rerun(component, backend):
    model, plain = twins("llama", backend)
    pair = Pair("Han sa at jeg ikke kommer.", "Han sa at eg ikkje kjem.")
    values, source = plain_activations(plain, pair.text_b, component)

    def kl():
        return float(
            torch.distributions.kl_divergence(
                *(torch.distributions.Categorical(logits=x[-1]) for x in (plain_logits(plain, pair.text_a), source))
            )
        )

    table, baseline = patching.position_map(model, pair, component=component).to_frame(), kl()
    for row in table.itertuples():
        with torch_hook(
            plain, row.layer, component, lambda x, r=row: x[0, r.position].copy_(values[r.layer, r.source_position])
        ):
            assert row.transfer == pytest.approx(1 - kl() / baseline, abs=1e-3)
    assert (table.query("position == 0")["transfer"] == 0).all() and table["transfer"].abs().max() > 0.05


def test_a_contrast_without_a_decision_point():
    with pytest.raises(DialocError, match="no decision point.*1 where the text before it is the same"):
        patching.decision_sweep(twins()[0], Contrast("x", [Pair("Han ser ikke noe.", "Han ser ikkje noe.")]))


@pytest.mark.parametrize(
    ("flags", "column"),
    [
        (["--at", "decision", "--null", "--limit", 30], "m_patched"),
        (["--component", "head", "--contrast", "d1", "--limit", 3, "--null"], "head"),
        (["--at", "positions", "--pair", 120, "--reverse"], "source_token"),
    ],
)
def test_the_commands(flags, column, tiny, other_tiny, capsys):
    command("patching", "--model", tiny, other_tiny, "--out", "run", *flags)
    assert column in load_run("run/tiny").table("patching") and Path("run/comparison/comparison.png").exists()
    command("patching", "--model", tiny, "--limit", 2, "--contrast", "d1", "--out", "plain")
    assert "one experiment" in refused(capsys, "compare", "plain", "run/tiny")


def test_a_commit_layer_is_quoted_with_its_null_and_only_for_a_clear_preference(tiny):
    command("patching", "--model", tiny, "--at", "decision", "--null", "--limit", 30, "--out", "run")
    run = load_run("run")
    layer = run.table("commit_layers").set_index("threshold")["layer"][0.5]
    null = run.table("null_curves").set_index(["words", "layer"])["transfer"]["(all)", layer]
    run.write_table("preferences", run.table("preferences").assign(low=0.6, gap_low=0.1, p=0.01))
    assert [*findings(run)][-1].control_value == pytest.approx(null)
    run.write_table("preferences", run.table("preferences").assign(gap_low=-0.1))
    fits, commits = findings(run)
    assert (fits.outcome, commits.outcome) == ("not found", "untested") and np.isnan(commits.value)
    assert "does not show that the model knows a variety" in fits.sentence


def test_words_without_a_clear_gap_get_no_commit_layer(tiny):
    command("patching", "--model", tiny, "--at", "decision", "--limit", 100, "--out", "run")
    run = load_run("run")
    preferences = run.table("preferences")
    clear = preferences.index % 2 == 0
    run.write_table("preferences", preferences.assign(gap_low=np.where(clear, 0.1, -0.1)))
    assert len(clear) > 1 and summary(run)["50% layer"].notna().tolist() == clear.tolist()
