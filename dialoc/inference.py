"""Units: groups of rows that are not independent, such as pairs that differ in one word.

Every split, test and interval over rows comes from them. Intervals are 95%, and all that is random is seeded.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from scipy.stats import binom, t as student, ttest_1samp

from dialoc import files, stats
from dialoc.stats import FEWEST_UNITS, RESAMPLES, Estimate

Labels = Any  # a list, an array or a column, with a label for every row
Bounded = tuple[np.ndarray, np.ndarray, np.ndarray]  # values, and their low and high bounds


def sign_p(against: int, in_favour: int) -> float:
    """The exact two-sided sign test. On the pairs that flip each way, it is McNemar's."""
    return min(1.0, 2 * float(binom.cdf(min(against, in_favour), against + in_favour, 0.5)))


def _wilson(share: Any, trials: float, z: float) -> tuple[Any, Any]:
    pull = z**2 / trials
    centre, reach = (share + pull / 2) / (1 + pull), np.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return np.maximum(centre - reach, 0), np.minimum(centre + reach, 1)


class Units:
    """A row belongs to one unit; or to two, as a cued choice belongs to its pair's and its cue's.

    Args:
        roles: For each, the labels of the rows' units.
        seed: Seeds the splits, the swaps and the resamples.
        finer: What to resample where the units are too few for a test, and would give no interval.
    """

    def __init__(self, *roles: Labels, seed: int = 0, finer: Labels = None) -> None:
        self._roles, self._seed = np.array([list(role) for role in roles]), seed
        self._finer = None if finer is None else np.array(list(finer))
        self._labels, numbers = np.unique(self._roles, return_inverse=True)
        self._numbers = numbers.reshape(self._roles.shape)
        self.count = min(len(set(role)) for role in self._numbers)  # in the role that has fewest

    @classmethod
    def of(cls, table: Any, seed: int = 0) -> Self:
        """From a table's columns `unit`, and `cue_unit` if it has one."""
        if "cue_unit" in table:
            return cls(table["unit"], table["cue_unit"], seed=seed)
        return cls(table["unit"], seed=seed, finer=table.get("pair_id"))

    def __getitem__(self, rows: Any) -> Self:
        finer = None if self._finer is None else self._finer[rows]
        return type(self)(*self._roles[:, rows], seed=self._seed, finer=finer)

    @property
    def are_enough(self) -> bool:
        return self.count >= FEWEST_UNITS

    @property
    def _resampled(self) -> "Units":
        return self if self.are_enough or self._finer is None else Units(self._finer, seed=self._seed)

    @property
    def _worth(self) -> float:
        """Where a few units hold most rows, the variance rests on those few."""
        return max(2.0, min(map(stats.effective_count, self._numbers)))

    def _summed(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distinct units, or twos of units, as [role, cell]; and the sum of each one's rows."""
        cells, inverse = np.unique(np.sort(self._numbers, axis=0), axis=1, return_inverse=True)
        sums = np.zeros((cells.shape[1], *values.shape[1:]))
        np.add.at(sums, inverse.ravel(), values)
        return cells, sums

    def held_out_half(self) -> np.ndarray:
        """Whether each row is in it. A hash orders the units, so the order of the rows does not matter."""
        in_order = sorted(self._labels.tolist(), key=lambda label: files.digest([self._seed, label]))
        return np.isin(self._roles[0], in_order[::2])

    def shuffled(self, permutation: Callable[[int], Any]) -> dict[Any, list[int]]:
        """By label, each unit's rows. `permutation` is a random generator's."""
        rows = defaultdict(list)
        for row, label in enumerate(self._roles[0].tolist()):
            rows[label].append(row)
        return {label: rows[label] for label in self._labels[np.asarray(permutation(len(rows)))].tolist()}

    def swap_p(self, values: Any) -> Any:
        """For each column of [row, column] values, the two-sided p of its sum. NaN if there are too few units.

        Swapping a unit's sides flips the sign of its rows. A column is set against the most extreme column of each
        random swap, which corrects for the search over columns.
        """
        values = np.asarray(values, dtype=float)
        if not (self.are_enough and np.isfinite(values).all()):
            return np.full(values.shape[1:], math.nan)[()]
        cells, sums = self._summed(values.reshape(len(values), -1))
        sums /= np.maximum(np.linalg.norm(sums, axis=0), 1e-300)
        swaps = np.random.default_rng(self._seed).choice([-1.0, 1.0], (RESAMPLES, len(self._labels)))
        swapped, observed = swaps[:, cells].prod(axis=1) @ sums, sums.sum(axis=0)
        # Each tail is counted alone: where rows have two units, the swaps reach further up than down.
        above = (swapped.max(axis=1, keepdims=True) >= observed - 1e-9).sum(axis=0)
        below = (swapped.min(axis=1, keepdims=True) <= observed + 1e-9).sum(axis=0)
        return np.minimum(2 * (1 + np.minimum(above, below)) / (1 + RESAMPLES), 1).reshape(values.shape[1:])[()]

    def lead_p(self, values: Any) -> Any:
        """`swap_p`, but 1 for a column whose sum is not positive."""
        p = self.swap_p(values)
        return np.where(np.isnan(p) | (np.sum(values, axis=0) > 0), p, 1.0)[()]

    def flip_p(self, values: Any) -> float:
        """`swap_p` of one column. Where the units that differ all do so by as much, it is the exact sign test."""
        sums = self._summed(np.asarray(values, dtype=float))[1].round(9)
        if self.are_enough and len(set(np.abs(sums)) - {0}) <= 1:
            return sign_p(int((sums < 0).sum()), int((sums > 0).sum()))
        return self.swap_p(values)

    def spread_p(self, groups: Labels, above: Any, below: Any) -> float:
        """Whether the groups' ratios of sums spread more than with the labels shuffled among the units.

        Each group counts by its own precision, as in Welch's test, so that a noisy one does not pass for another.
        """
        codes = np.unique(np.asarray(list(groups)), return_inverse=True)[1]
        (_, labels), cells = np.unique(np.stack([self._numbers[0], codes]), axis=1, return_inverse=True)
        above, below = (np.bincount(cells.ravel(), np.asarray(values, dtype=float)) for values in (above, below))
        # A group whose units all agree still has some doubt.
        least = np.square(above - below * above.sum() / below.sum()).mean() + 1e-12

        def spread(order: np.ndarray) -> float:
            totals = np.bincount(order, below)
            ratios = np.bincount(order, above) / totals
            weights = totals**2 / (np.bincount(order, np.square(above - ratios[order] * below)) + least)
            return float(weights @ np.square(ratios - np.average(ratios, weights=weights)))

        random, observed = np.random.default_rng(self._seed), spread(labels)
        reached = sum(spread(random.permutation(labels)) >= observed * (1 - 1e-9) for _ in range(RESAMPLES))
        return (1 + reached) / (1 + RESAMPLES)

    def t_p(self, values: np.ndarray) -> Any:
        """For each column, the two-sided t-test of the units' means. Nothing is corrected."""
        means = self._summed(values)[1].T / np.bincount(self._numbers[0])
        return ttest_1samp(means, 0, axis=-1).pvalue

    def reach(self, errors: np.ndarray) -> float:
        """Half of a cluster-robust t interval, from each row's part in the error of an estimate."""
        units = self._resampled
        variances = [np.square(np.bincount(role, errors)).sum() for role in units._numbers]
        if len(variances) == 2:
            # Two rows covary if they share a unit in either role. Those that share both would be counted twice.
            either = np.square(np.bincount(units._numbers.ravel(), np.tile(errors, 2))).sum()
            variances.append(either - np.square(units._summed(errors)[1]).sum())
        worth = units._worth
        return float(student.ppf(0.975, worth - 1) * math.sqrt(max(variances) * worth / (worth - 1)))

    def ratio(self, above: Any, below: Any) -> Estimate:
        """Of two sums. The bounds are NaN if there are too few units."""
        above, below = np.asarray(above, dtype=float), np.asarray(below, dtype=float)
        value = float(above.sum() / below.sum()) if len(above) else math.nan
        reach = self.reach((above - value * below) / below.sum()) if self.are_enough else math.nan
        return Estimate(value, value - reach, value + reach)

    def mean(self, values: Any) -> Estimate:
        return self.ratio(values, np.ones(len(values)))

    def share(self, hits: Any) -> Estimate:
        """With Wilson's interval, for as many independent trials as the units are worth."""
        value, low, high = self.mean(hits)
        if math.isnan(low):
            return Estimate(value)
        # If all rows agree, the variance says nothing, and each unit counts as one trial.
        z = student.ppf(0.975, self._worth - 1)
        trials = min(len(hits), value * (1 - value) * (z / (high - value)) ** 2) if high > value else self._worth
        return Estimate(value, *map(float, _wilson(value, trials, z)))

    def weights(self, sets: Sequence[Any] = ()) -> np.ndarray:
        """Bootstrap counts, [resample, row]. A row in two units gets the product, which errs on the wide side.

        `sets` says to which data set each row belongs. Units are then drawn among those that stand in the same sets,
        so that no set is ever left empty.
        """
        units = self._resampled
        memberships, strata = defaultdict(set), defaultdict(list)
        for number, name in zip(units._numbers[0], sets, strict=False):
            memberships[number].add(name)
        for number in range(len(units._labels)):
            strata[frozenset(memberships[number])].append(number)
        random, counts = np.random.default_rng(self._seed), np.empty((RESAMPLES, len(units._labels)))
        for stratum in strata.values():
            counts[:, stratum] = random.multinomial(len(stratum), np.full(len(stratum), 1 / len(stratum)), RESAMPLES)
        weights = counts[:, units._numbers].prod(axis=1)
        # With few units, a draw may hold no pair together with its cue.
        return weights[weights.any(axis=1)] if weights.size else weights

    def resampled_ratios(self, above: np.ndarray, below: Any = 1.0) -> np.ndarray:
        """The ratio of the sums of [row, column] and [row] values: first in the sample, and then in each resample."""
        below = np.broadcast_to(below, len(above))
        counts = np.vstack([np.ones(len(above)), self.weights()])
        with np.errstate(invalid="ignore", divide="ignore"):  # a metric may not move at all
            return ((counts @ above).T / (counts @ below)).T

    def bootstrap(self, above: np.ndarray, below: Any = 1.0) -> Bounded:
        """Each column's mean, or its ratio to `below`, with percentile bounds."""
        ratios = self.resampled_ratios(above, below)
        return ratios[0], *stats.interval(ratios[1:])

    def bootstrap_share(self, hits: np.ndarray, trials: int) -> Bounded:
        """Widened to Wilson's interval: resampling alone shows no doubt where all trials agree."""
        share, low, high = self.bootstrap(hits)
        least, most = _wilson(share, trials, student.ppf(0.975, math.inf))
        return share, np.minimum(low, least), np.maximum(high, most)
