"""Every head's and neuron's effect on `m`, to first order: its change at the last token, times its mean slope."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from dialoc import work
from dialoc.causal.cases import Case
from dialoc.causal.gradients import Traced, Tracer
from dialoc.causal.metrics import MARGIN
from dialoc.circuits.direct import DirectPaths, by_index
from dialoc.models.hooked import HookedModel
from dialoc.models.layout import Sentence
from dialoc.models.points import point

Place = tuple[int, str]  # a layer, and "head" or "neuron"
MEASURES = ("estimate", "direct", "change")  # the last is the activation on side b less that on side a


@dataclass(frozen=True)
class Attribution:
    m: Float[np.ndarray, "case side"]
    rescaled: Float[np.ndarray, " case"]  # the part of the shift that is the final norm's change of scale
    means: dict[str, dict[Place, np.ndarray]]  # by measure, each component's mean over the cases


def _sums(
    paths: DirectPaths, cases: Sequence[Case], traced: Traced, places: Sequence[Place]
) -> tuple[Tensor, Sequence[Tensor]]:
    """Each reading's part of `m` on both sides and of `rescaled`; and each place's sums, [measure, index]."""
    numbers, a, b = traced
    first_tokens = torch.tensor([(cases[number].answer_a[0], cases[number].answer_b[0]) for number in numbers])
    reading_a, reading_b = (paths.reading(side.finals[:, 0], first_tokens) for side in (a, b))
    between, sums = (reading_a + reading_b) / 2, []  # one reading for both, so that no change means no effect
    # A case counts once, however many runs its answers take.
    shares = torch.tensor([1 / len(MARGIN.readings(cases[number])) for number in numbers]).to(between.device)
    final = (a.finals[:, 0].to(between) + b.finals[:, 0].to(between)) / 2
    rescaled = shares * ((reading_b - reading_a) * final).sum(dim=-1)
    for place in places:
        of_a, of_b = a.activations[point(*place)], b.activations[point(*place)]
        change, slope = of_b.float() - of_a.float(), traced.slope(point(*place))
        direct = paths.effects(*place, of_b, between) - paths.effects(*place, of_a, between)
        estimate, direct, change = (x.to(shares) for x in (by_index(change * slope), direct, by_index(change)))
        sums.append(torch.stack([estimate.sum(dim=0), shares @ direct, shares @ change]))
    by_place = torch.cat(sums, dim=1).cpu().double().split([each.shape[1] for each in sums], dim=1)
    return torch.stack([a.m.to(shares), b.m.to(shares), rescaled], dim=1).cpu(), by_place


@torch.no_grad()
def attribute_all(model: HookedModel, cases: Sequence[Case], places: Sequence[Place], label: str) -> Attribution:
    """Only means are kept, since a model may have a million neurons."""
    points, paths = [point(*place) for place in places], DirectPaths(model)
    tracer = Tracer(model, cases, points)

    def summed(step: list[int]) -> work.Step:
        m, totals = np.zeros((len(cases), 3)), dict[str, Any]()
        for traced in tracer.trace(step):
            by_reading, sums = _sums(paths, cases, traced, places)
            np.add.at(m, traced.numbers, by_reading.numpy())
            totals = {name: totals.get(name, 0) + added.numpy() for name, added in zip(points, sums, strict=True)}
        return {"m": m[step], **totals}

    m, totals = np.zeros((len(cases), 3)), {place: np.zeros((len(MEASURES), 1)) for place in places}
    for step, found in zip(tracer.steps, work.steps(label, tracer.steps, summed, key=cases), strict=True):
        m[step] = found["m"]
        totals = {place: total + found[point(*place)] / len(cases) for place, total in totals.items()}
    means = {name: {place: totals[place][n] for place in places} for n, name in enumerate(MEASURES)}
    return Attribution(m[:, :2], m[:, 2], means)


@torch.no_grad()
def mean_activations(model: HookedModel, contexts: Sequence[Sentence], places: Sequence[Place]) -> dict[str, Tensor]:
    """By hook point, over all tokens but the first and a chat template's opening."""
    totals, count = dict[str, Tensor](), 0
    for _, batch in work.track("Averaging", model.batches(contexts)):
        counted = batch.layout.real & (batch.layout.positions >= max(len(model.encoder.opening), 1))
        reads = dict.fromkeys((point(*place) for place in places), partial(_summed, counted))
        totals = {name: added + totals.get(name, 0) for name, added in model.run(batch, reads).items()}
        count += int(counted.sum())
    return {name: total.cpu() / max(count, 1) for name, total in totals.items()}


def _summed(counted: Tensor, activation: Tensor) -> Tensor:
    return activation[counted.to(activation.device)].float().sum(dim=0)
