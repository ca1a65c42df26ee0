import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.distance import jensenshannon
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dialoc
from dialoc import Contrast, Corpus, DialocError, Pair, probes
from dialoc.activations import Activations
from dialoc.inference import Units
from dialoc.models.points import point
from dialoc.probes.similarity import linear_cka
from tests.support import ARCHITECTURES, BACKENDS, data, plain_logits, pretrained, twins


def synthetic(values, name="x", protocol="controlled"):
    """[side, sentence, layer, width] as activations, of texts whose words say nothing."""
    sides, rows, layers, _ = values.shape
    columns = {f"v{side}": [f"{name}{side}x{row}" for row in range(rows)] for side in range(sides)}
    texts = (
        Contrast(name, [Pair(*row) for row in zip(*columns.values(), strict=True)])
        if sides == 2
        else Corpus(name, columns)
    )
    counts = torch.ones(sides, rows, dtype=torch.long)
    return Activations(
        texts, tuple(columns), tuple(map(point, range(layers))), protocol, values, values, counts, counts, {}
    )


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def planted(axis=3, name="x", seed=0):
    values = noise(2, 150, 2, 20, seed=seed)
    values[1, :, 1, axis] += 5
    return synthetic(values, name)


def gram_cka(x, y, debiased):
    def hsic(k, m):
        n = len(k)
        if not debiased:
            centring = np.eye(n) - 1 / n
            return np.trace(k @ centring @ m @ centring)
        k, m = k - np.diag(np.diag(k)), m - np.diag(np.diag(m))
        return np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)

    return hsic(x @ x.T, y @ y.T) / np.sqrt(hsic(x @ x.T, x @ x.T) * hsic(y @ y.T, y @ y.T))


@pytest.mark.parametrize("debiased", [False, True])
@pytest.mark.parametrize("width", [4, 40])
def test_cka_and_its_jackknife_equal_the_gram_matrix_formula(width, debiased):
    x = noise(21, width).double() + 3
    y = x + 1.5 * noise(21, width, seed=1)
    left_out = [gram_cka(np.delete(x.numpy(), n, 0), np.delete(y.numpy(), n, 0), debiased) for n in range(21)]
    value, spread = gram_cka(x.numpy(), y.numpy(), debiased), 2.085963 * np.sqrt(20 * np.var(left_out))
    assert linear_cka(x, y, Units(range(21)), debiased=debiased) == pytest.approx(
        (value, value - spread, value + spread), abs=1e-6
    )


def test_intervals_cover_the_truth_on_noise():
    acts = synthetic(noise(2, 60, 100, 12))
    for curves, metric, truth in [
        (probes.cka(acts), "cka", 0),
        (probes.cosine(acts), "cosine", 0),
        (probes.linear_probe(acts), "accuracy", 0.5),
    ]:
        value, low, high = curves.metrics[metric]
        assert ((low <= truth) & (truth <= high)).mean() >= 0.85 and abs(value.mean() - truth) < 0.02


def test_a_planted_direction_is_found_at_its_layer_and_not_by_the_controls(tmp_path):
    acts = planted()
    curves = probes.linear_probe(acts)
    assert curves["accuracy"][1] > 0.97 and curves.metrics["accuracy_over_words"][1][1] > 0.3
    for at_chance in (curves["accuracy"][0], curves["accuracy_swapped"][1], curves["accuracy_words"][0]):
        assert abs(at_chance - 0.5) < 0.1
    gap = (acts.mean[1] - acts.mean[0]).mean(dim=0)[1]
    for method in ("mean", "probe"):
        found = probes.direction(acts, 1, method=method)
        assert found.unit[3] > 0.85 and float(found.vector.norm()) == pytest.approx(float(gap @ found.unit), rel=1e-4)
    found.save(tmp_path / "d.safetensors")
    loaded = probes.Direction.load(tmp_path / "d.safetensors")
    assert torch.equal(loaded.vector, found.vector) and (loaded.layer, loaded.method) == (1, "probe")


def test_the_controlled_probe_equals_a_scikit_learn_pipeline(d1):
    acts = dialoc.capture(twins()[0], d1[:40])
    x, pipeline = (
        acts.mean[:, :, 3].flatten(0, 1).double().numpy(),
        make_pipeline(StandardScaler(), LogisticRegression()),
    )
    folds = GroupKFold(5, shuffle=True, random_state=0)
    expected = cross_val_score(pipeline, x, np.repeat([0, 1], 40), groups=np.tile(range(40), 2), cv=folds).mean()
    curves = probes.linear_probe(acts)
    assert curves["accuracy"][2] == pytest.approx(expected) and curves["accuracy_words"][0] > 0.8


