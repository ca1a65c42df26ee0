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
from dialoc.models.hooked import READOUT_ROWS, HookedModel
from dialoc.models.layout import Tokens, forked, padded, shared_prefix
from dialoc.models.points import point

log = logging.getLogger(__name__)

Case = tuple[Tokens, Tokens]  # the target, and the source of the patch
# From a case's index, some of its logits and the source's logits, to one number for each row of logits.
Measure = Callable[[int, Float[Tensor, "row vocab"], Float[Tensor, " vocab"]], Float[Tensor, " row"]]

_TOLERANCE = {torch.float32: 2e-4, torch.float64: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


@dataclass(frozen=True)
class Site:
    layer: int
    component: str = "resid"
    head: int | None = None

    @property
    def name(self) -> str:
        return point(self.layer, self.component)

    @property
    def birth(self) -> int:
        """The first block that must compute this site's fork."""
        return self.layer + (self.component == "resid")

    @property
    def part(self) -> int | slice:
        return slice(None) if self.head is None else self.head


def sites_of(model: HookedModel, component: str) -> list[Site]:
    check_choice("component", component, ("resid", "attn", "mlp", "head"))
    heads = range(model.n_heads) if component == "head" else [None]
    return [Site(layer, component, head) for layer in range(model.n_layers) for head in heads]


def site_table(sites: Sequence[Site]) -> pd.DataFrame:
    return pd.DataFrame([(site.layer, site.head) for site in sites], columns=["layer", "head"]).dropna(axis=1)


def check_whole_layers(sites: pd.DataFrame) -> None:
    if "head" in sites:
        raise DialocError("A sweep over heads has no commit layer. Read its curves instead.")


def _by_forks(model: HookedModel, cases: Sequence[Case], sites: Sequence[Site]) -> Float[Tensor, "case end d_model"]:
    # A hook that counts from the end would treat a shared token differently in the two sentences.
    batch = forked(cases, [site.birth for site in sites], model.n_layers, share=not model.hooked)
    slots: dict[str, list[tuple[int, int | slice]]] = defaultdict(list)
    for site, slot in zip(sites, batch.ends[0, 2:].tolist(), strict=True):
        slots[site.name].append((slot, site.part))

    def patch(name: str, activation: Tensor) -> Tensor:
        source = activation[torch.arange(len(cases)), batch.ends[:, 1]]
        for slot, part in slots[name]:
            activation[:, slot, part] = source[:, part]
        return activation

    return model.final_residual(batch, batch.at_ends, edits=[(name, partial(patch, name)) for name in slots])


def _by_reruns(model: HookedModel, case: Case, sites: Sequence[Site]) -> Float[Tensor, "end d_model"]:
    """The same result from one bare sentence a pass. Each rerun starts at the patched block."""
    target, source = (padded([tokens]) for tokens in case)
    final = point(model.n_layers - 1)
    patches = model.run(source, dict.fromkeys([final, *(site.name for site in sites)], lambda x: x[0, -1].clone()))
    earlier = [point(site.layer - 1) for site in sites if site.layer]
    clean = model.run(target, dict.fromkeys([final, *earlier], torch.clone))

    def patch(site: Site, activation: Tensor) -> Tensor:
        activation[0, -1, site.part] = patches[site.name][site.part]
        return activation

    ends = [clean[final][0, -1], patches[final]]
    for site in sites:
        start = (site.layer, clean[point(site.layer - 1)]) if site.layer else None
        edits = [(site.name, partial(patch, site))]
        ends.append(model.final_residual(target, lambda x: x[0, -1].clone(), edits=edits, start=start))
    return torch.stack(ends)


def _checked_forks(model: HookedModel, cases: Sequence[Case], sites: Sequence[Site]) -> Tensor | None:
    """The forks' result for one batch, or None if its longest case disagrees with plain causal attention."""
    longest = max(range(len(cases)), key=lambda index: len(cases[index][0]))
    probe = len(sites) // 4  # early, so that most blocks see the patched fork
    site, plain = sites[probe], padded(cases[longest])
    last_target, last_source = plain.ends[:, 0].tolist()

    def patch(activation: Tensor) -> Tensor:
        activation[0, last_target, site.part] = activation[1, last_source, site.part]
        return activation

    expected = model.final_residual(plain, plain.at_ends, edits=[(site.name, patch)])[:, 0].float()
    try:
        result = _by_forks(model, cases, sites)
    except (DialocError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # models that take no 4D mask or position ids fail in many ways
        reason = first_line(error)
    else:
        gap = float(((result[longest, [2 + probe, 1]] - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
        if gap <= _TOLERANCE[model.dtype]:
            return result
        reason = f"relative error {gap:.1e}"
    log.warning("This model fails the fork self-check (%s), so each patch takes a plain rerun.", reason)
    return None


def _measured(model: HookedModel, finals: Tensor, indices: Sequence[int], measure: Measure) -> np.ndarray:
    """Reads out a few hundred rows of logits at a time, as a vocabulary can be far wider than the model."""
    ends = finals.shape[1]
    values = torch.empty(len(indices), ends, dtype=torch.float64)
    together = max(1, READOUT_ROWS // ends)
    for first in range(0, len(indices), together):
        for start in range(0, ends, READOUT_ROWS):
            logits = model.readout(finals[first : first + together, start : start + READOUT_ROWS])
            if start == 0:
                sources = logits[:, 1].clone()
            for row, (some, source) in enumerate(zip(logits, sources, strict=True), first):
                values[row, start : start + len(some)] = measure(indices[row], some, source).cpu()
    return values.numpy()


def sweep(
    model: HookedModel, cases: Sequence[Case], sites: Sequence[Site], measure: Measure, label: str
) -> tuple[Float[np.ndarray, "case end"], str]:
    """`measure` of the clean target, the clean source and each patched site; and "forks" or "rerun".

    `sites` is in order of layer.
    """
    for site in sites:
        model.check_point(site.name)
    sizes = [len(target) + len(source) - shared_prefix(target, source) + len(sites) for target, source in cases]
    plan = model.plan(sizes)
    longest = max(range(len(cases)), key=lambda index: len(cases[index][0]))
    checked = next(indices for indices in plan if longest in indices)
    first = None if model.has_raw_hooks else _checked_forks(model, [cases[index] for index in checked], sites)
    method = "rerun" if first is None else "forks"
    if first is None:
        plan = [[index] for index in range(len(cases))]

    def compute(indices: list[int]) -> work.Step:
        if first is None:
            finals = _by_reruns(model, cases[indices[0]], sites)[None]
        else:
            finals = first if indices == checked else _by_forks(model, [cases[index] for index in indices], sites)
        return {"values": _measured(model, finals, indices, measure)}

    values = np.empty((len(cases), 2 + len(sites)))
    for indices, step in zip(plan, work.steps(label, plan, compute, key=[cases, sites, method]), strict=True):
        values[indices] = step["values"]
    return values, method
