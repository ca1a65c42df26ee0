"""The last-token layer sweep of DIA-LOC, section 4.6."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, overload

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes

from dialoc import stats
from dialoc.causal.builders import at_last_token
from dialoc.causal.cases import Cases
from dialoc.causal.effects import Effects, patch, patch_all
from dialoc.causal.metrics import Metric
from dialoc.causal.sites import sites_of
from dialoc.contrasts.pairs import Contrast
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.units import units_of
from dialoc.errors import DialocError
from dialoc.inference import Units
from dialoc.models.hooked import HookedModel
from dialoc.models.pairs import MAX_TOKENS, report_skipped
from dialoc.patching.claims import site_findings
from dialoc.patching.layer_claims import commit_findings, null_findings
from dialoc.patching.layer_view import NULL, draw_transfer, mark_thresholds
from dialoc.patching.results import THRESHOLDS, MetricSweep, layers_and_heads
from dialoc.patching.site_view import draw_sites
from dialoc.patching.sweeps import sweep_or_null
from dialoc.results import Estimate, Finding, Result
from dialoc.results.drawing import GREY
from dialoc.results.sides import languages_of
from dialoc.stats import first_reaching

log = logging.getLogger(__name__)
_NO_PARTNER = "with a final token that no unrelated sentence has"


@dataclass(frozen=True)
class LayerSweep(Result):
    """For each pair and layer, how far patching moved `a`'s next-token distribution to `b`'s."""

    contrast: Contrast  # the pairs that were measured
    kl_baseline: Float[np.ndarray, " pair"]
    kl_patched: Float[np.ndarray, "pair site"]
    sites: pd.DataFrame  # layer, and head for the head component
    skipped: dict[str, str]  # pair id -> reason
    method: str  # "forks" or "rerun"
    component: str = "resid"
    is_null: bool = False  # patched from unrelated sentences
    null: "LayerSweep | None" = None

    def against(self, null: "LayerSweep") -> "LayerSweep":
        """With its null beside it, so that its curves, commit layers and findings are tested."""
        if not isinstance(null, LayerSweep):
            raise DialocError("`against` takes the same kind of sweep, made with null=True.")
        self._effects.against(null._effects)
        return replace(self, null=null)

    @property
    def transfer(self) -> Float[np.ndarray, "pair site"]:
        """`1 - KL(patched || b) / KL(a || b)`."""
        return 1 - self.kl_patched / self.kl_baseline[:, None]

    @cached_property
    def _effects(self) -> MetricSweep:
        """With each pair's transfer as `m`."""
        points = pd.DataFrame({"pair_id": [pair.id for pair in self.contrast], "unit": units_of(self.contrast)})
        parts = points.assign(m_a=0.0, m_b=1.0), self.transfer, self.sites, dict[str, int](), self.skipped, self.method
        null = self.null._effects if self.null else None
        return MetricSweep(self.contrast.name, *parts, component=self.component, is_null=self.is_null, null=null)

    def to_frame(self) -> pd.DataFrame:
        table = self._effects.to_frame().rename(columns={"m_patched": "transfer"})
        table = table.assign(
            kl_baseline=np.repeat(self.kl_baseline, len(self.sites)), kl_patched=self.kl_patched.ravel()
        )
        return table[["contrast", "pair_id", *self.sites, "kl_baseline", "kl_patched", "transfer", "unit"]]

    @property
    def _other_curves(self) -> dict[str, np.ndarray]:
        pooled = 1 - self.kl_patched.sum(axis=0) / self.kl_baseline.sum()
        return {"median": np.median(self.transfer, axis=0), "pooled": pooled}

    def curves(self, *, seed: int = 0) -> pd.DataFrame:
        """By site: the mean transfer with its interval, the median, and the pooled ratio."""
        table = self._effects.curves(seed=seed).drop(columns="words")
        return table.rename(columns={"transfer": "mean"}).assign(**self._other_curves)

    def _from_null(self, null: "LayerSweep", thresholds: Sequence[float], seed: int) -> pd.DataFrame:
        """The null's layers, and the difference from them. Both sweeps are resampled together."""
        of_null = null.commit_layers(thresholds, seed=seed)
        table = of_null[["layer", "low", "high", "kl_baseline", "kl_baseline_median"]].add_prefix("null_")
        real, control = self._effects.beside(null._effects)
        units, rows = Units.of(real.points, seed), []
        curves = [units.resampled_ratios(side.m_patched) for side in (real, control)]
        for threshold in thresholds:
            ours, theirs = (np.minimum(first_reaching(each, threshold), len(self.sites)) for each in curves)
            later = ours - theirs
            rows.append(Estimate(later[0], *map(float, stats.interval(later[1:]))).columns("difference"))
        return table.join(pd.DataFrame(rows)).assign(difference_pairs=len(real.points), units=units.count)

    def commit_layers(self, thresholds: Sequence[float] = THRESHOLDS, *, seed: int = 0) -> pd.DataFrame:
        """The first layer at which the mean reaches each threshold, with the same for the other curves."""
        table = self._effects.commit_layers(thresholds, seed=seed)
        for name, curve in self._other_curves.items():
            layers = pd.Series([float(first_reaching(curve, threshold)) for threshold in thresholds])
            table[f"{name}_layer"] = layers.replace(np.inf, np.nan).astype("Int64")
        table = table.assign(kl_baseline=self.kl_baseline.mean(), pairs=len(self.contrast))
        table["kl_baseline_median"] = np.median(self.kl_baseline)
        return table.join(self._from_null(self.null, thresholds, seed)) if self.null else table

    @property
    def _label(self) -> str:
        return f"{self.contrast.name} (null)" if self.is_null else self.contrast.name

    @property
    def languages(self) -> tuple[str, ...]:
        return languages_of(self.contrast)

    def _draw(self, axes: Axes) -> None:
        curves = self.curves().assign(contrast=self._label)
        if self.component != "resid":
            draw_sites(axes, curves)
            return
        draw_transfer(axes, curves, linestyle=":" if self.is_null else "-")
        if self.null:
            draw_transfer(axes, curves, "null", linestyle=":", color=GREY, label=NULL)
        mark_thresholds(axes, min(curves["mean"].min(), axes.get_ylim()[0] + 0.05))

    def _findings(self) -> Iterable[Finding]:
        if self.component != "resid":
            return site_findings(self.curves().assign(contrast=self._label))
        return null_findings(self.commit_layers()) if self.is_null else commit_findings(self.commit_layers())


