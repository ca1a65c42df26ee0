"""Loading a contrast from a starter name or a file."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from dialoc.contrasts.pairs import Contrast, Pair
from dialoc.contrasts.provenance import read_provenance
from dialoc.contrasts.readers.grids import Quotes
from dialoc.contrasts.readers.tables import Table, column_key, read_table
from dialoc.errors import DialocError, unknown

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

Pairs: TypeAlias = "Contrast | Sequence[Pair | Sequence[str]] | pd.DataFrame"
_UNNAMED = "pairs"
STARTERS = ("d1", "d2", "d3")
_SIDES = ("text_a", "text_b")
_LABELS = ("id", "lang_a", "lang_b", "source", "document")


def starter_folder() -> Path:
    in_wheel = Path(__file__).parent / "starter"
    return in_wheel if in_wheel.is_dir() else Path(__file__).parents[2] / "contrasts"


def text_columns(table: Table) -> list[int]:
    """The columns that hold words, other than a pair's labels."""
    labels = {column_key(name) for name in _LABELS}
    if table.find("target") is not None:  # then "source" is a side, and no label
        labels.remove("source")
    return [n for n, name in enumerate(table.names) if column_key(name) not in labels and table.holds_text(n)]


def _side_columns(table: Table, columns: Sequence[str] | None) -> list[int]:
    if columns is None and all(table.find(side) is None for side in _SIDES):
        found = text_columns(table)
        if len(found) != 2:
            raise DialocError(
                f"{table.path} needs two columns of text, and has {len(found)}. Its columns are: "
                f"{', '.join(table.names)}. Call two of them text_a and text_b, or for a file choose them with "
                "`dialoc contrasts import FILE --columns A B`."
            )
        log.info("%s: side a is column %r, side b is %r.", table.path.name, *(table.names[n] for n in found))
        return found
    if columns is None and (absent := [side for side in _SIDES if table.find(side) is None]):
        raise DialocError(f"{table.where(0)}: {absent[0]!r} is missing.")
    found = [table.index(name) for name in columns or _SIDES]
    if len(set(found)) != 2:
        raise DialocError(f"A contrast needs two different columns, not {columns}.")
    return found


def load_contrast(
    name_or_file: str | Path,
    *,
    columns: Sequence[str] | None = None,
    sheet: str | None = None,
    header: bool | None = None,
    quotes: Quotes = "auto",
) -> Contrast:
    """Loads a starter set or a file of pairs. A file's contrast is named by its stem.

    Args:
        name_or_file: `d1`, `d2`, `d3`, or a JSONL, JSON, CSV, TSV or xlsx file.
        columns: The columns of sides a and b. By default `text_a` and `text_b`, or else the only two of text.
        sheet: The sheet of a workbook that has several tables.
        header: Whether the first row names the columns, where the file leaves that open.
        quotes: "csv" if quotes wrap cells, or "literal" if they are plain text.
    """
    path = Path(name_or_file).expanduser()
    if str(name_or_file).lower() in STARTERS:
        path = starter_folder() / f"{str(name_or_file).lower()}.jsonl"
    elif not path.suffix and not path.exists():
        raise DialocError(f"{unknown('contrast', str(name_or_file), STARTERS)} Or give the path of a file.")
    table = read_table(path, columns or _SIDES, sheet=sheet, header=header, quotes=quotes)
    return Contrast(path.stem, _pairs_in(table, columns), read_provenance(path))


def _pairs_in(table: Table, columns: Sequence[str] | None = None) -> list[Pair]:
    sides = _side_columns(table, columns)
    labels = {name: [""] * len(table.rows) if table.find(name) in sides else table.labels(name) for name in _LABELS}
    for label, side in zip(("lang_a", "lang_b"), sides, strict=True):
        name = table.names[side]
        if not any(labels[label]) and not name.isdigit() and column_key(name) not in map(column_key, _SIDES):
            labels[label] = [name] * len(table.rows)
    unnamed = f"{table.unit}-{{}}" if any(labels["id"]) else None
    labels["id"] = [
        own or (unnamed.format(table.places[n]) if unnamed else str(n)) for n, own in enumerate(labels["id"])
    ]
    seen: dict[str, int] = {}
    for row, pair_id in enumerate(labels["id"]):
        if seen.setdefault(pair_id, row) != row:
            first = table.places[seen[pair_id]]
            raise DialocError(f"{table.where(row)}: the id {pair_id!r} is also on {table.unit} {first}.")
    rows = zip(*map(table.texts, sides), *labels.values(), strict=True)
    return [Pair(*row) for row in rows]


def as_contrast(pairs: Pairs) -> Contrast:
    """A DataFrame is read by the rules for a table in a file. An empty cell is an empty text."""
    if isinstance(pairs, Contrast):
        return pairs
    if not hasattr(pairs, "itertuples"):
        return Contrast(_UNNAMED, cast(Any, pairs))
    frame: Any = pairs
    cells = frame.astype(object).where(frame.notna(), "").to_numpy().tolist()
    table = Table(Path("The DataFrame"), list(map(str, frame.columns)), cells, list(range(len(cells))), "row")
    return Contrast(_UNNAMED, _pairs_in(table))
