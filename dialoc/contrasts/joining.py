"""Two tables, one for each variety, as one contrast."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dialoc.contrasts.cells import plain
from dialoc.contrasts.pairs import Contrast
from dialoc.contrasts.provenance import file_source
from dialoc.contrasts.readers.columns import SIDES, text_column
from dialoc.contrasts.readers.grids import Quotes
from dialoc.contrasts.readers.memory import refusing_for_size
from dialoc.contrasts.readers.names import column_key
from dialoc.contrasts.readers.table import Table, shown
from dialoc.contrasts.readers.tables import read_table
from dialoc.contrasts.reading import SHIFTS_ARE_MEANT, contrast_in
from dialoc.errors import DialocError

log = logging.getLogger(__name__)
_KEY_NAMES = ("id", "idx", "key", "uid")
_RESERVED = {column_key(name) for name in ("text", *SIDES, "id", "lang_a", "lang_b")}
Rows = tuple[Sequence[int], Sequence[int]]  # of each table, in step


def _as_text(cells: Sequence[Any]) -> list[str]:
    return ["" if cell is None else plain(cell) for cell in cells]


def _rows_by_key(table: Table, key: str) -> dict[str, int]:
    rows: dict[str, int] = {}
    for row, value in enumerate(_as_text(table.column(table.index(key)))):
        if not value:
            raise DialocError(f"{table.where(row)}: the key {key!r} is empty.")
        if rows.setdefault(value, row) != row:
            raise DialocError(
                f"{table.where(row)}: the key {value!r} is also on {table.unit} {table.places[rows[value]]}."
            )
    return rows


def _by_key(tables: Sequence[Table], key: str) -> tuple[Rows, list[str], list[list[str]]]:
    """Also the keys that both have, and those that each has alone."""
    of_a, of_b = (_rows_by_key(table, key) for table in tables)
    shared = [value for value in of_a if value in of_b]
    alone = [[value for value in ours if value not in theirs] for ours, theirs in ((of_a, of_b), (of_b, of_a))]
    notes = [
        f"{len(values):,} of the keys in {table.path} have no match: [{shown(values)}]."
        for table, values in zip(tables, alone, strict=True)
        if values
    ]
    if not shared:
        raise DialocError(f"No {key} stands in both tables. {' '.join(notes)}")
    for note in notes:
        log.warning("%s Those rows are left out, and the contrast's record lists them.", note)
    return ([of_a[value] for value in shared], [of_b[value] for value in shared]), shared, alone


def _by_row(first: Table, second: Table) -> Rows:
    both, remedy = f"{first.path} and {second.path}", "Name the column to join them by with --join."
    if len(first.rows) != len(second.rows):
        raise DialocError(f"{both} have {len(first.rows):,} and {len(second.rows):,} rows. {remedy}")
    for name in filter(None, first.names):
        ours, theirs = _as_text(first.labels(name)), _as_text(second.labels(name))
        are_keys = len(set(ours)) == len(ours) and set(ours) == set(theirs)
        if ours != theirs and (are_keys or (column_key(name) in _KEY_NAMES and (set(ours) & set(theirs)) - {""})):
            raise DialocError(f"{both} hold their {name} in different orders, so their rows do not pair. {remedy}")
    return range(len(first.rows)), range(len(second.rows))


def _other_columns(tables: Sequence[Table], rows: Rows, used: Sequence[set[int]]) -> dict[str, list[Any]]:
    """Once if the tables agree or only one has it, and else by side."""
    by_key: dict[str, dict[str, tuple[str, list[Any]]]] = {}
    for side, table, its_rows, taken in zip("ab", tables, rows, used, strict=True):
        for column, name in enumerate(table.names):
            cells = ["" if cell is None else cell for cell in table.column(column)]
            if column not in taken and name and table.find(name) == column:
                by_key.setdefault(column_key(name), {})[side] = name, [cells[row] for row in its_rows]
    found: dict[str, list[Any]] = {}
    for key, sides in by_key.items():
        (name, cells), *others = sides.values()
        name = f"other {name}" if key in _RESERVED else name
        if all(_as_text(other) == _as_text(cells) for _, other in others):
            found[name] = cells
        else:
            found |= {f"{name}_{side}": its_cells for side, (_, its_cells) in sides.items()}
    return found


def _names(paths: Sequence[Path]) -> list[str]:
    """The files' own, or their folders' where those are what differs."""
    stems = [path.stem for path in paths]
    return stems if stems[0] != stems[1] else [path.resolve().parent.name for path in paths]


def join_tables(
    file_a: str | Path,
    file_b: str | Path,
    *,
    text: str | None = None,
    join: str | None = None,
    sheet: str | None = None,
    header: bool | None = None,
    quotes: Quotes = "auto",
    allow_shifted: bool = False,
) -> Contrast:
    """Pairs the rows of two tables, as benchmarks publish them: one for each variety.

    Args:
        file_a: Side a's JSONL, JSON, CSV, TSV or xlsx file.
        file_b: Side b's.
        text: The column of sentences. By default one called text, sentence, premise, prompt or question.
        join: The column of keys that pairs the rows. By default they pair in order.
        sheet: As for `load_contrast`.
        header: As for `load_contrast`.
        quotes: As for `load_contrast`.
        allow_shifted: As for `load_contrast`.
    """
    paths, tables = [Path(file).expanduser() for file in (file_a, file_b)], []
    for path in paths:
        with refusing_for_size(path):
            tables.append(read_table(path, [text or "text"], sheet=sheet, header=header, quotes=quotes))
    texts = [table.index(text) if text else text_column(table) for table in tables]
    provenance: dict[str, Any] = {"sources": list(map(file_source, paths))}
    provenance |= {SHIFTS_ARE_MEANT: True} if allow_shifted else {}
    rows, keys, provenance["unmatched_keys"] = _by_key(tables, join) if join else (_by_row(*tables), [], [[], []])
    columns: dict[str, list[Any]] = {"id": keys} if join else {}
    for side, table, column, its_rows in zip(SIDES, tables, texts, rows, strict=True):
        cells = table.texts(column)
        columns[side] = [cells[row] for row in its_rows]
    used = [{column, *([table.index(join)] if join else [])} for table, column in zip(tables, texts, strict=True)]
    columns |= _other_columns(tables, rows, used)
    places = [tables[0].places[row] for row in rows[0]]
    whole = Table(paths[0], list(columns), list(map(list, zip(*columns.values(), strict=True))), places, tables[0].unit)
    contrast = contrast_in(whole, "-".join(_names(paths)), provenance)
    return contrast if contrast[0].lang_a else contrast.named(*_names(paths))
