"""The span sweep beside a rerun for each span and layer, and the memory of a whole route."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import tyro
from common import describe, hooked_twin, peak_memory, stock_model, timed

import dialoc
from dialoc import causal, circuits
from dialoc.causal.spans import SPANS, with_spans


@dataclass
class Settings:
    model: str = "gpt2"
    """A model of Llama's or GPT-2's style."""
    contrast: str = "spelling"
    pairs: int = 50
    shortest: bool = False
    """Take the shortest pairs, and not the first."""
    sample: int = 4
    """The rerun is timed on this many cases, at evenly spaced ranks of length, and scaled up."""
    memory: bool = False
    """Instead, trace a whole route with the weights as dialoc loads them, and give its private memory."""
    device: str = "auto"


def rerun(stock, case) -> list[float]:
    """Each pass has as many tokens as the spliced row, and a hook puts that row in."""
    blocks, kept = stock.transformer.h if hasattr(stock, "transformer") else stock.model.layers, []

    def margin(ids) -> float:
        logits = stock(torch.tensor([ids], device=stock.device), logits_to_keep=1, use_cache=False).logits[0, -1]
        return float(logits[case.answer_b[0]] - logits[case.answer_a[0]])

    handles = [block.register_forward_hook(lambda _, __, out: kept.append(out[0])) for block in blocks]
    found = [margin(case.target), margin(case.source)]
    for handle in handles:
        handle.remove()
    for block, target, source in zip(blocks, kept, kept[len(blocks) :], strict=False):
        for span in SPANS:
            rows = list(target)
            for ours, theirs in reversed(case.stretches(span)):
                rows[ours.start : ours.stop] = source[theirs.start : theirs.stop]
            with block.register_forward_hook(partial(lambda row, *_: row, torch.stack(rows)[None])):
                found.append(margin([0] * len(rows)))
    return found


def sweep_speed(settings: Settings, contrast: dialoc.Contrast) -> None:
    stock, tokenizer = stock_model(settings.model, settings.device)
    model = hooked_twin(stock, tokenizer)
    cases = with_spans(model, causal.at_cues(model, contrast, cues=1), contrast, "{text}", 0)
    sites = [causal.Site(layer, span=span) for layer in range(model.n_layers) for span in SPANS]
    sweep, count = partial(causal.patch, model, sites=sites, null=False), len(cases.rows)
    by_length = np.argsort([len(case.target) for case in cases.rows])
    sample = by_length[((np.arange(settings.sample) + 0.5) * count / settings.sample).astype(int)]
    print(f"{settings.model}, float32, {count} cases from {contrast.name}; {describe(stock)}")
    sweep(cases.take([0]))  # warm-up
    seconds, effects = timed(sweep, cases)
    took, theirs = timed(lambda: [rerun(stock, cases.rows[number]) for number in sample])
    ours, slow = np.hstack([effects.points[["m_a", "m_b"]], effects.m_patched]), took * count / settings.sample
    gap = np.abs(ours[sample] - theirs).max()
    print(f"The span sweep: {seconds:.1f} s, against {slow:.0f} s: {slow / seconds:.1f}x; largest gap in m {gap:.0e}")


def route_memory(settings: Settings, contrast: dialoc.Contrast) -> None:
    with peak_memory(private=True) as peak:
        model = dialoc.load_model(settings.model, device=settings.device)
        seconds, way = timed(partial(circuits.route, model, contrast, cues=1))
    print(*way.findings()["sentence"], sep="\n")
    print(f"{settings.model}, {len(contrast)} pairs: {seconds:.0f} s, in {peak.gib:.1f} GiB of private memory")


def main(settings: Settings) -> None:
    whole = dialoc.load_contrast(settings.contrast)
    usable = [pair for pair in whole if not pair.defect]
    usable.sort(key=lambda pair: settings.shortest and len(pair.text_a))
    contrast = whole.with_pairs(usable[: settings.pairs])
    (route_memory if settings.memory else sweep_speed)(settings, contrast)


if __name__ == "__main__":
    with torch.no_grad():
        main(tyro.cli(Settings, description=__doc__))
