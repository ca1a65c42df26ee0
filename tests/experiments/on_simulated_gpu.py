"""The tests that need the simulated GPU. `test_gpu.py` runs them, in a process of their own."""

import pytest
import torch

import dialoc
from dialoc import behaviour, hooks, patching
from dialoc.models import devices
from tests import simulated_gpu as gpu
from tests.experiments.test_gpu import COMMANDS, check_same_tables
from tests.support import command, plain_model, save_model, scarce_memory, tokenizer


@pytest.fixture(autouse=True)
def device(monkeypatch):
    monkeypatch.setattr(devices, "pick_device", lambda name: name)
    monkeypatch.setattr(devices, "free_memory", lambda name: 2**33)
    monkeypatch.setattr("dialoc.ranks.use_device", lambda name: None)


def on_device(architecture="llama", **options):
    return dialoc.HookedModel(plain_model(architecture).to(gpu.DEVICE), tokenizer(), **options)


def entropy(logits, pair):
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum()


SWEEPS = {
    "last token": patching.layer_sweep,
    "heads": lambda model, pairs: patching.layer_sweep(model, pairs, component="head"),
    "metric": lambda model, pairs: patching.layer_sweep(model, pairs, metric=entropy),
    "cues": lambda model, pairs: patching.cue_sweep(model, pairs, cues=1),
    "decisions": patching.decision_sweep,
    "answers": lambda model, pairs: patching.answer_sweep(model, pairs, answers=["kanskje", "aldri"]),
    "gap": lambda model, pairs: behaviour.gap(model, pairs, cues=1),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_copies_from_the_device_grow_with_passes_and_not_with_cases(name, d1, monkeypatch):
    # With a single dose, evening takes one round. Otherwise the hardest cue decides how many there are.
    monkeypatch.setattr("dialoc.cues.evening.ever_more_typos", lambda text, *_: [text, "xq" * 40 + text])

    def measured(pairs, batch_tokens):
        model, passes = on_device(batch_tokens=batch_tokens), []
        SWEEPS[name](model, d1[:6])  # what is checked once for each model
        run = model.run
        monkeypatch.setattr(model, "run", lambda *given, **options: passes.append(1) or run(*given, **options))
        gpu.counts.clear()
        SWEEPS[name](model, d1[:pairs])
        return gpu.counts["copies from the device"], len(passes)

    (few, few_passes), (many, many_passes), (cut, cut_passes) = (
        measured(6, 10**5),
        measured(48, 10**5),
        measured(48, 300),
    )
    assert few > 0 and few_passes == many_passes and few == many
    assert cut_passes > 2 * many_passes and many < cut <= 5 * cut_passes


def test_masks_and_sampling_noise_are_made_on_the_device(d1):
    model, masks = on_device(), []
    model.native.original_model.register_forward_pre_hook(
        lambda _, __, inputs: masks.append(inputs.get("attention_mask")), with_kwargs=True
    )
    model._backend._watch.changed = lambda: False  # that hook only looks
    gpu.counts.clear()
    assert patching.layer_sweep(model, d1[:30], component="head").method == "forks"
    assert gpu.counts["bytes to the device"] < sum(mask.numel() for mask in masks if mask is not None)

    prompts, options = ["Jeg vet", "Hun"] * 4, {"temperature": 1.0, "max_new_tokens": 5}
    gpu.counts.clear()
    written = model.generate(prompts, **options)
    assert gpu.counts["bytes to the device"] < len(prompts) * 5 * len(tokenizer())
    assert written == dialoc.HookedModel(plain_model(), tokenizer()).generate(prompts, **options)
    assert len(set(written)) == len(prompts)


def test_a_pass_is_sized_by_the_free_memory(monkeypatch):
    sizes = []
    for free in (2**26, 2**27):
        monkeypatch.setattr(devices, "free_memory", lambda name, free=free: free)
        model = on_device()
        sizes.append(model.batch_tokens)
        assert len(model.plan([50] * 100, with_gradients=True)) > len(model.plan([50] * 100))
    assert sizes[1] == pytest.approx(2 * sizes[0], abs=1) and on_device(batch_tokens=77).batch_tokens == 77


def test_the_hooks_need_no_float64(monkeypatch):
    monkeypatch.setitem(gpu.rules, "float64", False)
    torch.manual_seed(0)
    rows, labels, logits = torch.randn(40, 32), torch.arange(40) % 2, []
    for model in (on_device(), dialoc.HookedModel(plain_model(), tokenizer())):
        placed = rows.to(model.device)
        eraser = hooks.fit_eraser(placed, labels.to(model.device))
        with model.hooks(hooks.erase(eraser, 1), hooks.project_out(placed[:2].T, 2), hooks.steer(placed[0], 0)):
            logits.append(model.logits("Jeg vet ikke").cpu())
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("line", [line for line in COMMANDS if "decoupling" not in line])  # Trainer needs a real one
def test_a_command_gives_the_cpus_tables_without_float64(line, tmp_path, monkeypatch):
    monkeypatch.setitem(gpu.rules, "float64", False)
    arguments = [*line.split(), "--model", save_model(tmp_path / "m", dtype=torch.bfloat16)]
    command(*arguments, "--device", "cpu", "--out", "cpu")
    with scarce_memory():
        command(*arguments, "--device", gpu.DEVICE, "--out", "gpu")
    check_same_tables("sim")
