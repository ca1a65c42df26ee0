"""The cued choice beside one plain pass for each case, and the cue sweep beside a rerun for each layer."""

from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
import torch
import tyro
from common import describe, hooked_twin, stock_model, timed

import dialoc
from dialoc import patching
from dialoc.cues.choices import CUES, cued_choices, margins


@dataclass
class Settings:
    model: str = "smollm2-135m"
    """A model of Llama's or GPT-2's style."""
    contrast: str = "spelling"
    pairs: int = 50
    sample: int = 40
    """The plain passes are timed on this many cases, at evenly spaced ranks of length, and scaled up."""
    rerun_sample: int = 6
    """And the rerun for each layer on this many."""
    device: str = "auto"


def margin(stock, choice) -> float:
    logits = stock(torch.tensor([choice.context], device=stock.device), logits_to_keep=1, use_cache=False).logits[0, -1]
    return float(logits[choice.token_b] - logits[choice.token_a])


def plain_passes(stock, case) -> list[float]:
    return [margin(stock, case.after_a), margin(stock, case.after_b)]


def rerun(stock, case) -> list[float]:
    blocks, kept = stock.transformer.h if hasattr(stock, "transformer") else stock.model.layers, []
    handles = [block.register_forward_hook(lambda _, __, out: kept.append(out[0, -1])) for block in blocks]
    m_b = margin(stock, case.after_b)
    for handle in handles:
        handle.remove()

    def patch(value, _, __, out):
        out[0, -1] = value

    found = [margin(stock, case.after_a), m_b]
    for block, value in zip(blocks, kept, strict=True):
        with block.register_forward_hook(partial(patch, value)):
            found.append(margin(stock, case.after_a))
    return found


def main(settings: Settings) -> None:
    stock, tokenizer = stock_model(settings.model, settings.device)
    model, whole = hooked_twin(stock, tokenizer), dialoc.load_contrast(settings.contrast)
    contrast = whole.with_pairs([pair for pair in whole if not pair.defect][: settings.pairs])
    cases, _ = cued_choices(model, contrast, CUES, 0)
    by_length = np.argsort([len(case.after_a.context) for case in cases])
    patching.cue_sweep(model, contrast[:3])  # warm-up
    plain_passes(stock, cases[0])

    def beside(name, seconds, ours, method, count):
        sample = by_length[((np.arange(count) + 0.5) * len(cases) / count).astype(int)]
        took, theirs = timed(lambda: [method(stock, cases[index]) for index in sample])
        slow, gap = took * len(cases) / count, np.abs(ours[sample] - theirs).max()
        print(f"{name}: {seconds:.1f} s, against {slow:.0f} s: {slow / seconds:.1f}x; largest gap in m {gap:.0e}")

    print(f"{settings.model}, float32, {len(cases)} cases from {contrast.name}; {describe(stock)}")
    seconds, m = timed(margins, model, [choice for case in cases for choice in (case.after_a, case.after_b)], "")
    beside("The cued choice", seconds, m.reshape(-1, 2), plain_passes, settings.sample)
    with mock.patch("dialoc.cues.following.evened", return_value=[None] * len(cases)):  # the rerun evens no cues
        seconds, sweep = timed(patching.cue_sweep, model, contrast)
    patched = np.hstack([sweep.points[["m_a", "m_b"]], sweep.m_patched])
    beside("The cue sweep", seconds, patched, rerun, settings.rerun_sample)


if __name__ == "__main__":
    with torch.no_grad():
        main(tyro.cli(Settings, description=__doc__))
