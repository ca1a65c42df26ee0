"""From a user's file to named columns of text."""

import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dialoc import files
from dialoc.contrasts.readers.grids import Quotes, Row, delimited_rows, sheet_rows
from dialoc.errors import DialocError, unknown

log = logging.getLogger(__name__)

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".xlsx")
_SENTENCE_END = re.compile(r"[.!?…؟。][\"”»’)]?$")
_HEADER_SEARCH_ROWS = 30


def column_key(name: str) -> str:
    """`Text A`, ` text_a ` and `TEXT-A` name one column."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


@dataclass(frozen=True)
class Table:
    path: Path
    names: list[str]
    rows: list[list[Any]]  # None where a JSON record lacks the key
    places: list[int]
    unit: str = "line"

    def where(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.places[row]}"

    def find(self, name: str) -> int | None:
        matches = [index for index, own in enumerate(self.names) if column_key(own) == column_key(name)]
        if len(matches) > 1:
            raise DialocError(f"{self.path} has {len(matches)} columns named {name!r}. Rename one.")
        return matches[0] if matches else None

    def index(self, name: str) -> int:
        found = self.find(name)
        if found is None:
            raise DialocError(f"{self.path}: {unknown('column', name, filter(None, self.names))}")
        return found

    def texts(self, column: int) -> list[str]:
        for number, row in enumerate(self.rows):
            if not isinstance(row[column], str):
                problem = "is missing" if row[column] is None else f"must be text, not {row[column]!r:.40}"
                raise DialocError(f"{self.where(number)}: {self.names[column]!r} {problem}.")
        return [row[column] for row in self.rows]

    def labels(self, name: str) -> list[str]:
        """An optional column, as text."""
        column = self.find(name)
        return ["" if column is None or row[column] is None else str(row[column]) for row in self.rows]

    def holds_text(self, column: int) -> bool:
        cells = [row[column] for row in self.rows[:1000] if row[column] not in (None, "")]
        worded = sum(isinstance(cell, str) and any(map(str.isalpha, cell)) for cell in cells)
        return worded > 0 and 3 * worded >= len(cells)


def _from_records(path: Path, records: Sequence[tuple[int, Any]], unit: str) -> Table:
    columns: dict[str, int] = {}  # by every spelling met
    names: dict[str, str] = {}
    rows = []
    for place, record in records:
        if isinstance(record, list):
            record = {str(number): value for number, value in enumerate(record, 1)}
        if not isinstance(record, dict):
            raise DialocError(f"{path}, {unit} {place}: expected an object with text_a and text_b.")
        for name in [name for name in record if name not in columns]:
            names.setdefault(column_key(name), name)
            columns[name] = list(names).index(column_key(name))
        rows.append({columns[name]: "" if value is None else value for name, value in record.items()})
    cells = [[row.get(column) for column in range(len(names))] for row in rows]
    return Table(path, list(names.values()), cells, [place for place, _ in records], unit)


def _json_lines(path: Path) -> Table:
    records = []
    for line, text in enumerate(files.split_lines(files.read_text(path)), 1):
        if text.strip():
            try:
                records.append((line, json.loads(text)))
            except json.JSONDecodeError as error:
                raise DialocError(
                    f"{path}, line {line}: not valid JSON ({error.msg}, column {error.colno}). "
                    "A .jsonl file has one object on each line."
                ) from None
    return _from_records(path, records, "line")


def _json(path: Path) -> Table:
    try:
        value = json.loads(files.read_text(path))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return _json_lines(path)
        raise DialocError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    if isinstance(value, dict):
        lists = {name: item for name, item in value.items() if isinstance(item, list)}
        if len(lists) == 1:
            (value,) = lists.values()
        elif len({len(item) for item in lists.values()}) > 1:
            sizes = ", ".join(f"{name} has {len(item)}" for name, item in lists.items())
            raise DialocError(f"{path}: its lists have unequal lengths ({sizes}).")
        elif lists:
            value = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return _from_records(path, list(enumerate(value if isinstance(value, list) else [value], 1)), "record")


def _reads_as_sentence(cell: str) -> bool:
    return len(cell.split()) > 4 or (len(cell) > 3 and bool(_SENTENCE_END.search(cell)))


def _header_row(rows: Sequence[Row], expected: Sequence[str]) -> tuple[int, bool]:
    """Where the table starts, under any title, and whether that row names the columns."""
    top = [cells for _, cells in rows[:_HEADER_SEARCH_ROWS]]
    for number, cells in enumerate(top):
        if {column_key(name) for name in expected} <= {column_key(cell) for cell in cells}:
            return number, True
    filled = [sum(map(bool, cells)) for cells in top]
    usual = Counter(count for count in filled if count > 1).most_common(1)
    for number, cells in enumerate(top):
        # One cell short is still a header: an index column often has no name.
        if filled[number] < max(2, usual[0][0] - 1 if usual else 2) or cells[0].endswith(":"):
            continue
        sentences = any(map(_reads_as_sentence, cells))
        set_apart = number + 2 < len(top) and rows[number + 1][0] > rows[number][0] + 1
        if not sentences and set_apart and not any(map(_reads_as_sentence, top[number + 1])):
            continue
        return number, not sentences
    return 0, True


def _from_grid(path: Path, grid: list[Row], expected: Sequence[str], header: bool | None, unit: str) -> Table:
    rows = [(line, stripped) for line, cells in grid if any(stripped := [cell.strip() for cell in cells])]
    if not rows:
        return Table(path, [], [], [])
    start, named = (0, False) if header is False else _header_row(rows, expected)
    # In a plain list of sentences, a stray comma would otherwise pass for the delimiter.
    counted = rows[start:] if named else rows
    single = [line for line, cells in counted if len(cells) == 1]
    if 2 * len(single) > len(counted):
        raise DialocError(
            f"{path} has only one column in {len(single)} of {len(counted)} rows, first on {unit} {single[0]}. "
            "Give each variety a column."
        )
    line, first = rows[start]
    if start:
        log.info("%s: the table starts at %s %d, below a title.", path, unit, line)
    if named or header:
        names, body = first, [row for row in rows[start + 1 :] if row[1] != first]
    else:
        names, body = [str(number) for number in range(1, len(first) + 1)], rows[start:]
    width = len(names)
    for line, cells in body:
        if any(cells[width:]):
            raise DialocError(
                f"{path}, {unit} {line}: {len(cells)} cells, where the table has {width} columns. "
                "Put quotes around a cell that holds the delimiter."
            )
    padded = [cells[:width] + [""] * (width - len(cells)) for _, cells in body]
    return Table(path, names, padded, [line for line, _ in body], unit)


def read_table(
    path: Path,
    expected: Sequence[str],
    *,
    sheet: str | None = None,
    header: bool | None = None,
    quotes: Quotes = "auto",
) -> Table:
    """`expected` names columns that, if present, mark the header row."""
    files.check_input(path)
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise DialocError(f"{path}: cannot read this kind of file. Save it as one of {', '.join(SUFFIXES)}.")
    if suffix in (".jsonl", ".ndjson"):
        table = _json_lines(path)
    elif suffix == ".json":
        table = _json(path)
    elif suffix == ".xlsx":
        table = _from_grid(path, sheet_rows(path, sheet), expected, header, "row")
    else:
        table = _from_grid(path, delimited_rows(path, quotes), expected, header, "line")
    if not table.rows:
        raise DialocError(f"{path} has no rows of data.")
    return table
