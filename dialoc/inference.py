"""Tests and intervals over units: groups of rows that are not independent, such as pairs that differ in one word.

A row belongs to one unit, or to two, as a cued choice belongs to its pair's and its cue's. So the functions take one
or two lists of labels, each with a label for every row.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import binom
from scipy.stats import t as student

from dialoc.stats import FEWEST_UNITS, RESAMPLES, effective_count, resample_weights

Labels = Any  # a list, an array or a column


def _numbered(units: Sequence[Labels]) -> tuple[np.ndarray, int]:
    """[role, row] numbers of the units, in the order of their labels; and how many units there are."""
    labels, numbers = np.unique(np.array([list(own) for own in units]), return_inverse=True)
    return numbers.reshape(len(units), -1), len(labels)


def _summed(values: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct units, or twos of units, as [role, cell]; and the sum of each one's rows."""
    cells, inverse = np.unique(np.sort(numbers, axis=0), axis=1, return_inverse=True)
    sums = np.zeros((cells.shape[1], *values.shape[1:]))
    np.add.at(sums, inverse.ravel(), values)
    return cells, sums


def count_units(*units: Labels) -> int:
    """In the role that has fewest."""
    return min(len(set(own)) for own in units)


def _worth(units: Sequence[Labels]) -> float:
    """Where a few units hold most rows, the variance rests on those few."""
    return max(2.0, min(map(effective_count, units)))


def swap_p(values: np.ndarray, *units: Labels, seed: int = 0) -> np.ndarray:
    """For each column of [row, column] values, the two-sided p of its sum. NaN if there are too few units.

    Swapping a unit's sides flips the sign of its rows. A column is set against the most extreme column of each random
    swap, which corrects for the search over columns.
    """
    values = np.asarray(values, dtype=float)
    if count_units(*units) < FEWEST_UNITS or not np.isfinite(values).all():
        return np.full(values.shape[1:], math.nan)
    numbers, count = _numbered(units)
    cells, sums = _summed(values.reshape(len(values), -1), numbers)
    sums /= np.maximum(np.linalg.norm(sums, axis=0), 1e-300)
    swaps = np.random.default_rng(seed).choice([-1.0, 1.0], (RESAMPLES, count))
    swapped, observed = swaps[:, cells].prod(axis=1) @ sums, sums.sum(axis=0)
    # Each tail is counted alone: where rows have two units, the swaps reach further up than down.
    above = (swapped.max(axis=1, keepdims=True) >= observed - 1e-9).sum(axis=0)
    below = (swapped.min(axis=1, keepdims=True) <= observed + 1e-9).sum(axis=0)
    return np.minimum(2 * (1 + np.minimum(above, below)) / (1 + RESAMPLES), 1).reshape(values.shape[1:])


def lead_p(values: np.ndarray, *units: Labels, seed: int = 0) -> np.ndarray:
    """`swap_p`, but 1 for a column whose sum is not positive."""
    p = swap_p(values, *units, seed=seed)
    return np.where(np.isnan(p) | (np.sum(values, axis=0) > 0), p, 1.0)


def sign_p(against: int, in_favour: int) -> float:
    """The exact two-sided sign test. On the pairs that flip each way, it is McNemar's."""
    return min(1.0, 2 * float(binom.cdf(min(against, in_favour), against + in_favour, 0.5)))


def flip_p(values: np.ndarray, units: Labels, *, seed: int = 0) -> float:
    """`swap_p` of one column. Where the units that differ all do so by as much, it is the exact sign test."""
    sums = _summed(np.asarray(values, dtype=float), _numbered([units])[0])[1].round(9)
    if count_units(units) >= FEWEST_UNITS and len(set(np.abs(sums)) - {0}) <= 1:
        return sign_p(int((sums < 0).sum()), int((sums > 0).sum()))
    return float(swap_p(values, units, seed=seed))


def ratio(above: np.ndarray, below: np.ndarray, *units: Labels) -> tuple[float, float, float]:
    """The ratio of two sums, with a cluster-robust t interval. The bounds are NaN if there are too few units."""
    above, below = np.asarray(above, dtype=float), np.asarray(below, dtype=float)
    value = float(above.sum() / below.sum())
    if count_units(*units) < FEWEST_UNITS:
        return value, math.nan, math.nan
    numbers, _ = _numbered(units)
    errors = (above - value * below) / below.sum()
    variances = [np.square(np.bincount(own, errors)).sum() for own in numbers]
    if len(units) == 2:
        # Two rows covary if they share a unit in either role. Those that share both would be counted twice.
        either = np.square(np.bincount(numbers.ravel(), np.tile(errors, 2))).sum()
        variances.append(either - np.square(_summed(errors, numbers)[1]).sum())
    worth = _worth(units)
    reach = float(student.ppf(0.975, worth - 1) * math.sqrt(max(variances) * worth / (worth - 1)))
    return value, value - reach, value + reach


def mean(values: np.ndarray, *units: Labels) -> tuple[float, float, float]:
    return ratio(values, np.ones(len(values)), *units)


def share(hits: np.ndarray, *units: Labels) -> tuple[float, float, float]:
    """With Wilson's interval, for as many independent trials as the units are worth."""
    value, low, high = mean(hits, *units)
    if math.isnan(low):
        return value, low, high
    # If all rows agree, the variance says nothing, and each unit counts as one trial.
    z = student.ppf(0.975, _worth(units) - 1)
    trials = min(len(hits), value * (1 - value) * (z / (high - value)) ** 2) if high > value else _worth(units)
    pull = z**2 / trials
    centre, reach = (value + pull / 2) / (1 + pull), math.sqrt(pull * value * (1 - value) + pull**2 / 4) / (1 + pull)
    return value, max(0.0, centre - reach), min(1.0, centre + reach)


def unit_weights(*units: Labels, seed: int = 0) -> np.ndarray:
    """Bootstrap counts, [resample, row]. A row in two units gets the product of theirs, which errs on the wide side."""
    numbers, count = _numbered(units)
    return resample_weights(count, seed)[:, numbers].prod(axis=1)
