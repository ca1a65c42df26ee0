"""A figure for each group of pairs, and the test of whether the groups differ."""

import math
from collections.abc import Callable

import pandas as pd

from dialoc.inference import Units
from dialoc.stats import Estimate

BY_GROUP = ["by", "measure", "group", "value", "low", "high", "control", "control_low", "control_high", "units"]
BY_GROUP += ["tested", "p"]
Figure = Callable[[pd.DataFrame], Estimate]  # of some of the rows


def mean_of(column: str) -> Figure:
    def mean(rows: pd.DataFrame) -> Estimate:
        known = rows.dropna(subset=column)
        return Units.of(known).mean(known[column])

    return mean


def no_groups() -> pd.DataFrame:
    return pd.DataFrame(columns=BY_GROUP)


def by_group(rows: pd.DataFrame, by: str, measure: str, figures: tuple[Figure, Figure], seed: int) -> pd.DataFrame:
    """`figures` gives the value and its control.

    `rows` has `group` and its units' columns. The test takes the value as the ratio of the sums of `above` and `below`.
    """
    found, counted = [], rows[rows["below"] > 0]
    for group, members in rows.groupby("group"):
        (value, control), units = (figure(members) for figure in figures), Units.of(counted[counted["group"] == group])
        found.append((by, measure, group, *value, *control, units.count, units.are_enough, math.nan))
    table = pd.DataFrame(found, columns=BY_GROUP).astype({"tested": bool})
    if table["tested"].sum() < 2:
        return table
    tested = counted[counted["group"].isin(table["group"][table["tested"]])]
    return table.assign(p=Units.of(tested, seed).spread_p(tested["group"], tested["above"], tested["below"]))
