"""From each reply's marks to b's share of them, and to its test."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from dialoc.behaviour.groups import Figure, by_group
from dialoc.inference import Units
from dialoc.stats import Estimate


def share_of_marks(replies: pd.DataFrame) -> Estimate:
    """`replies` has `marks_a`, `marks_b`, and the columns of its units."""
    counts = replies[["marks_a", "marks_b"]].to_numpy(dtype=int)
    marks = replies.iloc[np.repeat(np.arange(len(replies)), counts.sum(axis=1))]
    return Units.of(marks).share(np.repeat(np.tile([False, True], len(replies)), counts.ravel()))


def rates(replies: pd.DataFrame, kinds: tuple[str, ...]) -> pd.DataFrame:
    rows = []
    for kind in kinds:
        after = replies[replies["cue"] == kind]
        counts = after[["marks_a", "marks_b"]].sum(axis=1)
        share = share_of_marks(after.drop(columns="cue_unit") if kind == "none" else after)
        rows.append((kind, *share, int(counts.sum()), len(after), (counts > 0).mean(), after["broken"].mean()))
    return pd.DataFrame(rows, columns=["cue", "rate", "low", "high", "marks", "replies", "with_marks", "broken"])


def _linearised(replies: pd.DataFrame, second: str) -> tuple[float, np.ndarray] | None:
    """The rise of b's share to the second kind of cue, and each reply's part in its error. Both kinds need marks."""
    of_b, every = replies["marks_b"].to_numpy(float), (replies["marks_a"] + replies["marks_b"]).to_numpy(float)
    side = (replies["cue"] == second).to_numpy(int)
    totals = np.bincount(side, every, minlength=2)
    if not totals.all():
        return None
    shares = np.bincount(side, of_b) / totals
    return shares[1] - shares[0], (2 * side - 1) * (of_b - shares[side] * every) / totals[side]


def _rise(replies: pd.DataFrame, name: str, kinds: list[str], seed: int) -> dict[str, Any]:
    """Of b's share, from the first kind of cue to the second. Replies without a mark say nothing, and are no units."""
    marked = replies[replies["cue"].isin(kinds) & (replies["marks_a"] + replies["marks_b"] > 0)]
    if not (parts := _linearised(marked, kinds[1])):
        return Estimate().columns(name) | {f"{name}_p": math.nan, f"{name}_units": 0}
    (rise, errors), units = parts, Units.of(marked, seed)
    reach = units.reach(errors) if units.are_enough else math.nan
    of_b, every = marked["marks_b"].to_numpy(float), (marked["marks_a"] + marked["marks_b"]).to_numpy(float)
    signs = np.where(marked["cue"] == kinds[1], 1, -1)
    # Against the pooled share, which no swap changes. So swapping a cue's sides only flips the sign of its replies.
    excess = signs * (of_b - of_b.sum() / every.sum() * every)
    p = Units(marked["cue_unit"], seed=seed).lead_p(excess) if units.are_enough else math.nan
    return Estimate(rise, rise - reach, rise + reach).columns(name) | {f"{name}_p": p, f"{name}_units": units.count}


def reply_test(replies: pd.DataFrame, seed: int) -> dict[str, Any]:
    return _rise(replies, "rise", ["a", "b"], seed) | _rise(replies, "evened", ["a_evened", "b_evened"], seed)


def rise_by_group(replies: pd.DataFrame, by: str, groups: Mapping[str, str], seed: int) -> pd.DataFrame:
    """By the cue's group. For the test, a reply has its marks' part of the group's rise, and of that rise's error."""
    rows = replies.assign(group=replies["cue_id"].map(groups), unit=replies["cue_unit"]).drop(columns="cue_unit")
    rows = rows.assign(above=0.0, below=0.0)
    for _, some in rows[rows["cue"].isin(["a", "b"])].groupby("group"):
        if parts := _linearised(some, "b"):
            every = some["marks_a"] + some["marks_b"]
            rows.loc[some.index, "above"], rows.loc[some.index, "below"] = (
                parts[0] * every + parts[1] * every.sum(),
                every,
            )

    def rise(kinds: list[str]) -> Figure:
        return lambda some: Estimate.of(_rise(replies.loc[some.index], "rise", kinds, seed), "rise")

    return by_group(rows, by, "rise", (rise(["a", "b"]), rise(["a_evened", "b_evened"])), seed)
