"""Head ablation, read by a user's metric."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from matplotlib.axes import Axes
from torch import Tensor

from dialoc import work
from dialoc.causal.cases import Case
from dialoc.causal.claims import shift_finding
from dialoc.causal.forks import Patcher
from dialoc.causal.metrics import Metric, checked_metric, measure_of, values_of
from dialoc.causal.sites import Ablation
from dialoc.contrasts.units import units_of
from dialoc.cues.claims import preferences
from dialoc.inference import Units
from dialoc.models import HookedModel
from dialoc.models.pairs import TokenPairs
from dialoc.probes.ablation import Ablator
from dialoc.probes.head_claims import metric_heads_matter
from dialoc.results import Finding, Result, drawing

Heads = Sequence[tuple[int, int]]
Values = Float[np.ndarray, "sentence run"]  # rows are `[a; b]`; the clean run comes first, and then each head's


@dataclass(frozen=True)
class MetricEffects(Result):
    """The shift is the metric on side b less that on side a."""

    contrast: str
    table: pd.DataFrame  # layer, head, delta_a, delta_b, delta_shift with its bounds, p
    clean: pd.DataFrame  # pair_id, unit, m_a, m_b
    measure: str
    skipped: dict[str, str]
    seed: int = 0

    def _draw(self, axes: Axes) -> None:
        drawing.heat_map(axes, self.table, "head", "layer", "delta_shift", "Change in the shift between the sides")

    def _findings(self) -> Iterable[Finding]:
        shifts = shift_finding(preferences(self.contrast, self.clean, self.seed).iloc[0], self.measure)
        return [shifts, metric_heads_matter(self.table, shifts)]


def at_every_token(
    ablator: Ablator,
    model: HookedModel,
    pairs: TokenPairs,
    heads: Heads,
    means: dict[int, Tensor] | None,
    metric: Metric,
) -> Values:
    by_row = [*pairs.contrast, *pairs.contrast]

    def read(finals: np.ndarray) -> Tensor:
        return values_of(metric, model, torch.from_numpy(finals)[:, None], by_row)[:, 0]

    with model.keeping_inputs():
        ablated = [read(ablator.ablated(*head, means, last=True)) for head in work.track("Ablating heads", heads)]
    return torch.stack([read(ablator.clean_last), *ablated], dim=1).numpy()


def at_last_token(
    model: HookedModel, pairs: TokenPairs, heads: Heads, means: dict[int, Tensor] | None, metric: Metric
) -> Values:
    both = zip(pairs.a + pairs.b, [*pairs.contrast, *pairs.contrast], strict=True)
    cases = [Case(tuple(ids), tuple(ids), pair=pair) for ids, pair in both]
    sites = [Ablation(layer, "head", head, value=means[layer] if means else None) for layer, head in heads]
    return Patcher(model).values(cases, sites, measure_of(metric, cases), "Ablating heads")[0][:, 1:]


def metric_effects(pairs: TokenPairs, heads: Heads, values: Values, metric: Metric, seed: int) -> MetricEffects:
    of_a, of_b = np.split(values, 2)
    clean = pd.DataFrame({"pair_id": [pair.id for pair in pairs.contrast], "unit": units_of(pairs.contrast)})
    units, shifts = Units.of(clean, seed), of_b - of_a
    changes = shifts[:, 1:] - shifts[:, :1]
    # A change within rounding error is no evidence, however regular it is.
    moved = np.abs(changes).max(axis=0) > 1e-4 * np.abs(values[:, 0]).mean()
    table = pd.DataFrame(heads, columns=["layer", "head"])
    table["delta_a"], table["delta_b"] = ((side[:, 1:] - side[:, :1]).mean(axis=0) for side in (of_a, of_b))
    table = table.join(pd.DataFrame([units.mean(change).columns("delta_shift") for change in changes.T]))
    lessened = np.where(moved, -np.sign(shifts[:, 0].sum()) * changes, 0)
    table["p"] = units.lead_p(lessened)
    clean = clean.assign(m_a=of_a[:, 0], m_b=of_b[:, 0])
    return MetricEffects(pairs.contrast.name, table, clean, checked_metric(metric), pairs.skipped, seed)
