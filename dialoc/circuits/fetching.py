"""From which span does a head fetch the shift? Its output is a sum over the tokens that it attends to."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from dialoc import work
from dialoc.causal.cases import Case, Cases
from dialoc.causal.effects import patch
from dialoc.causal.sites import Ablation, Site
from dialoc.causal.spans import SPANS
from dialoc.models import HookedModel
from dialoc.models.layout import Sentence
from dialoc.models.points import point
from dialoc.models.rounding import relative_error

log = logging.getLogger(__name__)
SOURCES = ["layer", "index", "span", "recovered", "low", "high", "null"]
Parts = Float[Tensor, "layer span head d_head"]
_MOST_ERROR = 0.05


def parts_by_span(model: HookedModel, cases: Sequence[Case], layers: Sequence[int]) -> list[Parts] | None:
    """Of each case's target, and then of its source. None if they do not sum to the heads' outputs."""
    runs = [
        (ids, [case.positions(span)[n] for span in SPANS])
        for case in cases
        for n, ids in enumerate([case.target, case.source])
    ]
    parts: dict[int, Tensor] = {}
    for numbers, batch in work.track("Splitting heads by span", model.batches([ids for ids, _ in runs])):
        cache, outputs = model.new_cache(keeps_all=True), dict[int, Tensor]()

        def keep(kept: dict[int, Tensor], layer: int, z: Tensor, at_ends: Any = batch.at_ends) -> Tensor:
            kept[layer] = at_ends(z)[:, 0].float().cpu()
            return z

        edits = [(point(layer, "head"), partial(keep, outputs, layer)) for layer in layers]
        inputs = {"past_key_values": cache, "use_cache": True}
        patterns = model.attention_from_ends(batch, layers, edits=edits, inputs=inputs)
        in_span = torch.zeros(len(numbers), len(SPANS), batch.ids.shape[1])
        for row, number in enumerate(numbers):
            for span, positions in enumerate(runs[number][1]):
                in_span[row, span, positions] = 1
        by_layer = []
        for pattern, layer in zip(patterns.unbind(dim=1), layers, strict=True):
            values = cache.layers[layer].values.float().cpu()
            values = values.repeat_interleave(model.n_heads // values.shape[1], dim=1)  # heads may share their values
            split = torch.einsum("rst,rht,rhtd->rshd", in_span, pattern, values)
            whole, expected = split.sum(dim=1).flatten(1), outputs[layer].flatten(1)
            if whole.shape != expected.shape or relative_error(whole, expected).max() > _MOST_ERROR:
                return None
            by_layer.append(split)
        parts |= zip(numbers, torch.stack(by_layer, dim=1), strict=True)
    return [parts[number] for number in range(len(runs))]


@dataclass(frozen=True)
class _Fetching(Site):
    """Heads that fetch from one span what they do in the source, and from the others what they do in the target."""

    origin: str = ""
    outputs: Mapping[tuple[Sentence, Sentence], Tensor] = field(default_factory=dict, compare=False, repr=False)

    def for_cases(self, cases: Sequence[Case]) -> Site:
        value = torch.stack([self.outputs[case.target, case.source][SPANS.index(self.origin)] for case in cases])
        return Ablation(self.layer, "head", self.index, value=value)


def sources_of(model: HookedModel, cases: Cases, heads: Sequence[tuple[int, int]], seed: int) -> list[pd.DataFrame]:
    """What each head recovers from each span; and what all of them do together."""
    layers, every = sorted({layer for layer, _ in heads}), [*cases.rows, *cases.null().rows]
    parts = parts_by_span(model, every, layers) if heads else None
    if parts is None:
        if heads:
            log.warning("Sources are left out, as a head's output is not a plain sum over tokens here.")
        return [pd.DataFrame(columns=SOURCES), pd.DataFrame(columns=SOURCES[2:])]
    patched = [a.sum(dim=1, keepdim=True) + b - a for a, b in zip(parts[::2], parts[1::2], strict=True)]
    keys = [(case.target, case.source) for case in every]
    outputs = {layer: {key: z[n] for key, z in zip(keys, patched, strict=True)} for n, layer in enumerate(layers)}
    singly = [
        _Fetching(layer, "head", index, origin=span, outputs=outputs[layer]) for layer, index in heads for span in SPANS
    ]
    together = [tuple(site for site in singly if site.origin == span) for span in SPANS]
    curves = patch(model, cases, [*singly, *together]).curves(seed=seed)
    table = (
        curves.rename(columns={"transfer": "recovered"}).assign(span=SPANS * (len(heads) + 1)).reindex(columns=SOURCES)
    )
    return [table[: len(singly)].astype({"index": int}), table[len(singly) :][SOURCES[2:]].reset_index(drop=True)]
