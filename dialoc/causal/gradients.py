"""The effects of patches at the last token, to first order: a change, times the mean of its slopes on the two sides."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from dialoc import work
from dialoc.causal.cases import Case, Cases
from dialoc.causal.effects import Effects, effects_of
from dialoc.causal.metrics import MARGIN, Reading, measure_of
from dialoc.causal.sites import Joint, Sites
from dialoc.errors import DialocError
from dialoc.models import HookedModel
from dialoc.models.checked import CheckedPath
from dialoc.models.gradients import batch_gradients
from dialoc.models.layout import Batch, Sentence, padded

_CASES_A_STEP = 64


class LastTokens(NamedTuple):
    """One side of some readings. The last two are by hook point."""

    m: Float[Tensor, " reading"]
    finals: Float[Tensor, "reading chain d_model"]
    activations: dict[str, Tensor]
    gradients: dict[str, Tensor]


class Traced(NamedTuple):
    numbers: list[int]  # of each reading's case
    a: LastTokens
    b: LastTokens

    def slope(self, name: str) -> Tensor:
        """Either side's alone misses a component whose effect has levelled off there."""
        return (self.a.gradients[name] + self.b.gradients[name]) / 2


class Tracer:
    def __init__(self, model: HookedModel, cases: Sequence[Case], points: Sequence[str]) -> None:
        self._model, self._points = model, points
        self._readings = list(map(MARGIN.readings, cases))
        lengths = [max(len(case.target), len(case.source)) + len(MARGIN.readings(case)[0].tail) for case in cases]
        # A recurrent layer writes to its cache in place, which a gradient cannot be trusted to follow.
        cause = model.why_alone(max(lengths, default=0)) or "the model has recurrent layers" * model.parts.is_hybrid
        paths = "after a cache", "each case run whole"
        self._path = CheckedPath(model, "gradients", paths, model.refusals.of_caches, cause)
        order = sorted(range(len(cases)), key=lambda number: len(cases[number].target))
        self.steps = [order[start : start + _CASES_A_STEP] for start in range(0, len(order), _CASES_A_STEP)]

    def _differentiated(self, batch: Batch, readings: Sequence[Reading], chain: int, **options: object) -> LastTokens:
        outputs: list[Tensor] = []

        def objective(final: Tensor) -> Tensor:
            m = MARGIN.values(self._model, readings, final[:, None, -chain:])[:, 0]
            outputs.extend([m.detach(), final[:, -chain:].detach()])
            return m.sum()

        by_point = batch_gradients(self._model, batch, self._points, objective, **options)
        found = dict(zip(self._points, by_point, strict=True))
        activations, gradients = ({name: both[n][:, -chain].clone() for name, both in found.items()} for n in (0, 1))
        return LastTokens(outputs[0], outputs[1], activations, gradients)

    def _after_cache(self, sentences: Sequence[Sentence], readings: Sequence[Reading], chain: int) -> LastTokens:
        """The earlier tokens are run without a graph, and reach the last one through the cache."""
        model, prompts = self._model, [len(ids) - chain + 1 for ids in sentences]
        whole = padded(sentences, prompts=prompts, pad_left=True)
        parts = slice(-chain), slice(-chain, None)
        earlier, last = (Batch(whole.ids[:, part], whole.layout[:, part], whole.ends) for part in parts)
        inputs = {"attention_mask": whole.layout.real.long().to(model.device), "use_cache": True}
        inputs["past_key_values"] = model.filled_cache(earlier)
        found, shortest = self._differentiated(last, readings, chain, inputs=inputs), prompts.index(min(prompts))
        self._path.check_alone(sentences[shortest], prompts[shortest], found.finals[shortest, -1])
        return found

    def _each_whole(self, sentences: Sequence[Sentence], readings: Sequence[Reading], chain: int) -> LastTokens:
        batches = [padded([ids], prompts=[len(ids) - chain + 1]) for ids in sentences]
        alone = [
            self._differentiated(batch, [reading], chain) for batch, reading in zip(batches, readings, strict=True)
        ]
        m, finals, *by_point = zip(*alone, strict=True)
        activations, gradients = (
            {name: torch.cat([run[name] for run in runs]) for name in runs[0]} for runs in by_point
        )
        return LastTokens(torch.cat(m), torch.cat(finals), activations, gradients)

    def _one_side(self, contexts: Sequence[Sentence], readings: Sequence[Reading]) -> LastTokens:
        chain = 1 + max(len(reading.tail) for reading in readings)
        tails = [reading.tail + (0,) * (chain - 1 - len(reading.tail)) for reading in readings]
        sentences = [context + tail for context, tail in zip(contexts, tails, strict=True)]
        whole = partial(self._each_whole, sentences, readings, chain)
        if min(map(len, contexts)) == 1:  # there is nothing to cache
            return whole()
        return self._path.run(partial(self._after_cache, sentences, readings, chain), whole)

    def trace(self, step: Sequence[int]) -> Iterator[Traced]:
        """The cases of one of `steps`, a batch at a time."""
        runs = [(number, reading) for number in step for reading in self._readings[number]]
        # The graph holds each row's keys and values once more, so a token counts twice.
        sizes = [2 * max(len(reading.case.target), len(reading.case.source)) for _, reading in runs]
        for rows in self._model.plan(sizes):
            numbers, readings = zip(*(runs[row] for row in rows), strict=True)
            a = self._one_side([reading.case.target for reading in readings], readings)
            yield Traced(list(numbers), a, self._one_side([reading.case.source for reading in readings], readings))


@torch.no_grad()
def attribute(model: HookedModel, cases: Cases, sites: Sites, *, null: bool = True) -> Effects:
    """Estimates what `patch` gives, for any number of sites, from a backward pass on each side.

    Args:
        model: The model, with any active hooks.
        cases: Cases with answers.
        sites: Sites at the last token.
        null: Also estimates the patch from each case's `null_source`.
    """
    joints = list(map(Joint, sites))
    if measure_of(None, cases.rows) is not MARGIN or not all(joint.is_last for joint in joints):
        raise DialocError("Attribution needs cases with answers, and sites at the last token.")

    def estimate(traced: Traced, joint: Joint, name: str) -> Tensor:
        of_a, of_b = traced.a.activations[name].float(), traced.b.activations[name].float()
        return ((joint.mix(name, of_a, of_b) - of_a) * traced.slope(name)).flatten(1).sum(dim=1).to(traced.a.m)

    def values(rows: Sequence[Case]) -> tuple[np.ndarray, str]:
        tracer = Tracer(model, rows, list(dict.fromkeys(name for joint in joints for name in joint.points)))
        m = np.zeros((len(rows), 2 + len(joints)))
        for traced in (traced for step in work.track("Attributing", tracer.steps) for traced in tracer.trace(step)):
            fitted = [joint.for_cases([rows[number] for number in traced.numbers]) for joint in joints]
            patched = [traced.a.m + sum(estimate(traced, joint, name) for name in joint.points) for joint in fitted]
            np.add.at(m, traced.numbers, torch.stack([traced.a.m, traced.b.m, *patched], dim=1).cpu().numpy())
        return m, "gradients"

    return effects_of([cases], sites, MARGIN, null, values)[0]
