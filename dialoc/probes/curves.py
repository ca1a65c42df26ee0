"""A measure by layer, with its interval: what P1 to P4 return."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes

from dialoc.activations import Activations
from dialoc.errors import DialocError
from dialoc.inference import Bounded, Units
from dialoc.probes.probe_claims import probe_findings
from dialoc.probes.probe_view import draw_main_measure
from dialoc.results import Finding, Result
from dialoc.results.sides import languages_of


@dataclass(frozen=True)
class Curves(Result):
    """A measure and its controls. A control that has no layers stands at each layer alike."""

    contrast: str
    layers: list[int]
    metrics: Mapping[str, Bounded]
    units: int = 0  # distinct differences between the sides; with too few, nothing is tested
    languages: tuple[str, ...] = field(default=(), kw_only=True)

    @classmethod
    def of(cls, acts: Activations, metrics: Mapping[str, Bounded], name: str | None = None) -> "Curves":
        return cls(
            name or acts.data.name,
            list(acts.layers),
            metrics,
            len(set(acts.units())),
            languages=() if name else languages_of(acts.data),
        )

    def __getitem__(self, metric: str) -> Float[np.ndarray, " layer"]:
        return np.broadcast_to(self.metrics[metric][0], len(self.layers))

    def to_frame(self) -> pd.DataFrame:
        frames = []
        for metric, estimate in self.metrics.items():
            value, low, high = (np.broadcast_to(part, len(self.layers)) for part in estimate)
            columns = {"layer": self.layers, "metric": metric, "value": value, "low": low, "high": high}
            frames.append(pd.DataFrame({"contrast": self.contrast, **columns}))
        return pd.concat(frames, ignore_index=True).assign(units=self.units)

    def _draw(self, axes: Axes) -> None:
        draw_main_measure(axes, self.to_frame())

    def _findings(self) -> Iterable[Finding]:
        return probe_findings(self.to_frame())


def units_in(acts: Activations, seed: int, side: int = 0, other: int = 1) -> Units:
    return Units(acts.units(side, other), seed=seed, finer=range(len(acts.data)))


def check_sample(acts: Activations, fewest: int, purpose: str, *, sides: int | None = 2) -> None:
    if sides and len(acts.sides) != sides:
        raise DialocError(f"{purpose} compares {sides} sides, and {acts.data.name} has {len(acts.sides)}.")
    if len(acts.data) < fewest:
        raise DialocError(f"{purpose} needs at least {fewest} pairs, and {acts.data.name} has {len(acts.data)}.")
    if not acts.layers:
        raise DialocError(f"{purpose} reads the outputs of blocks, and none was captured.")
    for layer, index in acts.layers.items():
        check_varies(acts.mean[:, :, index].numpy(), f"{acts.data.name}, layer {layer}")


def check_varies(values: Float[np.ndarray, "side sentence width"], place: str) -> None:
    if not np.isfinite(values).all():
        raise DialocError(f"{place}: the activations are not finite.")
    if (np.ptp(values, axis=1).max(axis=-1) <= 1e-6 * np.abs(values).max()).any():
        raise DialocError(f"{place}: the activations are constant over sentences. Check the data and any active hook.")
