"""From a JSON or JSON Lines file to a table."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dialoc import files
from dialoc.contrasts.readers import nested
from dialoc.contrasts.readers.columns import SIDES
from dialoc.contrasts.readers.headers import has_letters
from dialoc.contrasts.readers.names import column_key, reads_as_name
from dialoc.contrasts.readers.table import Table
from dialoc.errors import DialocError


def _from_records(path: Path, records: Sequence[Any], places: Sequence[int], unit: str) -> Table:
    by_spelling: dict[str, int] = {}
    by_key: dict[str, int] = {}
    names: list[str] = []
    rows = []
    for place, record in zip(places, records, strict=True):
        if isinstance(record, list):
            record = {str(number): value for number, value in enumerate(record, 1)}
        if not isinstance(record, dict):
            raise DialocError(f"{path}, {unit} {place}: expected an object with text_a and text_b.")
        for name in [name for name in record if name not in by_spelling]:
            column = by_key.setdefault(column_key(name), len(names))
            taken = column < len(names) and names[column] in record  # two spellings in one record are two columns
            by_spelling[name] = len(names) if taken else column
            if by_spelling[name] == len(names):
                names.append(name)
        rows.append({by_spelling[name]: "" if value is None else value for name, value in record.items()})
    return Table(path, names, rows, places, unit)


def _json_lines(path: Path) -> tuple[list[Any], list[int]]:
    records, lines = [], []
    for line, text in enumerate(files.each_line(files.read_text(path)), 1):
        if text.strip():
            try:
                records.append(json.loads(text))
            except json.JSONDecodeError as error:
                raise DialocError(
                    f"{path}, line {line}: not valid JSON ({error.msg}, column {error.colno}). "
                    "A .jsonl file has one object on each line."
                ) from None
            lines.append(line)
    return records, lines


def _document(path: Path) -> tuple[Any, list[int] | None]:
    """The file's content, and for JSON Lines the line of each record."""
    if path.suffix.lower() != ".json":
        return _json_lines(path)
    try:
        return json.loads(files.read_text(path)), None
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return _json_lines(path)
        raise DialocError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None


def _is_word_map(fields: dict[str, Any], columns: Sequence[str]) -> bool:
    """Whether each key is a text of side a. In a single record, they would be names of columns."""
    if not fields or not all(isinstance(value, str) for value in fields.values()):
        return False
    is_asked_for = set(map(column_key, columns)) <= set(map(column_key, fields))
    return not is_asked_for and all(map(has_letters, fields)) and 2 * sum(map(reads_as_name, fields)) < len(fields)


def _records(path: Path, document: Any, columns: Sequence[str]) -> list[Any]:
    """Of a list, of an object that wraps one or has a list for each column, or of a map from side a to side b."""
    if isinstance(document, list):
        return document
    fields = document if isinstance(document, dict) else {}
    if _is_word_map(fields, columns):
        return [dict(zip(SIDES, both, strict=True)) for both in fields.items()]
    lists = {name: item for name, item in fields.items() if isinstance(item, list)}
    if len(lists) == 1:
        return next(iter(lists.values()))
    if len({len(item) for item in lists.values()}) > 1:
        sizes = ", ".join(f"{name} has {len(item)}" for name, item in lists.items())
        raise DialocError(
            f"{path}: its lists have unequal lengths ({sizes}). "
            "Run `dialoc contrasts import` on it with two of these paths as --columns: "
            f"{', '.join(nested.paths_to_text(document))}."
        )
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)] if lists else [document]


def _reached(path: Path, document: Any, column: str) -> list[nested.Reached]:
    """A path may leave out the name of the file's only list."""
    wrapped = [item for item in document.values() if isinstance(item, list)] if isinstance(document, dict) else []
    for root in [document, *wrapped] if len(wrapped) == 1 else [document]:
        found = list(nested.follow(root, column.split(".")))
        if any(isinstance(each.value, str) for each in found):
            return found
    paths = ", ".join(nested.paths_to_text(document)) or "none"
    raise DialocError(f"{path} has no text at {column!r}. Its paths to text are: {paths}.")


def _by_paths(path: Path, document: Any, columns: Sequence[str], lines: list[int] | None) -> Table:
    sides = [_reached(path, document, column) for column in columns]
    positions = [[each.position for each in side] for side in sides]
    if any(of_side != positions[0] for of_side in positions):
        sizes = ", ".join(f"{column} has {len(of_side):,}" for column, of_side in zip(columns, positions, strict=True))
        raise DialocError(f"{path}: the paths lead through lists of unequal lengths, so rows cannot pair ({sizes}).")
    records = nested.other_fields(sides, columns)
    ids_a, ids_b = ([str(record.get(key)) for record in records] for key in ("id_a", "id_b"))
    if ids_a != ids_b and not set(ids_a).isdisjoint(ids_b):
        raise DialocError(
            f"{path}: the two lists hold their ids in different orders, so rows cannot pair. Sort them alike."
        )
    for number, record in enumerate(records):
        texts = {column: side[number].value for column, side in zip(columns, sides, strict=True)}
        record.update({column: text for column, text in texts.items() if text is not None})
    places = [lines[position[0]] for position in positions[0]] if lines else range(1, len(records) + 1)
    table = _from_records(path, records, places, "line" if lines else "record")
    return replace(table, titles=dict(zip(map(table.index, columns), nested.short_names(columns), strict=True)))


def json_table(path: Path, columns: Sequence[str]) -> Table:
    """Where a name in `columns` is no column and has dots, they are all taken as paths."""

    def flat() -> Table:
        records = _records(path, document, columns)
        return _from_records(path, records, lines or range(1, len(records) + 1), "line" if lines else "record")

    def deeper_paths() -> list[str]:
        paths = nested.paths_to_text(document)
        return paths if any("." in route for route in paths) else []

    try:
        document, lines = _document(path)
        if not any("." in name for name in columns):
            return replace(flat(), nested_paths=deeper_paths)
        with suppress(DialocError):
            table = flat()
            if all(table.find(name) is not None for name in columns):
                return table
        return _by_paths(path, document, columns, lines)
    except RecursionError:
        raise DialocError(f"{path} is nested too deeply to be read.") from None