def test_transfer_needs_the_same_direction_and_never_tests_a_sentence_that_it_saw():
    assert probes.transfer(planted(), planted(name="y", seed=1))["accuracy"][1] > 0.97
    assert abs(probes.transfer(planted(), planted(7, "y", 1))["accuracy"][1] - 0.5) < 0.2
    memorable = noise(2, 40, 1, 500)
    assert probes.transfer(synthetic(memorable), synthetic(memorable, "y"))["accuracy"][0] == 1
    assert probes.transfer(synthetic(memorable), synthetic(memorable))["accuracy"][0] < 0.7


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_last_layers_lens_is_the_models_logits(architecture, backend, d1):
    model, plain = twins(architecture, backend)
    acts = dialoc.capture(model, d1[:4])
    logits = torch.stack([torch.stack([plain_logits(plain, text)[-1] for text in texts]) for texts in acts.texts])
    torch.testing.assert_close(model.readout(acts.last[:, :, -1]), logits, atol=1e-4, rtol=1e-4)
    js = jensenshannon(*logits.double().softmax(-1).numpy(), axis=1) ** 2
    assert probes.logit_lens(model, acts)["js"][-1] == pytest.approx(js.mean(), abs=1e-4)


def test_geometry_equals_a_loop_and_finds_a_planted_correlation():
    base = noise(30, 3, 8)
    acts = synthetic(torch.stack([base + 0.3 * n * noise(30, 3, 8, seed=n) for n in range(6)]))
    result = probes.geometry(acts, anchor="v0")
    row = result.distances.query("variety == 'v2' and layer == 1").iloc[0]
    pairs = list(zip(acts.mean[2, :, 1], base[:, 1], strict=True))
    assert row["l2"] == pytest.approx(np.mean([np.linalg.norm(x - y) for x, y in pairs]), rel=1e-5)
    assert row["cosine_distance"] == pytest.approx(
        np.mean([1 - x @ y / x.norm() / y.norm() for x, y in pairs]), rel=1e-4
    )
    assert row["l2_low"] < row["l2"] < row["l2_high"] < row["l2_mismatched"]
    assert (result.correlations({f"v{n}": -n for n in range(6)})["r"] < -0.95).all()


def test_unusable_input_is_explained():
    constant = noise(2, 20, 3, 8)
    constant[:, :, 2] = 1
    for call, message in [
        (lambda: probes.linear_probe(synthetic(noise(2, 4, 1, 8))), "at least 5 pairs"),
        (lambda: probes.cka(synthetic(constant)), "layer 2: the activations are constant"),
        (lambda: probes.cosine(synthetic(constant * torch.nan)), "not finite"),
        (lambda: probes.direction(planted(), 2), "Layer 2 is out of range"),
        (lambda: probes.Direction.load("absent"), "not a saved direction"),
    ]:
        with pytest.raises(DialocError, match=message):
            call()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "depth"), [("d1_bm_nn_pairs", 3), ("d2_nb_en_pairs", 3), ("d3_bm_bm_pairs", 30)])
def test_the_paper_protocol_agrees_with_the_papers_scripts(name, depth):
    """A pass ends at the last layer that is read, so only the shortest set goes through all of them."""
    reference = json.loads(data("reference", "smollm2-135m.json").read_text())[name]
    model = pretrained("smollm2-135m")
    contrast = dialoc.load_contrast(data("dia-loc", f"{name}.jsonl"))
    acts = dialoc.capture(
        model, contrast, points=[f"blocks.{n}.hook_resid_post" for n in range(depth)], protocol="paper"
    )
    for metric, curves in {"cosine": probes.cosine(acts), "cka": probes.cka(acts)}.items():
        np.testing.assert_allclose(curves[metric], reference[metric][:depth], atol=2e-3, err_msg=metric)
    # The lens and the paper's unscaled probes are slow, so a few layers stand for all.
    layers = [10, 29] if depth == 30 else [depth - 1]
    kept = [acts.index(layer) for layer in layers]
    points = tuple(acts.points[index] for index in kept)
    some = replace(acts, points=points, mean=acts.mean[:, :, kept], last=acts.last[:, :, kept])
    found = dict.fromkeys(["top1", "jaccard10", "js"], probes.logit_lens(model, some))
    for metric, curves in (found | {"accuracy": probes.linear_probe(some)}).items():
        np.testing.assert_allclose(curves[metric], np.take(reference[metric], layers), atol=0.02 + 1e-9, err_msg=metric)
