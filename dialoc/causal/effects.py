"""What patches do to cases: one tidy result, with its null and its intervals."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from dialoc.causal.cases import Case, Cases
from dialoc.causal.forks import Patcher
from dialoc.causal.metrics import DIVERGENCE, Measure, Metric, measure_of
from dialoc.causal.sites import Joint, Sites
from dialoc.cues.claims import preferences
from dialoc.errors import DialocError
from dialoc.inference import Units
from dialoc.models import HookedModel
from dialoc.results.frames import labelled

MIN_BASELINE_KL = 1e-8
Values = Callable[[Sequence[Case]], tuple[Float[np.ndarray, "case run"], str]]  # as `Patcher.values` gives them


@dataclass(frozen=True, repr=False)
class Effects:
    """`m` is the metric: `m_a` on the target, `m_b` on the source, and `m_patched` with each site patched.

    Without answers or a metric, `m` is the share of the KL divergence to the source that is gone, from 0 to 1.
    """

    contrast: str
    points: pd.DataFrame  # the cases' table, with m_a and m_b
    m_patched: Float[np.ndarray, "point site"]
    sites: pd.DataFrame
    passed_over: dict[str, int]  # choices that give no case, by reason
    skipped: dict[str, str]
    method: str  # "forks", "splices", "rerun" or "gradients"
    _: KW_ONLY
    is_null: bool = False
    null: "Self | None" = None
    measure: str = ""  # what `m` is, where it may fall from side a to side b as well as rise

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.contrast!r}: {len(self.points)} cases, {len(self.sites)} sites>"

    @property
    def shifts(self) -> Float[np.ndarray, " point"]:
        return (self.points["m_b"] - self.points["m_a"]).to_numpy()

    @property
    def moved(self) -> Float[np.ndarray, "point site"]:
        return self.m_patched - self.points[["m_a"]].to_numpy()

    def take(self, rows: Any) -> Self:
        """Some of the cases, without the null."""
        points = self.points.iloc[rows].reset_index(drop=True)
        return replace(self, points=points, m_patched=self.m_patched[rows], null=None)

    def at_sites(self, columns: Any) -> Self:
        null, sites = self.null.at_sites(columns) if self.null else None, self.sites.iloc[columns]
        return replace(self, m_patched=self.m_patched[:, columns], sites=sites, null=null)

    def against(self, null: Self) -> Self:
        """With its null beside it, so that its curves are tested."""
        if not (type(null) is type(self) and null.is_null and not self.is_null):
            raise DialocError("`against` takes the same kind of sweep, made with null=True.")
        if getattr(self, "component", "") != getattr(null, "component", "") or not self.sites.equals(null.sites):
            raise DialocError("The null must patch the same component of the same model.")
        if null.measure != self.measure:
            raise DialocError("The null must be made with the same metric.")
        if set(self.points["pair_id"]).isdisjoint(null.points["pair_id"]):
            raise DialocError(f"{self.contrast} has no pair in common with its null.")
        return replace(self, null=null)

    def beside(self, null: Self) -> tuple[Self, Self]:
        """Both, on the cases that both have. Those with a null may be unlike the rest."""
        keys = [name for name in ("pair_id", "cue_id", "word_a", "word_b") if name in self.points]
        ours, theirs = (side.points[keys].assign(nth=side.points.groupby(keys).cumcount()) for side in (self, null))
        both = ours.reset_index(names="ours").merge(theirs.reset_index(names="theirs"))
        return self.take(both["ours"].to_numpy()), null.take(both["theirs"].to_numpy())

    def resampled(self, seed: int) -> Float[np.ndarray, "sample site"]:
        """The transfer: first in the sample, and then in each resample of units."""
        return Units.of(self.points, seed).resampled_ratios(self.moved, self.shifts)

    def to_frame(self) -> pd.DataFrame:
        points = self.points.reset_index(names="point")
        table = points.merge(self.sites, how="cross").assign(contrast=self.contrast, m_patched=self.m_patched.ravel())
        return table[["contrast", *points, *self.sites, "m_patched"]]

    def curves(self, *, seed: int = 0) -> pd.DataFrame:
        """By site: `sum(m_patched - m_a) / sum(m_b - m_a)` with its interval; and the null's, with the lead's test."""
        transfer, low, high = Units.of(self.points, seed).bootstrap(self.moved, self.shifts)
        table = self.sites.assign(transfer=transfer, low=low, high=high)
        if self.null:
            ours, theirs = self.beside(self.null)
            units, sign = Units.of(ours.points, seed), -1 if self.measure and self.shifts.sum() < 0 else 1
            leads = sign * (ours.m_patched - theirs.m_patched)
            # A lead within rounding error is no evidence, however regular it is.
            lead_p = units.lead_p(leads * (np.abs(leads).max(axis=0) > 1e-4 * np.abs(self.shifts).mean()))
            table = table.assign(null=self.null.resampled(seed)[0], lead_p=lead_p, units=units.count)
        return labelled(table, contrast=self.contrast)

    def preferences(self, *, seed: int = 0) -> pd.DataFrame:
        """One row: the share of cases with `m_b > m_a`, the mean of that shift as `gap`, and its test."""
        return preferences(self.contrast, self.points, seed)


def _effects(cases: Cases, values: np.ndarray, sites: pd.DataFrame, method: str, measure: Measure) -> Effects:
    points, skipped = cases.table.assign(m_a=values[:, 0], m_b=values[:, 1]), cases.skipped
    m_patched = values[:, 2:]
    if measure is DIVERGENCE:
        is_kept = values[:, 0] >= MIN_BASELINE_KL
        skipped = skipped | dict.fromkeys(points["pair_id"][~is_kept], "with no baseline KL")
        points = points.assign(kl_baseline=values[:, 0], m_a=0.0, m_b=1.0)[is_kept]
        m_patched = 1 - m_patched[is_kept] / values[is_kept, :1]
    parts = points.reset_index(drop=True), m_patched, sites, cases.passed_over, skipped, method
    return Effects(cases.name, *parts, measure=measure.name)


def effects_of(sets: Sequence[Cases], sites: Sites, measure: Measure, null: bool, values: Values) -> list[Effects]:
    """A null is just more cases. All are run together, so that they share their work."""
    if not sites:
        raise DialocError("There are no sites to patch.")
    nulls = [cases.null() if null else cases.take([]) for cases in sets]
    found, method = values([case for cases in (*sets, *nulls) for case in cases.rows])
    parts = np.split(found, np.cumsum([len(cases.rows) for cases in (*sets, *nulls)]))
    table, results = pd.DataFrame([Joint(site).labels for site in sites]), []
    for cases, null_cases, real, by_null in zip(sets, nulls, parts, parts[len(sets) :], strict=False):
        if null and measure is not DIVERGENCE:  # the null's scale is still the shift that the real side b gives
            by_null[:, :2] = real[cases.with_null, :2]
        control = replace(_effects(null_cases, by_null, table, method, measure), is_null=True)
        effects = _effects(cases, real, table, method, measure)
        results.append(replace(effects, null=control if len(control.points) else None))
    return results


def patch_all(
    model: HookedModel, sets: Sequence[Cases], sites: Sites, metric: Metric | None, null: bool
) -> list[Effects]:
    measure = measure_of(metric, [case for cases in sets for case in cases.rows])
    label = f"Patching {', '.join(dict.fromkeys(cases.name for cases in sets))}"
    return effects_of(sets, sites, measure, null, lambda cases: Patcher(model).values(cases, sites, measure, label))


def patch(
    model: HookedModel, cases: Cases, sites: Sites, metric: Metric | None = None, *, null: bool = True
) -> Effects:
    """Runs each case's target with each site in turn taken from its source.

    Args:
        model: The model, with any active hooks.
        cases: From one of the builders, or your own.
        sites: Several in a tuple are patched together. If all are at the last token, one pass serves them all.
        metric: `metric(logits, pair)` gives one number for the last token's logits. By default it is the
            log-probability of b's answer less that of a's; or for cases without answers, the KL divergence.
        null: Also patches from each case's `null_source`.
    """
    return patch_all(model, [cases], sites, metric, null)[0]
