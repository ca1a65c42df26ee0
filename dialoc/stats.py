"""A value with its interval, and small statistics that need no units."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

RESAMPLES = 2000
FEWEST_UNITS = 10  # independent ones, for any test
SIGNIFICANT = 0.05


def number(cell: Any) -> float:
    return math.nan if pd.isna(cell) else float(cell)


def formatted(value: float, spec: str) -> str:
    """A half is rounded away from 0. Left to its binary form, 0.975 would be both 0.97 and 98%."""
    return format(value * (1 + 1e-12), spec)


class Estimate(NamedTuple):
    """A value with its 95% interval. It formats as `0.5 (0.4 to 0.6)`."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @classmethod
    def of(cls, row: Any, column: str = "value") -> "Estimate":
        """From a table's row. The bounds are `COLUMN_low` and `COLUMN_high`, or else `low` and `high`."""
        prefix = f"{column}_" if f"{column}_low" in row else ""
        return cls(*(number(row[name]) for name in (column, f"{prefix}low", f"{prefix}high")))

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    def holds(self, value: float) -> bool:
        return bool(self.low <= value <= self.high)

    def exceeds(self, other: "Estimate", searched: int = 1) -> bool:
        """Whether the intervals lie apart, widened by Bonferroni's rule: a cautious test, however the two covary."""
        widening = NormalDist().inv_cdf(SIGNIFICANT / 2 / searched) / NormalDist().inv_cdf(SIGNIFICANT / 2)
        return self.value - other.value > widening * (self.value - self.low + other.high - other.value)

    def __format__(self, spec: str) -> str:
        """`spec` is a float's, or `layer` for a layer that may never be reached."""
        if spec == "layer":
            value, low, high = ("never" if math.isnan(part) else int(part) for part in self)
            return f"{value} ({low} to {high})"
        if math.isnan(self.value):
            return "none"
        value, low, high = (formatted(part, f"z{spec}") for part in self)
        return value if math.isnan(self.low) else f"{value} ({low} to {high})"


def natural_order(ids: Sequence[str]) -> list[int]:
    """The indices that sort `ids`, with 9 before 10."""
    return sorted(range(len(ids)), key=lambda index: (len(ids[index]), ids[index]))


def interval(resampled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Percentile bounds over the first axis. Both are values that occurred, so layers stay whole numbers."""
    return np.quantile(resampled, 0.025, axis=0, method="lower"), np.quantile(resampled, 0.975, axis=0, method="higher")


def effective_count(units: Iterable[Hashable]) -> float:
    """How many units of equal size these rows' units are worth (Kish)."""
    sizes = np.array(list(Counter(units).values()))
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def first_reaching(curves: np.ndarray, threshold: float) -> np.ndarray:
    """The first index on the last axis at or above `threshold`; infinite for a curve that never gets there."""
    reached = curves >= threshold
    return np.where(reached.any(axis=-1), reached.argmax(axis=-1), np.inf)


def derangement(size: int, seed: int = 0) -> np.ndarray:
    """A seeded permutation that moves every index, for `size` of 2 or more."""
    order = np.random.default_rng(seed).permutation(size)
    partner = np.empty(size, dtype=int)
    partner[order] = np.roll(order, 1)
    return partner


def holm(p: Sequence[float]) -> np.ndarray:
    """Holm's adjusted p-values."""
    order = np.argsort(np.asarray(p))
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.asarray(p)[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)
