"""Loading a contrast from a starter name or a file."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from dialoc.contrasts.pairs import Contrast, Pair
from dialoc.contrasts.provenance import read_provenance
from dialoc.contrasts.readers.columns import LABELS, SIDES, side_columns
from dialoc.contrasts.readers.grids import Quotes
from dialoc.contrasts.readers.memory import refusing_for_size
from dialoc.contrasts.readers.names import column_key
from dialoc.contrasts.readers.table import Table
from dialoc.contrasts.readers.tables import read_table
from dialoc.errors import DialocError, unknown

if TYPE_CHECKING:
    import pandas as pd

Pairs: TypeAlias = "Contrast | Sequence[Pair | Sequence[str]] | pd.DataFrame"
_UNNAMED = "pairs"
SHIFTS_ARE_MEANT = "allow_shifted"  # in the provenance, so that a file which is saved from it opens too
STARTERS = ("d1", "d2", "d3", "spelling")


def starter_folder() -> Path:
    in_wheel = Path(__file__).parent / "starter"
    return in_wheel if in_wheel.is_dir() else Path(__file__).parents[2] / "contrasts"


def load_contrast(
    name_or_file: str | Path,
    *,
    columns: Sequence[str] | None = None,
    sheet: str | None = None,
    header: bool | None = None,
    quotes: Quotes = "auto",
    names: Sequence[str] | None = None,
    allow_shifted: bool = False,
) -> Contrast:
    """Loads a starter set or a file of pairs. A file's contrast is named by its stem.

    Args:
        name_or_file: `d1`, `d2`, `d3`, `spelling`, or a JSONL, JSON, CSV, TSV or xlsx file.
        columns: The columns of sides a and b. By default `text_a` and `text_b`, or else the only two of text.
            In nested JSON they are dotted paths. The other columns are kept in each pair's `columns`.
        sheet: The sheet of a workbook that has several tables.
        header: Whether the first row names the columns, where the file leaves that open.
        quotes: "csv" if quotes wrap cells, or "literal" if they are plain text.
        names: What to call sides a and b, in place of their columns' names.
        allow_shifted: Takes a run of rows whose side b belongs to another row's side a, which is otherwise refused.
    """
    if names is not None and (isinstance(names, str) or len(names) != 2):
        raise DialocError(f"A contrast has two sides, so it takes two names, and not {names!r}.")
    path = Path(name_or_file).expanduser()
    if str(name_or_file).lower() in STARTERS:
        path = starter_folder() / f"{str(name_or_file).lower()}.jsonl"
    elif not path.suffix and not path.exists():
        raise DialocError(f"{unknown('contrast', str(name_or_file), STARTERS)} Or give the path of a file.")
    with refusing_for_size(path):
        table = read_table(path, columns or SIDES, sheet=sheet, header=header, quotes=quotes)
        provenance = read_provenance(path) | ({SHIFTS_ARE_MEANT: True} if allow_shifted else {})
        contrast = contrast_in(table, path.stem, provenance, columns)
    return contrast.named(*names) if names else contrast


def contrast_in(table: Table, name: str, provenance: dict[str, Any], columns: Sequence[str] | None = None) -> Contrast:
    from dialoc.contrasts.shifts import check_in_step  # it needs numpy, which --help does not

    contrast = Contrast(name, _pairs_in(table, columns), provenance)
    if not provenance.get(SHIFTS_ARE_MEANT):
        check_in_step({"side a": contrast.texts_a, "side b": contrast.texts_b}, table.where)
    return contrast


def _is_empty(cell: Any) -> bool:
    return isinstance(cell, str) and not cell  # a DataFrame's cell can be an array, which `==` does not settle


def _other_columns(table: Table, sides: Sequence[int]) -> Iterator[dict[str, Any]]:
    """Each row's filled cells that are no side and no label, under names that no two share."""
    reserved = {*sides, *map(table.find, LABELS)}
    taken, names = {column_key(name) for name in ("", *SIDES, *LABELS)}, {}
    for column, name in enumerate(table.names):
        if column not in reserved:
            names[column] = name if column_key(name) not in taken else f"{name} (column {column + 1})".strip()
            taken.add(column_key(name))
    for row in range(len(table.rows)):
        yield (
            {names[column]: cell for column, cell in table.cells(row) if column in names and not _is_empty(cell)}
            if names
            else {}
        )


def _side_names(table: Table, column: int, labels: dict[str, list[str]], order: int) -> list[str]:
    """`lang_a` names the column `text_a`, whichever side that is taken for. Other columns name themselves."""
    languages, named_sides = [labels["lang_a"], labels["lang_b"]], list(map(table.find, SIDES))
    if column in named_sides:
        return languages[named_sides.index(column)]
    if named_sides == [None, None] and any(languages[order]):
        return languages[order]
    return ["" if table.title(column).isdigit() else table.title(column)] * len(table.rows)


def _pairs_in(table: Table, columns: Sequence[str] | None = None) -> list[Pair]:
    sides = side_columns(table, columns)
    labels = {name: [""] * len(table.rows) if table.find(name) in sides else table.labels(name) for name in LABELS}
    labels["lang_a"], labels["lang_b"] = [_side_names(table, side, labels, order) for order, side in enumerate(sides)]
    unnamed = f"{table.unit}-{{}}" if any(labels["id"]) else None
    labels["id"] = [
        given or (unnamed.format(table.places[n]) if unnamed else str(n)) for n, given in enumerate(labels["id"])
    ]
    seen: dict[str, int] = {}
    for row, pair_id in enumerate(labels["id"]):
        if seen.setdefault(pair_id, row) != row:
            first = table.places[seen[pair_id]]
            raise DialocError(f"{table.where(row)}: the id {pair_id!r} is also on {table.unit} {first}.")
    rows = zip(*map(table.texts, sides), *labels.values(), _other_columns(table, sides), strict=True)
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
    return contrast_in(table, _UNNAMED, {})
