"""The results of patching at a choice, or with a metric."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from dialoc import stats
from dialoc.causal.claims import shift_finding
from dialoc.causal.effects import Effects
from dialoc.cues.claims import EVERY_WORD, cue_test, follows_cue
from dialoc.errors import DialocError
from dialoc.inference import Units
from dialoc.patching.claims import CUE_ADVICE, fits_context, null_finding, with_premise
from dialoc.patching.site_view import draw_sites
from dialoc.results import Finding, Result
from dialoc.results.frames import beginning_with

THRESHOLDS = (0.5, 0.9)


def commit_table(effects: Effects, thresholds: Sequence[float], seed: int) -> pd.DataFrame:
    """The first layer at which the transfer reaches each threshold."""
    if "head" in effects.sites:
        raise DialocError("A sweep over heads has no commit layer. Read its curves instead.")
    curves, rows = effects.resampled(seed), []
    for threshold in thresholds:
        layers = stats.first_reaching(curves, threshold)
        depth = layers[0] / max(len(effects.sites) - 1, 1)
        rows.append((effects.contrast, threshold, layers[0], depth, *stats.interval(layers[1:])))
    table = pd.DataFrame(rows, columns=["contrast", "threshold", "layer", "depth", "low", "high"])
    return table.replace(np.inf, np.nan).astype(dict.fromkeys(["layer", "low", "high"], "Int64"))


def layers_and_heads(sites: pd.DataFrame) -> pd.DataFrame:
    return sites.rename(columns={"index": "head"}).filter(["layer", "head"])


@dataclass(frozen=True, kw_only=True, repr=False)
class MetricSweep(Effects, Result):
    """Its `points` are the pairs. `m` is a metric, or the margin between the answers `word_a` and `word_b`."""

    component: str = "resid"
    reverse: bool = False
    languages: tuple[str, ...] = ()
    no_null: ClassVar[str] = "no two prompts that differ in other words end in the same token"

    def _groups(self, fewest: int) -> dict[str, Self]:
        return {EVERY_WORD: self}

    def curves(self, *, fewest: int = 5, seed: int = 0) -> pd.DataFrame:
        """`sum(m_patched - m_a) / sum(m_b - m_a)`; at decision points also for each word pair in `fewest` sentences."""
        frames = [Effects.curves(part, seed=seed).assign(words=words) for words, part in self._groups(fewest).items()]
        return beginning_with(pd.concat(frames, ignore_index=True), ["contrast", "words"])

    def preferences(self, *, fewest: int = 5, seed: int = 0) -> pd.DataFrame:
        """The share of cases with `m_b > m_a`, and the mean of that shift as `gap`. Without one, a curve is noise."""
        return super().preferences(seed=seed)

    def commit_layers(self, thresholds: Sequence[float] = THRESHOLDS, *, seed: int = 0) -> pd.DataFrame:
        return commit_table(self, thresholds, seed)

    @property
    def _labelled(self) -> Self:
        return replace(self, contrast=f"{self.contrast} (null)") if self.is_null else self

    def _draw(self, axes: Axes) -> None:
        draw_sites(axes, self._labelled.curves(), self._labelled.preferences(), either_way=bool(self.measure))

    def _premise(self) -> Finding:
        """Whether the sides shift `m` at all."""
        return shift_finding(self.preferences().iloc[0], self.measure, self.reverse)

    def _findings(self) -> Iterable[Finding]:
        if self.is_null:
            return null_finding(self._labelled.curves())
        premise = self._premise() if not self.measure else MetricSweep._premise(self)
        return with_premise(premise, self.curves(), self.commit_layers() if self.component == "resid" else None)


@dataclass(frozen=True, kw_only=True, repr=False)
class DecisionSweep(MetricSweep):
    """Its `points` are the decision points. `m` is the logit of b's next token minus that of a's."""

    no_null = "no choice between two words comes up in two sentences"

    def _groups(self, fewest: int) -> dict[str, Self]:
        words = (self.points["word_a"] + " / " + self.points["word_b"]).str.lower()
        sentences = self.points["pair_id"].groupby(words).nunique().sort_values(ascending=False, kind="stable")
        frequent = {name: self.take(np.flatnonzero(words == name)) for name in sentences.index[sentences >= fewest]}
        return {EVERY_WORD: self, **frequent}

    def preferences(self, *, fewest: int = 5, seed: int = 0) -> pd.DataFrame:
        rows = []
        for words, part in self._groups(fewest).items():
            shifts, units = part.shifts, Units.of(part.points, seed)
            share = units.bootstrap_share(shifts > 0, max(len(shifts), 1))
            rows.append((self.contrast, words, len(shifts), *share, *units.bootstrap(shifts)))
        names = ["contrast", "words", "points", "share", "low", "high", "gap", "gap_low", "gap_high"]
        test = super().preferences(seed=seed)[["units", "p"]].astype({"units": "Int64"})
        return pd.DataFrame(rows, columns=names).join(test)

    def _premise(self) -> Finding:
        return fits_context(self.preferences().iloc[0], self.passed_over)


@dataclass(frozen=True, kw_only=True, repr=False)
class CueSweep(MetricSweep):
    """Its `points` are the cued choices, with the columns of `Gap.cues` but those of the whole words."""

    names: tuple[str, str] = ("side a", "side b")
    seed: int = 0
    no_null = "no choice has two cues"

    def preferences(self, *, fewest: int = 5, seed: int = 0) -> pd.DataFrame:
        return super().preferences(seed=seed) if self.measure else cue_test(self.contrast, self.points, seed)

    def _premise(self) -> Finding:
        return follows_cue(self.preferences(seed=self.seed).iloc[0], self.names, self.passed_over, CUE_ADVICE)
