"""A few features of a span's residual, fitted on the choosing half: a subspace's coordinates, or an SAE's features."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from dialoc import work
from dialoc.circuits.span_runs import A, B, Change, SpanRuns, States

RANKS = (1, 2, 4, 8)
_STEPS, _CASES_A_STEP = 40, 12
_TURN = 0.15  # roughly the angle by which the first steps turn a direction


class Features(NamedTuple):
    """What they leave of a residual, such as an SAE's error, is never changed."""

    encode: Callable[[States], Float[Tensor, "token feature"]]
    written: Callable[[States, Float[Tensor, "... feature"]], States]  # what a change of them adds to these residuals
    first: Float[Tensor, " d_model"]  # the leading one's direction

    def difference(self, runs: SpanRuns, number: int) -> Float[Tensor, " feature"]:
        return self.encode(runs.span(number, B)).mean(dim=0) - self.encode(runs.span(number, A)).mean(dim=0)

    def exchange(self, runs: SpanRuns) -> Change:
        """Moves side a's span by the difference of the two sides' means."""
        return lambda number, states: states + self.written(states, self.difference(runs, number))

    def removal(self, fitted_on: SpanRuns) -> Change:
        """Sets them to their mean over both sides."""
        every = torch.cat([fitted_on.span(number, side) for number in range(fitted_on.count) for side in (A, B)])
        centre = self.encode(every).mean(dim=0)
        return lambda _, states: states + self.written(states, centre - self.encode(states))


def subspace(columns: Float[Tensor, "d_model rank"]) -> Features:
    basis = torch.linalg.qr(columns).Q  # its first k columns span the first k that were given
    return Features(lambda states: states @ basis, lambda _, change: change @ basis.T, basis[:, 0])


def differences(runs: SpanRuns) -> Float[Tensor, "case d_model"]:
    return torch.stack([runs.span(n, B).mean(dim=0) - runs.span(n, A).mean(dim=0) for n in range(runs.count)])


def random_columns(width: int, rank: int, *seed: int) -> Float[Tensor, "d_model rank"]:
    return torch.from_numpy(np.random.default_rng([rank, *seed]).normal(size=(width, rank))).float()


def learned_columns(runs: SpanRuns, m_b: Float[Tensor, " case"], seed: int) -> Float[Tensor, "d_model rank"]:
    """Distributed alignment search for all ranks at once: each case exchanges the first 1, 2, 4 or 8 columns.

    It starts from the mean difference, and is trained to match `m_b`. One that maximised `m` could overshoot along a
    path that the model never uses.
    """
    by_case, random = differences(runs), np.random.default_rng(seed)
    width, mean = by_case.shape[1], by_case.mean(dim=0, keepdim=True)
    spread = torch.linalg.svd(by_case - mean, full_matrices=False).Vh
    start = torch.cat([mean.T, spread.T, random_columns(width, RANKS[-1], seed)], dim=1)[:, : min(RANKS[-1], width)]
    columns = torch.linalg.qr(start).Q.requires_grad_()
    optimizer = torch.optim.Adam([columns], lr=_TURN / math.sqrt(width))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, _STEPS)
    for _ in work.track("Learning a subspace", range(_STEPS)):
        numbers, ranks = random.permutation(runs.count)[:_CASES_A_STEP].tolist(), random.choice(RANKS, runs.count)
        with torch.enable_grad():
            by_rank = {rank: subspace(columns[:, :rank]).exchange(runs) for rank in RANKS}
            m = runs.margins(numbers, A, lambda n, states: by_rank[ranks[n]](n, states))  # noqa: B023
            (columns.grad,) = torch.autograd.grad((m - m_b[numbers]).square().mean(), columns)
        optimizer.step()
        schedule.step()
    return columns.detach()


def _of_sae(sae: Any, numbers: Int[Tensor, " feature"]) -> Features:
    def decoded(states: States, activations: Tensor) -> States:
        sae.encode(states.to(sae.device))  # an SAE that normalises its input undoes that by what it saw last
        return sae.decode(activations.to(sae.W_dec)).float().cpu()

    def written(states: States, change: Tensor) -> States:
        activations = torch.zeros(len(states), len(sae.W_dec))
        activations[:, numbers] = change
        return decoded(states, activations) - decoded(states, 0 * activations)

    first = sae.W_dec[int(numbers[0])].detach().float().cpu()
    return Features(lambda states: sae.encode(states.to(sae.device)).float().cpu()[:, numbers], written, first)


def leading_sae_features(sae: Any, runs: SpanRuns) -> dict[int, Features]:
    """By rank: those whose mean difference writes most to the residual."""
    every = _of_sae(sae, torch.arange(len(sae.W_dec)))
    mean = torch.stack([every.difference(runs, number) for number in range(runs.count)]).mean(dim=0)
    order = (mean.abs() * sae.W_dec.norm(dim=1).cpu()).argsort(descending=True, stable=True)
    return {rank: _of_sae(sae, order[:rank]) for rank in RANKS}
