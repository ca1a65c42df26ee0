"""From a user's file to named columns."""

import csv
import logging
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from dialoc import files
from dialoc.contrasts.readers.columns import TEXT_NAMES
from dialoc.contrasts.readers.grids import Quotes, Row, delimited_rows, sheet_rows
from dialoc.contrasts.readers.headers import find_start
from dialoc.contrasts.readers.names import column_key
from dialoc.contrasts.readers.records import json_table
from dialoc.contrasts.readers.table import Table, shown
from dialoc.errors import DialocError

log = logging.getLogger(__name__)

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".xlsx")
_SAMPLE_LINES = 20


def _check_several_columns(path: Path, rows: Sequence[Row], unit: str) -> None:
    """In a plain list of sentences, a stray comma would otherwise pass for the delimiter."""
    single = [line for line, cells in rows if len(cells) == 1]
    if 2 * len(single) > len(rows):
        raise DialocError(
            f"{path} has only one column in {len(single)} of {len(rows)} rows, first on {unit} {single[0]}. "
            "Give each variety a column."
        )


def _from_grid(
    path: Path, grid: list[Row], expected: Sequence[str], header: bool | None, if_unclear: bool | None, unit: str
) -> Table:
    for _, cells in grid:
        cells[:] = map(str.strip, cells)  # in place, so that a large file is held once
    rows = [row for row in grid if any(row[1])]
    if not rows:
        return Table(path, [], [], [])
    if header is False:
        start = next((number for number, (_, cells) in enumerate(rows) if len(cells) > 1), 0)
    else:
        start, found = find_start(rows, expected)
        header = header or (if_unclear if found is None else found)
    if not (header and len(expected) == 1):  # one side's table may have just that column
        _check_several_columns(path, rows[start:] if header else rows, unit)
    line, first = rows[start]
    if header is None:
        raise DialocError(
            f"{path}, {unit} {line}: is this row a header or a pair? It reads [{shown(first)}]. "
            "If it names the columns, call the two sides text_a and text_b; if not, add such a row above it. "
            "Or run `dialoc contrasts import` on the file with --header or --no-header."
        )
    if start:
        log.info("%s: the table starts at %s %d, below a title.", path, unit, line)
    if header:
        names, body = first, [row for row in rows[start + 1 :] if row[1] != first]  # joined files repeat their header
    else:
        names, body = [str(number) for number in range(1, len(first) + 1)], rows[start:]
    width = len(names)
    for line, cells in body:
        if any(cells[width:]):
            raise DialocError(
                f"{path}, {unit} {line}: {len(cells)} cells, where the table has {width} columns. "
                "Put quotes around a cell that holds the delimiter."
            )
    return Table(path, names, [cells for _, cells in body], [line for line, _ in body], unit)


def read_table(
    path: Path,
    expected: Sequence[str],
    *,
    sheet: str | None = None,
    header: bool | None = None,
    header_if_unclear: bool | None = None,
    quotes: Quotes = "auto",
) -> Table:
    """`expected` names columns that, if present, mark the header row. In JSON they may be dotted paths."""
    files.check_input(path)
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise DialocError(f"{path}: cannot read this kind of file. Save it as one of {', '.join(SUFFIXES)}.")
    if suffix in (".jsonl", ".ndjson", ".json"):
        table = json_table(path, expected)
    elif suffix == ".xlsx":
        table = _from_grid(path, sheet_rows(path, sheet), expected, header, header_if_unclear, "row")
    else:
        table = _from_grid(path, delimited_rows(path, quotes), expected, header, header_if_unclear, "line")
    if not table.rows:
        raise DialocError(f"{path} has no rows of data.")
    return table


def is_table(path: Path) -> bool:
    """Or else lines of text, which may have any name. A delimited table has as many cells in every row,
    or the name of its one column."""
    if path.suffix.lower() not in (".csv", ".tsv"):
        return path.suffix.lower() in set(SUFFIXES) - {".txt"}
    lines = (line.replace("\r", " ") for line in files.each_line(files.read_text(path)) if not line.startswith("# "))
    sample = list(islice(lines, _SAMPLE_LINES))
    widths = [{len(cells) for cells in csv.reader(sample, delimiter=mark) if cells} for mark in "\t;,|"]
    is_named = bool(sample) and column_key(sample[0].strip('"')) in TEXT_NAMES
    return is_named or any(len(found) == 1 and min(found) > 1 for found in widths)
