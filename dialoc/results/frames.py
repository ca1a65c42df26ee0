"""Small steps on tidy tables."""

from collections.abc import Iterable
from typing import Any

import pandas as pd


def beginning_with(table: pd.DataFrame, columns: Iterable[str]) -> pd.DataFrame:
    return table[list(dict.fromkeys([*columns, *table]))]


def having(table: pd.DataFrame, columns: Iterable[str]) -> pd.DataFrame:
    """With an empty column for each of these that it lacks."""
    return table.reindex(columns=list(dict.fromkeys([*table, *columns])))


def labelled(table: pd.DataFrame, **labels: Any) -> pd.DataFrame:
    return beginning_with(table.assign(**labels), labels)


def rows_of(table: pd.DataFrame, contrast: str) -> pd.DataFrame:
    return table[table["contrast"] == contrast]
