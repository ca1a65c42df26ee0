"""Splices a span of the source's residuals into the target's, with the source's number of tokens, and runs on.

Positions follow the spliced row. With equal lengths, that is ordinary patching. A spliced row is a list of slots of the
clean pass, so the packer sees what it shares with the others, as it does for tokens.
"""

from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dialoc.causal.cases import Case
from dialoc.causal.metrics import Finals, Reading
from dialoc.causal.sites import Site
from dialoc.models import HookedModel
from dialoc.models.checked import CheckedPath
from dialoc.models.layout import Sentence, padded
from dialoc.models.packing import Packer, Text
from dialoc.models.points import point


class Clean(NamedTuple):
    """One layer's output in the clean pass."""

    layer: int
    tokens: Int[Tensor, " slot"]
    states: Float[Tensor, "slot d_model"]


class Runs(NamedTuple):
    outputs: list[Float[Tensor, "slot d_model"]]  # of the layers that were asked for, and then of the last
    tokens: Int[Tensor, " slot"]
    slots: list[list[int]]  # of each text


# With a `Clean`, the texts' ids are its slots, and they are run from its layer on.
Runner = Callable[[Sequence[Text], Sequence[int], Clean | None], Runs]


def in_shared_rows(
    model: HookedModel, path: CheckedPath, texts: Sequence[Text], layers: Sequence[int], clean: Clean | None
) -> Runs:
    packed, start = Packer(model.d_model, model.hooked).lay_out(texts), None
    if clean:
        start = clean.layer + 1, clean.states[packed.batch.ids]
        packed = replace(packed, batch=replace(packed.batch, ids=clean.tokens[packed.batch.ids]))
    tokens = packed.batch.ids.flatten()
    return Runs(path.run_packed(packed, torch.arange(len(tokens)), start=start, layers=layers), tokens, packed.slots)


def in_own_rows(model: HookedModel, texts: Sequence[Text], layers: Sequence[int], clean: Clean | None) -> Runs:
    points, runs = [*map(point, layers), point(model.n_layers - 1)], []
    for ids, prompt, _ in texts:
        start = (clean.layer + 1, clean.states[None, list(ids)]) if clean else None
        batch = padded([clean.tokens[list(ids)].tolist() if clean else ids], prompts=[prompt])
        runs.append(model.run(batch, dict.fromkeys(points, lambda hidden: hidden[0].clone()), start=start))
    slots = [list(range(*edges)) for edges in pairwise(accumulate((len(text.ids) for text in texts), initial=0))]
    tokens = torch.tensor([token for text in texts for token in text.ids])
    return Runs([torch.cat([run[name] for run in runs]) for name in points], tokens, slots)


def _spliced(case: Case, span: str, target: list[int], source: list[int]) -> Sentence:
    slots, done = list[int](), 0
    for in_target, in_source in case.stretches(span):
        slots += target[done : in_target.start] + source[in_source.start : in_source.stop]
        done = in_target.stop
    return (*slots, *target[done:])


def longest_spliced(readings: Sequence[Reading], spans: Set[str]) -> int:
    """A spliced row can be longer than either of its runs."""
    return max(
        len(reading.case.target + reading.tail) + sum(len(b) - len(a) for a, b in reading.case.stretches(span))
        for reading in readings
        for span in spans
    )


def splice(model: HookedModel, readings: Sequence[Reading], sites: Sequence[Site], run: Runner) -> Finals:
    """`sites` is in order of layer, and the readings' tails are equally long."""
    tail, layers = len(readings[0].tail), sorted({site.layer for site in sites})
    contexts = [(ids, reading.tail) for reading in readings for ids in (reading.case.target, reading.case.source)]
    clean = run([Text(ids + answer, len(ids)) for ids, answer in contexts], layers, None)
    sides = list(zip(readings, clean.slots[::2], clean.slots[1::2], strict=True))

    def chains(final: Tensor, paths: Sequence[Sequence[int]]) -> Float[Tensor, "text chain d_model"]:
        return final[torch.tensor([slots[-1 - tail :] for slots in paths])]

    finals = [chains(clean.outputs[-1], clean.slots).unflatten(0, (len(readings), 2))]
    for states, (layer, of_layer) in zip(clean.outputs, groupby(sites, lambda site: site.layer), strict=False):
        spans = [site.span for site in of_layer]
        rows = [_spliced(reading.case, span, target, source) for reading, target, source in sides for span in spans]
        texts, found = [Text(slots, len(slots) - tail) for slots in rows], chains(states, rows)
        if layer < model.n_layers - 1:
            for numbers in Packer(model.d_model, model.hooked).passes([[text] for text in texts], model.batch_tokens):
                onward = run([texts[number] for number in numbers], (), Clean(layer, clean.tokens, states))
                found[numbers] = chains(onward.outputs[-1], onward.slots).to(found)
        finals.append(found.unflatten(0, (len(readings), len(spans))).to(finals[0]))
    return torch.cat(finals, dim=1)
