"""Default flags on a large 16-bit checkpoint: how exact, in how much memory, and how fast."""

import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import tyro
from common import describe, peak_memory, timed
from patching import rerun
from release import FIRST_RELEASE, released
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Qwen2Config

import dialoc
from dialoc import patching
from dialoc.models.sources import resolve

SHAPE_7B = "qwen2.5-7b-shape"


@dataclass
class Settings:
    model: str = "smollm3-3b"
    """It is compared with float32 weights in --release. Those of qwen2.5-7b-shape (random, 14 GiB in a temporary
    folder) would not fit, so it is compared with a plain rerun of one pair at three layers."""
    contrast: str = "d1"
    pairs: int = 20
    release: str = FIRST_RELEASE
    device: str = "auto"


def save_random_7b(folder: Path) -> None:
    """A tensor at a time, so that the model is never in memory."""
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "vocab_size": 152_064, "num_hidden_layers": 28}
    config = Qwen2Config(**sizes, num_attention_heads=28, num_key_value_heads=4, dtype="bfloat16")
    config.architectures = ["Qwen2ForCausalLM"]
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in AutoModelForCausalLM.from_config(config).named_parameters()}
    torch.manual_seed(0)
    for name, shape in shapes.items():
        weight = torch.ones(shape) if "norm" in name else torch.randn(shape).div_(math.sqrt(shape[-1]))
        save_file({name: weight.bfloat16()}, folder / f"{name}.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)
    resolve("smollm2-135m").tokenizer().save_pretrained(folder)


def float32_a_module_at_a_time(folder: Path):
    """The stock model, with nothing of dialoc's: each module's weights become float32 while it runs."""
    model, stored = AutoModelForCausalLM.from_pretrained(folder, dtype="auto").requires_grad_(False), {}

    def widen(module, _):
        for weight in module.parameters(recurse=False):
            stored[id(weight)], weight.data = weight.data, weight.data.float()

    def restore(module, *_):
        for weight in module.parameters(recurse=False):
            weight.data = stored.pop(id(weight))

    for module in model.modules():
        module.register_forward_pre_hook(widen)
        module.register_forward_hook(restore)
    return model


def measure(name: str, settings: Settings):
    """The sweep's seconds and transfer, and the first pair's tokens."""
    contrast = dialoc.load_contrast(settings.contrast)[: settings.pairs]
    with peak_memory(private=True) as peak:
        model = dialoc.load_model(name, device=settings.device)
        patching.layer_sweep(model, dialoc.load_contrast("d1")[:1])  # warm-up
        seconds, sweep = timed(patching.layer_sweep, model, contrast)
    print(f"{settings.model}, {len(sweep.contrast)} pairs of {contrast.name}; {describe(model)}")
    print(f"{model.arithmetic}: {seconds:.1f} s, in {peak.gib:.2f} GiB of private memory")
    first = sweep.contrast[0]
    return seconds, sweep.transfer, model.tokenize([first.text_a, first.text_b])


def main(settings: Settings) -> None:
    if settings.model == SHAPE_7B:
        with tempfile.TemporaryDirectory() as folder:
            save_random_7b(Path(folder))
            _, transfer, tokens = measure(folder, settings)
            layers, (a, b) = [7, 14, 21], (torch.tensor([ids]) for ids in tokens)
            expected = rerun(float32_a_module_at_a_time(Path(folder)), a, b, layers)
        gap = np.abs(transfer[0, layers] - expected).max()
        print(f"Transfer at layers {layers}: {expected.round(3)}. Largest gap to the rerun: {gap:.0e}")
        return
    seconds, transfer, _ = measure(settings.model, settings)
    with released(settings.release, resolve(settings.model).location, settings.device) as sweep:
        theirs, (expected,) = sweep([settings.contrast], settings.pairs, False)
    print(f"Float32 weights in {settings.release}: {theirs:.1f} s, or {theirs / seconds:.2f} times as long")
    print(f"Largest gap in a pair's transfer: {np.abs(transfer - np.array(expected)).max():.0e}")


if __name__ == "__main__":
    with torch.no_grad():
        main(tyro.cli(Settings, description=__doc__))
