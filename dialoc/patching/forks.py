"""Patches the last token of a target sentence from a source sentence, at many sites in one pass.

A patch at the last token changes nothing before it, so each site needs only a copy of that token: a fork.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from dialoc import work
from dialoc.errors import first_line
from dialoc.models.engine import READOUT_ROWS
from dialoc.models.hooked import HookedModel
from dialoc.models.layout import Batch, forked, padded
from dialoc.models.points import point
from dialoc.models.self_check import check_same, may_be_the_layout
from dialoc.patching.packing import Case, Sentence, arrange, plan_passes
from dialoc.patching.sites import Site, SiteSet

log = logging.getLogger(__name__)

# From a case's index, some of its logits and the source's logits, to one number for each row of logits.
Measure = Callable[[int, Float[Tensor, "row vocab"], Float[Tensor, " vocab"]], Float[Tensor, " row"]]


@dataclass(frozen=True)
class _Job:
    model: HookedModel
    cases: Sequence[Case]
    sites: Sequence[Site | SiteSet]
    tail: int  # the tokens that follow the patched one in each sentence
    fixed: Mapping[str, Tensor] | None  # by hook point, what to patch in, in place of the source's activation

    @cached_property
    def by_point(self) -> dict[str, tuple[Tensor, Tensor | None]]:
        """For each thing to replace at a hook point: its site's number, and which head or neuron it is."""
        listed: dict[str, list[tuple[int, int | None]]] = defaultdict(list)
        for number, site in enumerate(self.sites):
            for name, indices in site.parts.items():
                listed[name] += [(number, index) for index in indices or [None]]  # type: ignore[list-item]
        columns = {name: tuple(zip(*own, strict=True)) for name, own in listed.items()}
        return {
            name: (torch.tensor(numbers), None if None in indices else torch.tensor(indices))
            for name, (numbers, indices) in columns.items()
        }

    def alone(self, sentence: Sentence) -> Batch:
        return padded([sentence], prompts=[len(sentence) - self.tail])


@dataclass(frozen=True)
class _Finals:
    """The last block's output at the patched token and those after it."""

    clean: dict[Sentence, Float[Tensor, "chain d_model"]]
    patched: Float[Tensor, "case site chain d_model"]


def _by_forks(job: _Job, indices: Sequence[int]) -> _Finals:
    model, cases, sites, chain = job.model, job.cases, job.sites, 1 + job.tail
    share = not model.hooked  # a hook that counts from the end would treat a shared token differently in each sentence
    rows = arrange(cases, indices, chain * len(sites), model.d_model, share=share)
    first_blocks = [site.first_block for site in sites]
    batch = forked([row for row, _ in rows], first_blocks, model.n_layers, share=share, tail=job.tail)
    places = {s: (number, index) for number, (row, _) in enumerate(rows) for index, s in enumerate(row.sentences)}
    fork_set = {case: (number, index) for number, (_, own) in enumerate(rows) for index, case in enumerate(own)}
    source_rows, source_numbers = torch.tensor([places[cases[index][1]] for index in indices]).T
    source_slots = batch.ends[source_rows, chain * source_numbers]
    fork_rows, fork_sets = torch.tensor([fork_set[index] for index in indices]).T
    sets = int(fork_sets.max()) + 1
    first_fork = int(batch.layout.fork[0].int().argmax())
    fork_slots = first_fork + chain * (fork_sets[:, None] + sets * torch.arange(len(sites)))  # [case, site]
    by_point, fixed = job.by_point, job.fixed  # a remote pass cannot take the model along

    def patch(name: str, activation: Tensor) -> Tensor:
        sources = activation[source_rows, source_slots] if fixed is None else fixed[name].to(activation)[None]
        numbers, parts = by_point[name]
        if parts is None:
            activation[fork_rows[:, None], fork_slots[:, numbers]] = sources[:, None]
        else:
            activation[fork_rows[:, None], fork_slots[:, numbers], parts] = sources[:, parts]
        return activation

    def read(hidden: Tensor) -> tuple[Tensor, ...]:
        chains = hidden[fork_rows[:, None, None], fork_slots[..., None] + torch.arange(chain)]
        return batch.at_ends(hidden).unflatten(1, (-1, chain)), chains, hidden[:, -1].clone()

    edits = [(name, partial(patch, name)) for name in by_point]
    ends, patched, canaries = model.run(batch, {point(model.n_layers - 1): read}, edits=edits).popitem()[1]
    check_same(model.dtype, canaries, ends[:, 0, 0])
    return _Finals({sentence: ends[place] for sentence, place in places.items()}, patched)  # type: ignore[misc]


