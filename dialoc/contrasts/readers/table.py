"""Named columns, whatever file they came from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dialoc.contrasts.readers.names import column_key
from dialoc.errors import DialocError, unknown

MAX_COLUMNS = 20_000
_SHOWN_CELLS, _SHOWN_CHARACTERS = 8, 50


def shown(cells: Sequence[Any]) -> str:
    """A row, short enough for a message."""
    texts = [" ".join(str(cell).split()) for cell in cells[:_SHOWN_CELLS]]
    cut = [text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..." for text in texts]
    return " | ".join(cut + ["..."] * (len(cells) > _SHOWN_CELLS))


@dataclass(frozen=True)
class Table:
    path: Path
    names: list[str]
    # Rows are not padded, so that a wide, sparse file takes little memory. A record maps column numbers to values.
    rows: Sequence[list[Any] | dict[int, Any]]
    places: Sequence[int]
    unit: str = "line"
    titles: Mapping[int, str] = field(default_factory=dict)  # shorter names, for columns that are named by a path
    nested_paths: Callable[[], list[str]] = list  # where a JSON file has text below its columns

    def __post_init__(self) -> None:
        if len(self.names) > MAX_COLUMNS:
            raise DialocError(f"{self.path} has {len(self.names):,} columns, over the limit of {MAX_COLUMNS:,}.")

    def where(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.places[row]}"

    def title(self, column: int) -> str:
        return self.titles.get(column, self.names[column])

    def find(self, name: str) -> int | None:
        key = column_key(name)
        matches = [index for index, given in enumerate(self.names) if column_key(given) == key]
        if len(matches) > 1:
            raise DialocError(f"{self.path} has {len(matches)} columns named {name!r}. Rename one.")
        return matches[0] if matches else None

    def index(self, name: str) -> int:
        """By its name, or else by its number from 1."""
        found = self.find(name)
        if found is None and name.isdecimal() and 1 <= int(name) <= len(self.names):
            return int(name) - 1
        if found is None:
            raise DialocError(f"{self.path}: {unknown('column', name, filter(None, self.names))}{self.path_hint()}")
        return found

    def path_hint(self) -> str:
        paths = self.nested_paths()
        return f" Its paths to text are: {', '.join(paths)}." if paths else ""

    def column(self, number: int, rows: int | None = None) -> list[Any]:
        """None where a record lacks the key."""
        return [
            row.get(number) if isinstance(row, dict) else row[number] if number < len(row) else ""
            for row in self.rows[:rows]
        ]

    def cells(self, row: int) -> Iterable[tuple[int, Any]]:
        values = self.rows[row]
        return values.items() if isinstance(values, dict) else enumerate(values)

    def texts(self, column: int) -> list[str]:
        cells = self.column(column)
        for number, cell in enumerate(cells):
            if not isinstance(cell, str):
                problem = "is missing" if cell is None else f"must be text, not {cell!r:.40}"
                raise DialocError(f"{self.where(number)}: {self.names[column]!r} {problem}.{self.path_hint()}")
        return cells

    def labels(self, name: str) -> list[str]:
        """An optional column, as text."""
        column = self.find(name)
        if column is None:
            return [""] * len(self.rows)
        return ["" if cell is None else str(cell) for cell in self.column(column)]
