import json

import numpy as np
import pandas as pd
import pytest
import torch

import dialoc
from dialoc import Contrast, Pair, hooks, patching
from dialoc.models.weights import load_weights
from dialoc.patching.last_token import LayerSweep
from dialoc.patching.order import commit_order
from tests.support import (
    ARCHITECTURES,
    BACKENDS,
    data,
    downloaded,
    plain_model,
    plain_transfer,
    pretrained,
    tokenizer,
    torch_hook,
    twins,
)


@pytest.fixture
def pairs(d1):
    awkward = [
        Pair("Jeg vet", "Jeg vet ikke", "prefix"),
        Pair("Hun kom hjem i går", "Hun", "short"),
        Pair("a", "b", "one"),
    ]
    return d1.with_pairs([*d1[:4], *awkward])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_forks_equal_a_plain_rerun(architecture, backend, pairs):
    model, plain = twins(architecture, backend)
    sweep = patching.layer_sweep(model, pairs)
    assert sweep.method == "forks"
    np.testing.assert_allclose(sweep.transfer, plain_transfer(plain, pairs), atol=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("architecture", ["neo", "bloom"])
def test_a_model_that_fails_the_self_check_takes_the_rerun_and_says_so(architecture, backend, pairs, caplog):
    model, plain = twins.__wrapped__(architecture, backend)  # a new one, since a model says so only once
    sweep = patching.layer_sweep(model, pairs)
    assert sweep.method == "rerun" and {"neo": "self-check", "bloom": "no 4D mask"}[architecture] in caplog.text
    np.testing.assert_allclose(sweep.transfer, plain_transfer(plain, pairs), atol=1e-3)


@pytest.mark.parametrize("alias", ["smollm2-135m", "distilgpt2"])
def test_pretrained_models_equal_a_plain_rerun(alias, d1):
    source, lens = downloaded(alias), pretrained(alias)
    layers = range(0, lens.n_layers, max(1, lens.n_layers // 6))
    expected = plain_transfer(load_weights(source), d1[:2], source.tokenizer(), layers)
    for model in (lens, dialoc.load_model(alias, backend="nnsight", device="cpu")):
        sweep = patching.layer_sweep(model, d1[:2])
        assert sweep.method == "forks"
        np.testing.assert_allclose(sweep.transfer[:, layers], expected, atol=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("budget", [1, 150, 100_000])
def test_batch_size_and_order_change_nothing(budget, backend, pairs):
    model = dialoc.HookedModel(plain_model("gemma3"), tokenizer(), backend=backend, batch_tokens=budget)
    backwards = patching.layer_sweep(model, pairs[::-1])
    np.testing.assert_allclose(backwards.transfer[::-1], plain_transfer(twins("gemma3")[1], pairs), atol=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["raw", "aware", "from the end"])
def test_the_sweep_sees_an_active_hook(kind, backend, d1):
    model, plain = twins("llama", backend)
    value, position = torch.linspace(-1, 1, 32), -5 if kind == "from the end" else -1

    def write(activation, hook=None):
        activation[:, position] = value

    hook = (
        ("blocks.1.hook_mlp_out", write)
        if kind == "raw"
        else hooks.patch(value, 1, component="mlp", positions=position)
    )
    pairs = d1.with_pairs(
        [*d1[:3], Pair("Jeg vet ikke hva de sa til deg", "Jeg vet ikke hva de sa til henne i går", "x")]
    )
    with model.hooks(hook, hooks.ablate_head(2, 1)):
        sweep = patching.layer_sweep(model, pairs)
    with torch_hook(plain, 1, "mlp", write), torch_hook(plain, 2, "head", lambda z: z[:, :, 1].zero_()):
        expected = plain_transfer(plain, pairs)
    assert sweep.method == ("rerun" if kind == "raw" else "forks")
    np.testing.assert_allclose(sweep.transfer, expected, atol=1e-3)
    assert np.abs(expected - plain_transfer(plain, pairs)).max() > 0.01


def test_a_hook_added_to_the_bridge_itself_counts_as_raw(d1):
    model, plain = twins()

    def double(activation, hook=None):
        activation[:, -1] *= 2

    with model.native.hooks(fwd_hooks=[("blocks.1.hook_mlp_out", double)]):
        sweep = patching.layer_sweep(model, d1[:3])
    with torch_hook(plain, 1, "mlp", double):
        np.testing.assert_allclose(sweep.transfer, plain_transfer(plain, d1[:3]), atol=1e-3)
    assert not model.hooked


def test_unusable_pairs_are_skipped_with_their_reasons(d1):
    bad = [Pair("", "x", "empty"), Pair("Hei.", "Hei.", "same"), Pair("ord " * 99, "ord", "long")]
    sweep = patching.layer_sweep(twins()[0], d1.with_pairs([*bad, d1[0]]), max_tokens=60)
    assert sweep.skipped == {
        "empty": "empty on a side",
        "same": "identical on both sides",
        "long": "over 60 tokens",
    }
    assert list(sweep.to_frame()["pair_id"].unique()) == [d1[0].id]
    with pytest.raises(dialoc.DialocError, match="no usable pair"):
        patching.layer_sweep(twins()[0], d1.with_pairs(bad), max_tokens=60)


def test_the_null_patches_from_another_sentence_with_the_same_ending():
    model, plain = twins()
    texts = ["Jeg vet ikke.", "Hun kom hjem.", "Hvem er det?"]
    sweep = patching.layer_sweep(model, Contrast("x", [Pair(text, "annet") for text in texts]), null=True)
    assert list(sweep.skipped) == ["2"]
    np.testing.assert_allclose(
        sweep.transfer, plain_transfer(plain, [Pair(*texts[:2]), Pair(*texts[1::-1])]), atol=1e-3
    )


def made_up(name, transfer, baseline):
    contrast = Contrast(name, [Pair(f"a{n}", f"b{n}") for n in range(len(baseline))])
    return LayerSweep(
        contrast,
        np.array(baseline),
        (1 - np.array(transfer)) * np.array(baseline)[:, None],
        pd.DataFrame({"layer": range(len(transfer[0]))}),
        {},
        "forks",
    )


def test_curves_and_commit_layers_on_known_numbers():
    sweep = made_up("x", [[0, 0.6, 0.7, 1], [0, 0.8, 0.95, 1], [0, -2, 0.15, 1]], [1, 1, 0.01])
    assert sweep.curves().loc[1, ["mean", "median", "pooled"]].tolist() == pytest.approx([-0.2, 0.6, 1 - 0.63 / 2.01])
    half = sweep.commit_layers().iloc[0]
    assert half[["layer", "median_layer", "pooled_layer", "low", "high"]].tolist() == [2, 1, 1, 1, 3]
    assert half["depth"] == pytest.approx(2 / 3)
    assert sweep.commit_layers([1.5])["layer"].isna().all()


def test_the_order_holds_always_for_separate_curves_and_never_for_equal_ones():
    early, late = made_up("early", [[0.6, 1, 1]] * 5, [1] * 5), made_up("late", [[0, 0.6, 1]] * 5, [1] * 5)
    assert commit_order([late, early]).iloc[0, :3].tolist() == [0.5, "early < late", 1]
    assert commit_order([late, late]).iloc[0, :3].tolist() == [0.5, "late = late", 0]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layer"), [("d1_bm_nn_pairs", 22), ("d2_nb_en_pairs", 13), ("d3_bm_bm_pairs", 19)])
def test_the_papers_pairs_give_the_papers_scripts_curves(name, layer):
    reference = json.loads(data("reference", "smollm2-135m.json").read_text())[name]
    model = pretrained("smollm2-135m")
    sweep = patching.layer_sweep(model, dialoc.load_contrast(data("dia-loc", f"{name}.jsonl"))[:50])
    np.testing.assert_allclose(sweep.curves()["mean"], reference["transfer"], atol=1e-3)
    assert sweep.kl_baseline.mean() == pytest.approx(reference["kl_baseline"], abs=1e-3)
    assert sweep.commit_layers()["layer"][0] == layer


@pytest.mark.gpu
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_gpu_gives_the_cpus_result(backend, tiny, pairs):
    model = dialoc.load_model(tiny, backend=backend, dtype="float32")
    assert model.device.type != "cpu"
    np.testing.assert_allclose(
        patching.layer_sweep(model, pairs).transfer, plain_transfer(twins()[1], pairs), atol=1e-3
    )