def _from_effects(contrast: Contrast, cases: Cases, effects: Effects, component: str, is_null: bool) -> LayerSweep:
    measured, baseline = set(effects.points["pair_id"]), effects.points.get("kl_baseline", pd.Series()).to_numpy()
    lost = [case.pair.id for case in cases.rows if case.pair.id not in measured]
    skipped = {pair_id: effects.skipped.get(pair_id, _NO_PARTNER) for pair_id in lost}
    report_skipped(f"{contrast.name} (null)" if is_null else contrast.name, skipped, len(measured))
    kept = contrast.with_pairs(case.pair for case in cases.rows if case.pair.id in measured)
    parts = baseline[:, None] * (1 - effects.m_patched), layers_and_heads(effects.sites), cases.skipped | skipped
    return LayerSweep(kept, baseline, *parts, effects.method, component, is_null)


@overload
def layer_sweep(model: HookedModel, contrast: Pairs, *, metric: Metric, **options: Any) -> MetricSweep: ...
@overload
def layer_sweep(model: HookedModel, contrast: Pairs, *, metric: None = None, **options: Any) -> LayerSweep: ...
def layer_sweep(  # type: ignore[misc]
    model: HookedModel,
    contrast: Pairs,
    *,
    component: str = "resid",
    metric: Metric | None = None,
    reverse: bool = False,
    null: bool = False,
    seed: int = 0,
    max_tokens: int = MAX_TOKENS,
) -> LayerSweep | MetricSweep:
    """Runs each `a` with its last token's residual replaced by `b`'s, at each layer in turn.

    Args:
        model: The model, with any active hooks.
        contrast: A `Contrast`, a list of pairs of strings, or a DataFrame.
        component: "resid", "attn", "mlp", or "head" for each head.
        metric: `metric(logits, pair)` gives one number for the last token's logits, in place of the KL divergence.
            The result is then a `MetricSweep`.
        reverse: Runs `b`, and patches from `a`.
        null: Patches from another pair's `a` with the same final token: the curve that any two sentences give.
        seed: Chooses that other pair.
        max_tokens: Longer pairs are skipped and counted.
    """
    options: dict[str, Any] = {"seed": seed, "max_tokens": max_tokens}
    if metric is not None:
        return sweep_or_null(
            "last", model, contrast, null, component=component, metric=metric, reverse=reverse, **options
        )
    contrast = as_contrast(contrast)
    cases = at_last_token(model, contrast.swapped() if reverse else contrast, **options)
    effects = patch(model, cases.null() if null else cases, sites_of(model, component), null=False)
    return _from_effects(contrast, cases, effects, component, null)


def layer_sweeps(
    model: HookedModel,
    contrasts: Sequence[Contrast],
    *,
    component: str = "resid",
    reverse: bool = False,
    null: bool = False,
    **options: Any,
) -> dict[str, LayerSweep]:
    """Several contrasts by name, sharing their work. With `null`, each that has one is set against it."""
    sets = [at_last_token(model, contrast.swapped() if reverse else contrast, **options) for contrast in contrasts]
    found, sweeps = patch_all(model, sets, sites_of(model, component), None, null), {}
    for contrast, cases, effects in zip(contrasts, sets, found, strict=True):
        sweep = _from_effects(contrast, cases, effects, component, is_null=False)
        try:
            control = effects.null or effects.take([])
            sweep = sweep.against(_from_effects(contrast, cases, control, component, is_null=True)) if null else sweep
        except DialocError as error:
            log.warning("%s The run goes on without that null.", error)
        sweeps[contrast.name] = sweep
    return sweeps
