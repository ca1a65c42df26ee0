from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score

import dialoc
from dialoc import DialocError, probes
from dialoc.contrasts.holdout import hold_out
from dialoc.models.pairs import tokenize_pairs
from dialoc.models.points import point
from dialoc.probes.ablation import Ablator
from dialoc.probes.heads import HeadEffects
from dialoc.protocols import CONTROLLED
from tests.support import BACKENDS, plain_activations, plain_logits, plain_model, tokenizer, torch_hook, twins


def plain_means(plain, contrast, first=0):
    texts = contrast.texts_a + contrast.texts_b
    return torch.stack([plain_activations(plain, text)[0][-1, first:].mean(dim=0) for text in texts]).numpy()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
def test_exact_ablation_equals_a_plain_pre_hook(architecture, backend, d1):
    model, plain = twins(architecture, backend)
    pairs, labels, folds = d1[:10], np.repeat([0, 1], 10), StratifiedKFold(5, shuffle=True, random_state=0)
    clean = plain_means(plain, pairs)
    table = probes.ablate_heads(model, pairs, heads=[(3, 0), (0, 1), (2, 3)], protocol="paper").to_frame()
    for row in table.itertuples():
        with torch_hook(plain, row.layer, "head", lambda z, head=row.head: z[:, :, head].zero_()):
            ablated = plain_means(plain, pairs)
        before, after = (
            cross_val_score(LogisticRegression(max_iter=2000), x, labels, cv=folds).mean() for x in (clean, ablated)
        )
        changes = []
        for train, test in folds.split(clean, labels):
            frozen = LogisticRegression(max_iter=2000).fit(clean[train], labels[train]).decision_function
            changes += list((frozen(ablated[test]) - frozen(clean[test])) * (2 * labels[test] - 1))
        assert (row.delta_accuracy, row.delta_margin) == pytest.approx((after - before, np.mean(changes)), abs=2e-3)


def test_mean_ablation_equals_a_plain_pre_hook(d1):
    model, plain = twins()
    ablator = Ablator(model, tokenize_pairs(model, d1[:4]), CONTROLLED)
    texts = d1[:4].texts_a + d1[:4].texts_b
    mean = torch.cat([plain_activations(plain, text, "head")[0][1, 1:, 2] for text in texts]).mean(dim=0)
    with torch_hook(plain, 1, "head", lambda z: z[:, 1:, 2].copy_(mean)):
        np.testing.assert_allclose(ablator.ablated(1, 2, ablator.head_means), plain_means(plain, d1[:4], 1), atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_pass_from_a_layer_runs_no_earlier_block(backend):
    stock = plain_model()
    calls = []
    stock.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: calls.append(1))
    model = dialoc.HookedModel(stock, tokenizer(), backend=backend)
    residuals, logits = plain_activations(twins()[1], "Jeg vet ikke.")
    calls.clear()
    torch.testing.assert_close(model.run_from(1, residuals[1]), logits, atol=1e-4, rtol=1e-4)
    assert not calls
    model.run_from(0, residuals[0])
    assert calls


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("component", ["head", "resid", "mlp"])
def test_gradients_equal_finite_differences(component, backend):
    model, plain = twins("llama", backend)[0], plain_model().double()
    names = [point(0, component), point(2, component)]
    gradients = model.gradients("Jeg vet ikke.", names, lambda logits: logits[-1, 5])
    for layer, name in zip((0, 2), names, strict=True):
        step = 1e-3 * torch.randn(gradients[name].shape, generator=torch.Generator().manual_seed(0))
        ends = []
        for sign in (1, -1):
            with torch_hook(plain, layer, component, lambda x, by=sign * step: x.add_(by)):
                ends.append(float(plain_logits(plain, "Jeg vet ikke.")[-1, 5]))
        assert float((gradients[name] * step).sum()) == pytest.approx((ends[0] - ends[1]) / 2, rel=0.01)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_planted_head_is_found_by_both_methods(backend, d1):
    """The sides differ only in their first token, which the mean leaves out and one head carries forward."""
    stock = plain_model()
    for layer, block in enumerate(stock.model.layers):
        block.self_attn.q_proj.weight.data.zero_()
        scale = torch.full((32,), 0.01)
        scale[16:24] = 3 if layer == 1 else 0.01
        block.self_attn.o_proj.weight.data *= scale
    model = dialoc.HookedModel(stock, tokenizer(), backend=backend)
    pairs = d1.with_pairs(replace(pair, text_a=f"1 {pair.text_a}", text_b=f"2 {pair.text_a}") for pair in d1[:60])
    exact, screen = probes.ablate_heads(model, pairs), probes.screen_heads(model, pairs, top=3)
    assert exact.top(1) == screen.top(1) == [(1, 2)]
    for table in (exact.table, screen.table):
        row = table.query("layer == 1 and head == 2").iloc[0]
        assert row["method"] == "exact" and row["high"] < 0 and row["q"] < 0.01 and row["delta_accuracy"] < -0.1
    assert screen.table["method"].value_counts().to_dict() == {"attribution": 13, "exact": 3} and screen.pairs == 30


def test_halves_hold_a_sentence_out_of_every_contrast(d1):
    (first, second), (third, fourth) = hold_out([d1[:20], dialoc.load_contrast("d2")[10:40]], 0.5)
    assert not set(first.texts_a + third.texts_a) & set(second.texts_a + fourth.texts_a)
    assert (len(first), len(second), len(third) + len(fourth)) == (10, 10, 30)


def test_overlap_against_chance():
    def ranked(values):
        return HeadEffects("x", pd.DataFrame({"layer": 0, "head": range(5), "delta_margin": values}), 1, 1, 1, {})

    table = probes.head_overlap([ranked([0, 1, 2, 3, 4]), ranked([1, 0, 2, 3, 4]), ranked([4, 3, 2, 1, 0])], top=2)
    assert table[["shared", "expected", "p"]][:2].to_numpy() == pytest.approx(np.array([[2, 0.8, 0.1], [0, 0.8, 1]]))


def test_a_head_out_of_range(d1):
    with pytest.raises(DialocError, match="Head 4 is out of range"):
        probes.ablate_heads(twins()[0], d1[:10], heads=[(0, 4)])
