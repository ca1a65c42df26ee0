"""Intervals and tests. Every interval is 95% and seeded."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from statistics import NormalDist

import numpy as np

RESAMPLES = 2000
FEWEST_UNITS = 10  # independent ones, for any test
_Z = NormalDist().inv_cdf(0.975)


def natural_order(ids: Sequence[str]) -> list[int]:
    """The indices that sort `ids`, with 9 before 10."""
    return sorted(range(len(ids)), key=lambda index: (len(ids[index]), ids[index]))


def resample_weights(units: int | Sequence[Hashable], seed: int = 0) -> np.ndarray:
    """Bootstrap counts, [resample, row]. Rows with the same label in `units` are drawn together."""
    return joint_resample_weights([range(units) if isinstance(units, int) else units], seed)[0]


def joint_resample_weights(sets: Sequence[Sequence[Hashable]], seed: int = 0) -> list[np.ndarray]:
    """Bootstrap counts for sets that may share units: a unit has the same count wherever it stands.

    Units are drawn within each pattern of membership, so that no set is ever left empty.
    """
    members: dict[Hashable, set[int]] = defaultdict(set)
    for index, units in enumerate(sets):
        for unit in units:
            members[unit].add(index)
    column = {unit: index for index, unit in enumerate(members)}
    strata: dict[frozenset[int], list[int]] = defaultdict(list)
    for unit, pattern in members.items():
        strata[frozenset(pattern)].append(column[unit])
    random = np.random.default_rng(seed)
    counts = np.empty((RESAMPLES, len(column)))
    for stratum in strata.values():
        size = len(stratum)
        counts[:, stratum] = random.multinomial(size, np.full(size, 1 / size), RESAMPLES)
    return [counts[:, [column[unit] for unit in units]] for units in sets]


def interval(resampled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Percentile bounds over the first axis. Both are values that occurred, so layers stay whole numbers."""
    return np.quantile(resampled, 0.025, axis=0, method="lower"), np.quantile(resampled, 0.975, axis=0, method="higher")


def share_interval(share: np.ndarray, resampled: np.ndarray, trials: int) -> tuple[np.ndarray, np.ndarray]:
    """Percentile bounds, widened to Wilson's: resampling alone shows no doubt where all trials agree."""
    pull = _Z**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    reach = np.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    low, high = interval(resampled)
    return np.minimum(low, centre - reach).clip(0), np.maximum(high, centre + reach).clip(max=1)


def weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[row, column] values under [resample, row] counts -> [resample, column]."""
    return weights @ values / weights.sum(axis=1).reshape(-1, *[1] * (values.ndim - 1))


def mean_interval(values: np.ndarray, seed: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean over the first axis, and its bootstrap bounds."""
    return values.mean(axis=0), *interval(weighted_mean(values, resample_weights(len(values), seed)))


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