def _by_reruns(job: _Job, indices: Sequence[int]) -> _Finals:
    """The same result from one bare sentence a pass. Each rerun starts at the patched block."""
    model, at, final = job.model, -1 - job.tail, point(job.model.n_layers - 1)
    earlier = [point(site.layer - 1) for site in job.sites if site.layer]

    def chain_of(activation: Tensor) -> Tensor:
        return activation[0, at:].clone()

    def patch(values: Tensor, parts: list[int] | None, activation: Tensor) -> Tensor:
        which = slice(None) if parts is None else parts
        activation[0, at, which] = values.to(activation)[which]
        return activation

    reads = dict.fromkeys([final, *job.by_point], chain_of)
    sources = {own: model.run(job.alone(own), reads) for own in dict.fromkeys(job.cases[n][1] for n in indices)}
    clean = {source: found[final] for source, found in sources.items()}
    patched = []
    for target, source in (job.cases[index] for index in indices):
        batch = job.alone(target)
        unpatched = model.run(batch, dict.fromkeys([final, *earlier], torch.clone))
        clean[target] = chain_of(unpatched[final])
        values = job.fixed or {name: chain[0] for name, chain in sources[source].items()}
        for site in job.sites:
            start = (site.layer, unpatched[point(site.layer - 1)]) if site.layer else None
            edits = [(name, partial(patch, values[name], parts)) for name, parts in site.parts.items()]
            patched.append(model.final_residual(batch, chain_of, edits=edits, start=start))
    return _Finals(clean, torch.stack(patched).unflatten(0, (len(indices), len(job.sites))))


def _measured(
    job: _Job, indices: Sequence[int], finals: _Finals, offset: int, measure: Measure
) -> Float[np.ndarray, "case end"]:
    """Reads out a few hundred rows of logits at a time, as a vocabulary can be far wider than the model."""
    model, cases, n_sites = job.model, job.cases, len(job.sites)
    clean = dict(zip(finals.clean, model.readout(torch.stack(list(finals.clean.values()))[:, offset]), strict=True))
    values = torch.empty(len(indices), 2 + n_sites, dtype=torch.float64)
    for row, index in enumerate(indices):
        target, source = cases[index]
        values[row, :2] = measure(index, torch.stack([clean[target], clean[source]]), clean[source]).cpu()
    together = max(1, 2 * READOUT_ROWS // n_sites)
    for first in range(0, len(indices), together):
        for start in range(0, n_sites, READOUT_ROWS):
            logits = model.readout(finals.patched[first : first + together, start : start + READOUT_ROWS, offset])
            for row, own in enumerate(logits, first):
                source = cases[indices[row]][1]
                values[row, 2 + start : 2 + start + len(own)] = measure(indices[row], own, clean[source]).cpu()
    return values.numpy()


class _Patcher:
    """Patches by forks for as long as they pass their checks, and from then on by reruns."""

    def __init__(self, job: _Job, plan: list[list[int]], try_forks: bool) -> None:
        self._job = job
        by_length = sorted((sentence for case in job.cases for sentence in case), key=len)
        # Only a long sentence can show that a window is misplaced, and it costs more to run.
        self._checked = by_length[-1] if len(by_length[-1]) > job.model.attention_reach else by_length[0]
        self._first_pass = next(own for own in plan if any(self._checked in job.cases[index] for index in own))
        self._first_finals: _Finals | None = None
        self.by_forks = try_forks and not job.model.has_raw_hooks

    def _forked(self, indices: list[int]) -> _Finals:
        model = self._job.model
        if self._first_finals is None:
            # A canary cannot show that the mask itself is wrong, so one sentence is also run alone.
            self._first_finals = _by_forks(self._job, self._first_pass)
            alone = model.final_residual(self._job.alone(self._checked), lambda hidden: hidden[0, -1].clone())
            check_same(model.dtype, self._first_finals.clean[self._checked][-1], alone)
        return self._first_finals if indices == self._first_pass else _by_forks(self._job, indices)

    def __call__(self, indices: list[int]) -> _Finals:
        if self.by_forks:
            try:
                return self._forked(indices)
            except Exception as error:
                if not may_be_the_layout(error):
                    raise
                self.by_forks, reason = False, first_line(error)
            finals = _by_reruns(self._job, indices)  # a hook's own error comes up again
            log.warning("This model fails the fork self-check (%s), so each patch takes a plain rerun.", reason)
            return finals
        return _by_reruns(self._job, indices)


def sweep(
    model: HookedModel,
    cases: Sequence[Case],
    sites: Sequence[Site | SiteSet],
    measure: Measure,
    label: str,
    *,
    later: Sequence[Measure] = (),
    fixed: Mapping[str, Tensor] | None = None,
    try_forks: bool = True,
) -> tuple[Float[np.ndarray, "case end"], str]:
    """`measure` of the clean target, the clean source and each patched site; and "forks" or "rerun".

    `sites` is in order of layer. A sentence that several cases share is run once in a pass, and cases that share
    one are put in the same pass where they fit.

    With `later`, each sentence goes on past the patched token, by one token for each of those measures, and all the
    measures are summed. With `fixed`, a patch takes those values by hook point, and not the source's.
    """
    job = _Job(model, cases, sites, len(later), fixed)
    for name in job.by_point:
        model.check_point(name)
    if not cases:
        return np.empty((0, 2 + len(sites))), "forks"
    plan = plan_passes(cases, (1 + job.tail) * len(sites), 1 if model.has_raw_hooks else model.batch_tokens)
    patcher = _Patcher(job, plan, try_forks)

    def compute(indices: list[int]) -> work.Step:
        finals = patcher(indices)
        values = [_measured(job, indices, finals, *own) for own in enumerate([measure, *later])]
        return {"values": np.sum(values, axis=0), "by_forks": np.full(len(indices), patcher.by_forks)}

    found = work.in_batches(label, plan, compute, key=[cases, sites, *([job.tail] if later else [])])
    return found["values"], "forks" if found["by_forks"].all() else "rerun"
