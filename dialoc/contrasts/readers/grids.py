"""From a CSV, TSV or xlsx file to rows of cells."""

import csv
import logging
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, Literal

from python_calamine import CalamineError, CalamineWorkbook

from dialoc import files
from dialoc.contrasts.readers.names import reads_as_name
from dialoc.contrasts.readers.table import shown
from dialoc.errors import DialocError, check_choice, first_line

log = logging.getLogger(__name__)

Row = tuple[int, list[str]]  # the line that it starts on, and its cells
Quotes = Literal["auto", "csv", "literal"]

_DELIMITERS = "\t;,|"
_SAMPLE_ROWS = 200


def _lines(text: str) -> Iterator[str]:
    """A stray carriage return would end the row, so it goes through the parser as NUL, which no text holds."""
    return (line.replace("\r", "\0") + "\n" for line in files.each_line(text))


def _parse(text: str, delimiter: str, quoted: bool, path: Path) -> list[Row]:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(_lines(text), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)
    has_strays = text.count("\r") > text.count("\r\n")
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append((line, [cell.replace("\0", "\n") for cell in cells] if has_strays else cells))
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise DialocError(
                f"{path}, line {line}: a cell is over the limit of {csv.field_size_limit():,} characters. "
                "Is a quote left open?"
            ) from None
        raise DialocError(
            f"{path}, line {line}: a quoted cell is not closed properly ({error}). Double each quote inside "
            "it, or if quotes are plain text in this file, run `dialoc contrasts import` on it with --quotes literal."
        ) from None
    return rows


def _delimiter(text: str, path: Path) -> str:
    """The delimiter that gives the most rows the same number of cells. Sentences are full of commas, so a
    comma wins only where it does better than a tab or a semicolon."""
    sample = text[: csv.field_size_limit()]

    def score(delimiter: str) -> int:
        quoting: Any = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
        reader = csv.reader(_lines(sample), delimiter=delimiter, quoting=quoting, skipinitialspace=True)
        widths = Counter(len(cells) for cells in islice(reader, _SAMPLE_ROWS) if len(cells) > 1)
        return max(widths.values(), default=0)

    if path.suffix.lower() == ".tsv" and "\t" in sample:
        return "\t"
    return max(_DELIMITERS, key=score)


def _tab_separated(text: str, path: Path) -> list[Row]:
    """Spreadsheets quote tab-separated cells and corpora do not, so the file must show which it is."""
    literal = _parse(text, "\t", False, path)
    opening = [(line, cell) for line, cells in literal for cell in cells if cell.startswith('"')]
    if not opening:
        return literal
    try:
        quoted = _parse(text, "\t", True, path)
    except DialocError:
        return literal
    rectangular = len({len(cells) for _, cells in literal if len(cells) > 1}) == 1
    if len(quoted) < len(literal):
        inside = {line for line, _ in literal} - {line for line, _ in quoted}
        whole_rows = all(len(cells) > 1 for line, cells in literal if {line, line + 1} & inside)
        return literal if rectangular and whole_rows else quoted
    bare = [cell for _, cells in literal for cell in cells if cell and not cell.startswith('"')]
    if not rectangular or any('""' in cell for _, cell in opening):
        return quoted
    if any('"' in cell for cell in bare):  # a writer that quotes would have quoted these
        return literal
    every_text_is_quoted = not any(character.isalpha() for cell in bare for character in cell)
    commas_are_quoted = all("," in cell for _, cell in opening) and not any("," in cell for cell in bare)
    if every_text_is_quoted or commas_are_quoted:
        return quoted
    line, cell = opening[0]
    raise DialocError(
        f"{path}, line {line}: are the quotes around {cell} part of the text? "
        "Run `dialoc contrasts import` on the file with --quotes literal if so, and with --quotes csv if not."
    )


def _is_comment(line: str) -> bool:
    """A hashtag is none, and nor is a pair of Markdown headings."""
    return bool(re.match(r"#+( |$)", line)) and not re.search(rf"[{_DELIMITERS}] *#", line)


def _without_opening_comments(text: str) -> tuple[str, bool]:
    """They become empty lines, so that the others keep their numbers. The last may be the header."""
    opening = list(takewhile(lambda line: _is_comment(line) or not line.strip(), files.each_line(text)))
    if not any(map(str.strip, opening)):
        return text, False
    lines, last = files.split_lines(text), opening[-1].lstrip("# ")
    names, following = (re.split(f"[{_DELIMITERS}]", line) for line in (last, "".join(lines[len(opening) :][:1])))
    are_names = [sum(reads_as_name(cell.strip()) for cell in cells) >= 2 for cells in (names, following)]
    is_header = are_names == [True, False] and not any(" " in name.strip() for name in names)
    lines[: len(opening)] = [""] * (len(opening) - 1) + [last * is_header]
    return "\n".join(lines), True


def delimited_rows(path: Path, quotes: Quotes) -> list[Row]:
    check_choice("quotes", quotes, ("auto", "csv", "literal"))
    text, has_comments = _without_opening_comments(files.read_text(path))
    if hint := re.match(r'"?sep=(.)"?(?=[\r\n])', text):  # Excel's way to name the delimiter
        delimiter, text = hint[1], text[hint.end() :]
    else:
        delimiter = _delimiter(text, path)
    is_unsettled = delimiter == "\t" and quotes == "auto"
    rows = _tab_separated(text, path) if is_unsettled else _parse(text, delimiter, quotes != "literal", path)
    if not has_comments:
        return rows
    later = [line for line, cells in rows if _is_comment(delimiter.join(cells))]
    named = f", and so are lines [{shown(later)}]" * bool(later)
    log.info("%s: the opening lines that begin with # are comments%s.", path, named)
    return [row for row in rows if not _is_comment(delimiter.join(row[1]))]


def _cell_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def sheet_rows(path: Path, sheet: str | None) -> list[Row]:
    files.check_input(path)
    try:
        with zipfile.ZipFile(path) as archive:
            files.check_size(f"{path}, unpacked,", sum(member.file_size for member in archive.infolist()))
        book = CalamineWorkbook.from_path(path)
        if sheet is not None:
            check_choice("sheet", sheet, book.sheet_names)
        names = book.sheet_names if sheet is None else [sheet]
        grids = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in names}
    except (zipfile.BadZipFile, CalamineError) as error:
        raise DialocError(f"{path} is not a readable xlsx workbook ({first_line(error)}).") from None
    tables = [name for name, grid in grids.items() if any(len(row) - row.count("") > 1 for row in grid)]
    if len(tables) > 1:
        raise DialocError(
            f"{path} has tables on several sheets ({', '.join(tables)}). "
            "Run `dialoc contrasts import` on it with --sheet."
        )
    grid = grids[tables[0]] if tables else max(grids.values(), key=len, default=[])
    return [(line, [_cell_text(value) for value in row]) for line, row in enumerate(grid, 1)]
