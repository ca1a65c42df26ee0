"""How far each variety lies from an anchor variety, layer by layer (When Alignment Hurts, section 5.2)."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from matplotlib.axes import Axes
from scipy.stats import pearsonr
from sklearn.decomposition import PCA

from dialoc import stats
from dialoc.activations import Activations
from dialoc.errors import DialocError, check_choice, check_index
from dialoc.probes.curves import check_sample, units_in
from dialoc.probes.geometry_claims import MEASURES, distance_findings
from dialoc.probes.geometry_view import draw_distances
from dialoc.results import Finding, Result


@dataclass(frozen=True)
class Geometry(Result):
    anchor: str
    distances: pd.DataFrame  # variety, layer, and each measure with _low, _high and _mismatched; identical
    trajectories: pd.DataFrame  # variety, layer, x, y

    def to_frame(self) -> pd.DataFrame:
        return self.distances

    def correlations(self, scores: Mapping[str, float]) -> pd.DataFrame:
        """By layer and measure, Pearson's r over varieties between distance and score."""
        scored = self.distances[self.distances["variety"].isin(list(scores))]
        if len({scores[name] for name in scored["variety"]}) < 2 or scored["variety"].nunique() < 3:
            raise DialocError("A correlation needs unequal scores for at least 3 varieties besides the anchor.")
        rows = []
        for layer, group in scored.groupby("layer"):
            for measure in MEASURES:
                result = pearsonr(group[measure], group["variety"].map(scores))
                rows.append(
                    (measure, layer, result.statistic, *result.confidence_interval(), result.pvalue, len(group))
                )
        return pd.DataFrame(rows, columns=["measure", "layer", "r", "low", "high", "p", "varieties"])

    def _draw(self, axes: Axes) -> None:
        draw_distances(axes, self.distances)

    def _findings(self) -> Iterable[Finding]:
        return distance_findings(self.distances, self.anchor)


def _trajectories(acts: Activations, sentence: int | None) -> pd.DataFrame:
    points = (acts.mean.mean(dim=1) if sentence is None else acts.mean[:, sentence])[:, list(acts.layers.values())]
    if acts.choices.centres_trajectories:  # or the axes would show only how all varieties drift together
        points = points - points.mean(dim=0)
    rows = rearrange(points, "variety layer width -> (variety layer) width").double().numpy()
    x, y = PCA(2, svd_solver="full").fit_transform(rows).T
    index = pd.MultiIndex.from_product([acts.sides, acts.layers], names=["variety", "layer"])
    return pd.DataFrame({"x": x, "y": y}, index).reset_index()


def geometry(acts: Activations, *, anchor: str | None = None, sentence: int | None = None, seed: int = 0) -> Geometry:
    """Each variety's mean distance to an anchor variety, with mismatched sentences as the ceiling.

    Args:
        acts: A capture of a corpus or a contrast.
        anchor: The variety to measure from; by default the first.
        sentence: The row that the PCA trajectories follow; by default the mean of all.
        seed: Seeds every random choice, resampling included.
    """
    check_sample(acts, 2, "Geometry", sides=None)
    anchor = anchor or acts.sides[0]
    check_choice("variety", anchor, acts.sides)
    if sentence is not None:
        check_index("sentence", sentence, len(acts.data))
    home, indices = acts.sides.index(anchor), list(acts.layers.values())
    base, partner = acts.mean[home][:, indices].double(), stats.derangement(len(acts.data), seed)
    formulas = (lambda x, y: (x - y).norm(dim=-1), lambda x, y: 1 - torch.cosine_similarity(x, y, dim=-1))
    frames = []
    for side, variety in enumerate(acts.sides):
        if side != home:
            means, units = acts.mean[side][:, indices].double(), units_in(acts, seed, home, side)
            columns: dict[str, object] = {"variety": variety, "layer": list(acts.layers)}
            for measure, formula in zip(MEASURES, formulas, strict=True):
                for name, others in {measure: base, f"{measure}_mismatched": base[partner]}.items():
                    mean, low, high = units.bootstrap(formula(means, others).numpy())
                    columns |= {name: mean, f"{name}_low": low, f"{name}_high": high}
            identical = np.mean([x == y for x, y in zip(acts.texts[side], acts.texts[home], strict=True)])
            frames.append(pd.DataFrame(columns).assign(identical=identical, units=units.count))
    return Geometry(anchor, pd.concat(frames, ignore_index=True), _trajectories(acts, sentence))
