"""Ranking all heads and neurons beside two clean passes, and the whole command beside a rerun for each head."""

import tempfile
from dataclasses import dataclass

import numpy as np
import torch
import tyro
from common import describe, hooked_twin, peak_memory, stock_model, timed

import dialoc
from dialoc.causal.builders import at_cues
from dialoc.circuits.attribution import attribute_all
from dialoc.experiments.circuit import main as circuit_command
from dialoc.models.layout import padded


@dataclass
class Settings:
    model: str = "gpt2"
    contrast: str = "spelling"
    cues: int = 4
    ranked: int = 128
    """The ranking and the clean passes take turns on this many cases."""
    sample: int = 60
    """The rerun is timed on this many cases, at evenly spaced ranks of length, and scaled up."""
    device: str = "auto"


def clean_passes(stock, model, cases) -> None:
    """Both sides, sorted by length and batched as dialoc does, with logits for one token a row."""
    contexts = [context for case in cases for context in (case.target, case.source)]
    for together in model.plan(list(map(len, contexts))):
        stock(padded([contexts[index] for index in together]).ids.to(stock.device), logits_to_keep=1, use_cache=False)


def rerun_seconds(stock, cases, count: int) -> float:
    """Of one pass on side a of every case. A hook that patches a head would add next to nothing."""
    by_length = sorted((case.target for case in cases), key=len)
    sample = [by_length[int((number + 0.5) * len(cases) / count)] for number in range(count)]
    rows = [torch.tensor([ids], device=stock.device) for ids in sample]
    return timed(lambda: [stock(ids, logits_to_keep=1, use_cache=False) for ids in rows])[0] * len(cases) / count


def main(settings: Settings) -> None:
    stock, tokenizer = stock_model(settings.model, settings.device)
    model, contrast = hooked_twin(stock, tokenizer), dialoc.load_contrast(settings.contrast)
    cases = at_cues(model, contrast, cues=settings.cues).rows
    some = cases[: settings.ranked]
    places = [(layer, kind) for layer in range(model.n_layers) for kind in ("head", "neuron")]
    print(f"{settings.model}, float32, {len(cases)} cases of {contrast.name}; {describe(stock)}")

    attribute_all(model, some[:4], places, "")  # warm-up
    with peak_memory(private=True) as peak:
        turns = [
            (timed(attribute_all, model, some, places, "")[0], timed(clean_passes, stock, model, some)[0])
            for _ in "123"
        ]
    ratios = sorted(ours / floor for ours, floor in turns)
    print(f"Ranking on {len(some)} cases: {np.median(turns, axis=0)[0]:.1f} s, in {peak.gib:.1f} GiB")
    print(f"Against two clean passes: {ratios[1]:.2f}x ({ratios[0]:.2f} to {ratios[2]:.2f} by turn)")

    before = rerun_seconds(stock, cases, settings.sample)
    with tempfile.TemporaryDirectory() as folder:
        flags = {
            "model": settings.model,
            "contrast": settings.contrast,
            "cues": settings.cues,
            "device": settings.device,
        }
        arguments = [str(part) for name, value in flags.items() for part in (f"--{name}", value)]
        ours, _ = timed(circuit_command, [*arguments, "--limit", "None", "--out", f"{folder}/run"])
    rerun = model.n_layers * model.n_heads * (before + rerun_seconds(stock, cases, settings.sample)) / 2
    print(f"The whole command: {ours:.0f} s, against {rerun:.0f} s for a rerun for each head: {rerun / ours:.0f}x")


if __name__ == "__main__":
    with torch.no_grad():
        main(tyro.cli(Settings, description=__doc__))
