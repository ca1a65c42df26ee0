"""Every kind of model, saved in bfloat16 with a BOS token, against Hugging Face's own float32 model."""

import subprocess
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch

import dialoc
from dialoc import DialocError, Pair, hooks, patching, probes
from dialoc.decoupling import Penalty
from dialoc.models.points import point
from dialoc.models.torch_hooks import watching
from tests.support import (
    BACKENDS,
    CONFIGS,
    plain_activations,
    plain_logits,
    plain_model,
    plain_transfer,
    save_model,
    scarce_memory,
    stock_model,
    tokenizer,
    twins,
)

WITH_BOS = "<|endoftext|> $A"
TEXTS = ["Jeg vet ikke hva de sa til deg i går.", "Hun kom.", "Eg veit ikkje kva dei sa."]
HYBRID = ["lfm2", "qwen3-next", "qwen3.5-vision"]
BY_RERUNS = ["neo", "bloom", "llama4-vision", *HYBRID]
close = {"atol": 2e-4, "rtol": 2e-4}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("architectures")
    return lambda name: (
        root / name if (root / name).exists() else save_model(root / name, name, 0, torch.bfloat16, WITH_BOS)
    )


def loaded(folder, backend):
    """Any attempt to start a program, as TransformerLens does to install torchvision, is stopped and counted."""
    import transformer_lens  # noqa: F401

    with ExitStack() as stack:
        stack.enter_context(scarce_memory())
        started = stack.enter_context(mock.patch.object(subprocess, "check_call"))
        stack.enter_context(mock.patch.object(subprocess.Popen, "_execute_child", started))
        started.side_effect = OSError("no programs here")
        model = dialoc.load_model(folder, backend=backend, device="cpu")
    assert not started.call_args_list
    return model


def check_branches(model, plain):
    """The branches add up, and an edit to one reaches the block's output as it is."""
    layer, ids = 3, model.tokenize(TEXTS[0])
    seen = {part: hooks.record(layer, component=part) for part in ("resid_pre", "attn", "mlp", "resid")}
    with model.hooks(*seen.values()):
        model.logits(TEXTS[0])
    before, attn, mlp, after = (recording.at()[0] for recording in seen.values())
    torch.testing.assert_close(after, plain_activations(plain, ids)[0][layer], **close)
    torch.testing.assert_close(before + attn + mlp, after, **close)
    edited = hooks.record(layer)
    with model.hooks(hooks.patch(torch.zeros(32), layer, component="mlp", positions="all"), edited):
        model.logits(TEXTS[0])
    torch.testing.assert_close(edited.at()[0], before + attn, **close)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("architecture", CONFIGS)
def test_stored_weights_give_the_float32_models_results(architecture, backend, saved, d1):
    model, plain = loaded(saved(architecture), backend), stock_model(saved(architecture))
    assert model.widens and model.dtype == torch.float32
    for ids, logits in zip(model.tokenize(TEXTS), model.logits(TEXTS), strict=True):
        assert ids[0] == 0
        torch.testing.assert_close(logits, plain_logits(plain, ids), **close)

    sweep = patching.layer_sweep(model, d1[:2])
    np.testing.assert_allclose(sweep.transfer, plain_transfer(plain, d1[:2], tokenizer(WITH_BOS)), atol=1e-3)
    assert sweep.method == ("rerun" if architecture in BY_RERUNS else "forks")

    budgets, expected = [2, 5, 3], []  # so that the rows end at different times
    for ids, budget in zip(model.tokenize(TEXTS), budgets, strict=True):
        prompt = torch.tensor([ids])
        whole = plain.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=budget, do_sample=False)
        expected.append(tokenizer().decode(whole[0, len(ids) :], skip_special_tokens=True))
    assert model.generate(TEXTS, max_new_tokens=budgets) == expected

    if architecture != "opt-post-norm":
        check_branches(model, plain)
        return
    for component in ("attn", "mlp"):
        with pytest.raises(DialocError, match=f"blocks.0.hook_{component}_out"):
            patching.layer_sweep(model, d1[:2], component=component)


@pytest.mark.parametrize("architecture", ["bloom", "granite", "opt", "neox", "lfm2"])
def test_both_backends_and_training_agree_on_the_branches(architecture, d1):
    lens, traced = (twins(architecture, backend)[0] for backend in BACKENDS)
    for component in ("attn", "mlp", "head"):
        first, second = (patching.layer_sweep(model, d1[:1], component=component) for model in (lens, traced))
        np.testing.assert_allclose(first.transfer, second.transfer, atol=1e-3)
    plain, recording = plain_model(architecture), hooks.record(1, component="mlp")
    with lens.hooks(recording), watching(plain, [point(1, "mlp")]) as seen:
        lens.logits(TEXTS[0])
        plain_logits(plain, TEXTS[0])
    torch.testing.assert_close(seen[point(1, "mlp")][0], recording.at()[0], **close)


@pytest.mark.parametrize("backend", BACKENDS)
def test_head_sweeps_cover_the_layers_that_have_heads(backend, d1):
    model, plain = twins("lfm2", backend)
    sweep = patching.layer_sweep(model, d1[:2], component="head")
    assert sweep.sites["layer"].tolist() == [1] * 4 + [3] * 4
    expected = plain_transfer(plain, d1[:2], layers=[1, 3], component="head", head=2)
    np.testing.assert_allclose(sweep.transfer[:, [2, 6]], expected, atol=1e-3)
    assert set(probes.screen_heads(model, d1[:12], top=1).table["layer"]) == {1, 3}
    with pytest.raises(DialocError, match="no blocks.0.attn.hook_z"), model.hooks(hooks.ablate_head(0, 0)):
        pass
    with pytest.raises(DialocError, match="no blocks.0.hook_attn_out"):
        Penalty(plain, [point(0, "attn")])


@pytest.mark.parametrize("window", [30, 34, 36, 40, 55])
def test_a_window_that_only_some_rows_pass_never_gives_a_wrong_number(window):
    def neo():
        torch.manual_seed(0)
        config = CONFIGS["neo"]()
        config.window_size = window
        return type(plain_model("neo"))(config).eval()

    pairs = [Pair("§" * 8, "¤" * 8), Pair("µ" * 6, "þ" * 17)]  # the longest target is not in the longest row
    model = dialoc.HookedModel(neo(), tokenizer(), backend="nnsight", batch_tokens=1)
    sweep = patching.layer_sweep(model, dialoc.Contrast("x", pairs))
    np.testing.assert_allclose(sweep.transfer, plain_transfer(neo(), pairs), atol=1e-3)
    assert sweep.method == ("forks" if window == 55 else "rerun")


def test_a_bridge_that_changes_the_logits_is_refused(monkeypatch):
    from transformer_lens.model_bridge.generalized_components import UnembeddingBridge

    monkeypatch.setattr(UnembeddingBridge, "forward", lambda self, hidden: 1.01 * self.original_component(hidden))
    with pytest.raises(DialocError, match="changes this model's logits"):
        dialoc.HookedModel(plain_model(), tokenizer())
