"""A pair's other columns: as answers, as groups, and as the fields of a template."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from dialoc.contrasts.pairs import SPREADSHEET_ERROR, Contrast, Pair
from dialoc.contrasts.readers.names import column_key
from dialoc.contrasts.templates import fields_in
from dialoc.errors import DialocError

_WHOLE_FLOAT = re.compile(r"(-?\d+)\.0")
_MOST_GROUPS = 50


def plain(value: Any) -> str:
    """A spreadsheet or a DataFrame gives 3 as 3.0."""
    text = unicodedata.normalize("NFC", str(value).strip())
    return whole[1] if (whole := _WHOLE_FLOAT.fullmatch(text)) else text


def _columns(pair: Pair) -> dict[str, Any]:
    return {name: value for name in ("source", "document") if (value := getattr(pair, name))} | dict(pair.columns)


def cell(pair: Pair, column: str) -> str:
    """Empty if the pair has none."""
    columns = _columns(pair)
    value = columns.get(column, {column_key(name): each for name, each in columns.items()}.get(column_key(column)))
    if isinstance(value, list | dict):
        raise DialocError(f"In pair {pair.id}, {column} holds several values, where one text or number is needed.")
    if isinstance(value, str) and SPREADSHEET_ERROR.fullmatch(value.strip()):
        raise DialocError(f"In pair {pair.id}, {column} holds {value.strip()}, a spreadsheet's error. Mend that cell.")
    return "" if value is None else value if isinstance(value, str) else plain(value)


def no_column(contrast: Contrast, wanted: str, remedy: str = "") -> DialocError:
    others = ", ".join(dict.fromkeys(name for pair in contrast for name in pair.columns))
    has = f"Its other columns are: {others}." if others else "It has no columns but its sides."
    return DialocError(f"{contrast.name} has no {wanted}. {has}{remedy}")


def groups_of(contrast: Contrast, column: str) -> dict[str, str]:
    """By pair id. A pair with an empty cell is in none. Where each side has a label, side a's counts."""
    labels, spellings = (
        {pair.id: plain(cell(pair, column) or cell(pair, f"{column}_a")) for pair in contrast},
        dict[str, str](),
    )
    # Labels that differ only in case are one group.
    groups = {pair: spellings.setdefault(label.casefold(), label) for pair, label in labels.items() if label}
    if not groups:
        raise no_column(contrast, f"groups in a column {column!r}")
    if len(spellings) > _MOST_GROUPS:
        raise DialocError(
            f"In {contrast.name}, {column} has {len(spellings)} values, over the limit of {_MOST_GROUPS}."
        )
    return groups


def field_names(contrast: Contrast, wordings: Iterable[str]) -> list[str]:
    """The names in braces that are columns: NAME, or else both NAME_a and NAME_b."""
    keys = set(map(column_key, {name for pair in contrast for name in _columns(pair)}))
    names = dict.fromkeys(name for wording in wordings for name in fields_in(wording) if name != "text")
    return [name for name in names if column_key(name) in keys or {column_key(name + end) for end in "ab"} <= keys]


def with_fields(contrast: Contrast, wordings: Iterable[str]) -> Contrast:
    """With a cell for each side, filled or not, of each column that the wordings name."""
    names = field_names(contrast, wordings)

    def by_side(pair: Pair) -> dict[str, str]:
        return {f"{name}_{side}": cell(pair, name) or cell(pair, f"{name}_{side}") for name in names for side in "ab"}

    return contrast.with_pairs(replace(pair, columns={**pair.columns, **by_side(pair)}) for pair in contrast)


def fields_of(pair: Pair, side: str) -> dict[str, str]:
    """For a template. The pair comes from `with_fields`."""
    stems = [name[:-2] for name in pair.columns if name.endswith("_a") and f"{name[:-2]}_b" in pair.columns]
    return {stem: str(pair.columns[f"{stem}_{side}"]) for stem in stems} | {"text": getattr(pair, f"text_{side}")}


def field_inputs(contrasts: Iterable[Contrast], wordings: Iterable[str]) -> dict[str, Any]:
    """For a run's identity: the cells that the wordings name, if they name any."""
    wordings, content = list(wordings), []
    for contrast in contrasts:
        names = field_names(contrast, wordings)
        content += [
            [fields_of(pair, side)[name] for side in "ab"] for pair in with_fields(contrast, wordings) for name in names
        ]
    return {"cells": content} if content else {}
