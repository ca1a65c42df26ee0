"""Patches the last token of a target sentence from a source sentence, at many sites in one pass.

A patch at the last token changes nothing before it, so each site needs only a copy of that token: a fork.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from dialoc import work
from dialoc.errors import DialocError, check_choice, first_line
from dialoc.models.engine import READOUT_ROWS
from dialoc.models.hooked import HookedModel
from dialoc.models.layout import forked, padded
from dialoc.models.points import point
from dialoc.models.self_check import check_same, may_be_the_layout
from dialoc.patching.packing import Case, Sentence, arrange, plan_passes

log = logging.getLogger(__name__)

# From a case's index, some of its logits and the source's logits, to one number for each row of logits.
Measure = Callable[[int, Float[Tensor, "row vocab"], Float[Tensor, " vocab"]], Float[Tensor, " row"]]


@dataclass(frozen=True)
class Site:
    layer: int
    component: str = "resid"
    head: int | None = None

    @property
    def name(self) -> str:
        return point(self.layer, self.component)

    @property
    def first_block(self) -> int:
        """The first block that must compute this site's fork."""
        return self.layer + (self.component == "resid")

    @property
    def part(self) -> int | slice:
        return slice(None) if self.head is None else self.head


def sites_of(model: HookedModel, component: str) -> list[Site]:
    check_choice("component", component, ("resid", "attn", "mlp", "head"))
    heads = range(model.n_heads) if component == "head" else [None]
    return [Site(layer, component, head) for layer in model.layers_with(component) for head in heads]


def site_table(sites: Sequence[Site]) -> pd.DataFrame:
    return pd.DataFrame([(site.layer, site.head) for site in sites], columns=["layer", "head"]).dropna(axis=1)


def check_whole_layers(sites: pd.DataFrame) -> None:
    if "head" in sites:
        raise DialocError("A sweep over heads has no commit layer. Read its curves instead.")


@dataclass(frozen=True)
class _Finals:
    """The last block's output at the last token."""

    clean: dict[Sentence, Float[Tensor, " d_model"]]
    patched: Float[Tensor, "case site d_model"]


def _by_forks(model: HookedModel, cases: Sequence[Case], indices: Sequence[int], sites: Sequence[Site]) -> _Finals:
    share = not model.hooked  # a hook that counts from the end would treat a shared token differently in each sentence
    rows = arrange(cases, indices, len(sites), model.d_model, share=share)
    batch = forked([row for row, _ in rows], [site.first_block for site in sites], model.n_layers, share=share)
    last_token = {
        sentence: (number, int(batch.ends[number, index]))
        for number, (row, _) in enumerate(rows)
        for index, sentence in enumerate(row.sentences)
    }
    fork_set = {case: (number, index) for number, (_, own) in enumerate(rows) for index, case in enumerate(own)}
    source_rows, source_slots = torch.tensor([last_token[cases[index][1]] for index in indices]).T
    fork_rows, fork_sets = torch.tensor([fork_set[index] for index in indices]).T
    sets = int(fork_sets.max()) + 1
    first_fork = int(batch.layout.fork[0].int().argmax())
    fork_slots = first_fork + fork_sets[:, None] + sets * torch.arange(len(sites))  # [case, site]
    by_point: dict[str, list[tuple[Tensor, int | slice]]] = defaultdict(list)
    for number, site in enumerate(sites):
        by_point[site.name].append((fork_slots[:, number], site.part))

    def patch(name: str, activation: Tensor) -> Tensor:
        sources = activation[source_rows, source_slots]
        for slots, part in by_point[name]:
            activation[fork_rows, slots, part] = sources[:, part]
        return activation

    def read(hidden: Tensor) -> tuple[Tensor, ...]:
        return batch.at_ends(hidden), hidden[fork_rows[:, None], fork_slots], hidden[:, -1].clone()

    edits = [(name, partial(patch, name)) for name in by_point]
    ends, patched, canaries = model.run(batch, {point(model.n_layers - 1): read}, edits=edits).popitem()[1]
    check_same(model.dtype, canaries, ends[:, 0])
    clean = {s: ends[number, index] for number, (row, _) in enumerate(rows) for index, s in enumerate(row.sentences)}
    return _Finals(clean, patched)  # type: ignore[arg-type]


def _by_reruns(model: HookedModel, cases: Sequence[Case], indices: Sequence[int], sites: Sequence[Site]) -> _Finals:
    """The same result from one bare sentence a pass. Each rerun starts at the patched block."""
    final = point(model.n_layers - 1)
    earlier = [point(site.layer - 1) for site in sites if site.layer]
    at_last_token = dict.fromkeys([final, *(site.name for site in sites)], lambda x: x[0, -1].clone())
    sources = {source: model.run(padded([source]), at_last_token) for source in dict(cases[n][::-1] for n in indices)}
    clean = {source: found[final] for source, found in sources.items()}

    def patch(site: Site, values: Tensor, activation: Tensor) -> Tensor:
        activation[0, -1, site.part] = values[site.part]
        return activation

    patched = []
    for target, source in (cases[index] for index in indices):
        batch = padded([target])
        unpatched = model.run(batch, dict.fromkeys([final, *earlier], torch.clone))
        clean[target] = unpatched[final][0, -1]
        for site in sites:
            start = (site.layer, unpatched[point(site.layer - 1)]) if site.layer else None
            edits = [(site.name, partial(patch, site, sources[source][site.name]))]
            patched.append(model.final_residual(batch, lambda x: x[0, -1].clone(), edits=edits, start=start))
    return _Finals(clean, torch.stack(patched).unflatten(0, (len(indices), len(sites))))


def _measured(
    model: HookedModel, cases: Sequence[Case], indices: Sequence[int], finals: _Finals, measure: Measure
) -> Float[np.ndarray, "case end"]:
    """Reads out a few hundred rows of logits at a time, as a vocabulary can be far wider than the model."""
    clean = dict(zip(finals.clean, model.readout(torch.stack(list(finals.clean.values()))), strict=True))
    n_sites = finals.patched.shape[1]
    values = torch.empty(len(indices), 2 + n_sites, dtype=torch.float64)
    for row, index in enumerate(indices):
        target, source = cases[index]
        values[row, :2] = measure(index, torch.stack([clean[target], clean[source]]), clean[source]).cpu()
    together = max(1, 2 * READOUT_ROWS // n_sites)
    for first in range(0, len(indices), together):
        for start in range(0, n_sites, READOUT_ROWS):
            logits = model.readout(finals.patched[first : first + together, start : start + READOUT_ROWS])
            for row, own in enumerate(logits, first):
                source = cases[indices[row]][1]
                values[row, 2 + start : 2 + start + len(own)] = measure(indices[row], own, clean[source]).cpu()
    return values.numpy()


class _Patcher:
    """Patches by forks for as long as they pass their checks, and from then on by reruns."""

    def __init__(self, model: HookedModel, cases: Sequence[Case], sites: Sequence[Site], plan: list[list[int]]) -> None:
        self._model, self._cases, self._sites = model, cases, sites
        by_length = sorted((sentence for case in cases for sentence in case), key=len)
        # Only a long sentence can show that a window is misplaced, and it costs more to run.
        self._checked = by_length[-1] if len(by_length[-1]) > model.attention_reach else by_length[0]
        self._first_pass = next(own for own in plan if any(self._checked in cases[index] for index in own))
        self._first_finals: _Finals | None = None
        self.by_forks = not model.has_raw_hooks

    def _forked(self, indices: list[int]) -> _Finals:
        if self._first_finals is None:
            # A canary cannot show that the mask itself is wrong, so one sentence is also run alone.
            self._first_finals = _by_forks(self._model, self._cases, self._first_pass, self._sites)
            alone = self._model.final_residual(padded([self._checked]), lambda hidden: hidden[0, -1].clone())
            check_same(self._model.dtype, self._first_finals.clean[self._checked], alone)
        if indices == self._first_pass:
            return self._first_finals
        return _by_forks(self._model, self._cases, indices, self._sites)

    def __call__(self, indices: list[int]) -> _Finals:
        if self.by_forks:
            try:
                return self._forked(indices)
            except Exception as error:
                if not may_be_the_layout(error):
                    raise
                self.by_forks, reason = False, first_line(error)
            finals = _by_reruns(self._model, self._cases, indices, self._sites)  # a hook's own error comes up again
            log.warning("This model fails the fork self-check (%s), so each patch takes a plain rerun.", reason)
            return finals
        return _by_reruns(self._model, self._cases, indices, self._sites)


def sweep(
    model: HookedModel, cases: Sequence[Case], sites: Sequence[Site], measure: Measure, label: str
) -> tuple[Float[np.ndarray, "case end"], str]:
    """`measure` of the clean target, the clean source and each patched site; and "forks" or "rerun".

    `sites` is in order of layer. A sentence that several cases share is run once in a pass, and cases that share
    one are put in the same pass where they fit.
    """
    for site in sites:
        model.check_point(site.name)
    plan = plan_passes(cases, len(sites), 1 if model.has_raw_hooks else model.batch_tokens)
    patcher = _Patcher(model, cases, sites, plan)

    def compute(indices: list[int]) -> work.Step:
        values = _measured(model, cases, indices, patcher(indices), measure)
        return {"values": values, "by_forks": np.full(len(indices), patcher.by_forks)}

    found = work.in_batches(label, plan, compute, key=[cases, sites])
    return found["values"], "forks" if found["by_forks"].all() else "rerun"
