"""Where a table starts, and whether its first row is a header.

A wrong guess loses a pair or adds one. So a row that no rule settles is put to the user.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from statistics import median

from dialoc.contrasts.readers.grids import Row
from dialoc.contrasts.readers.names import COLUMN_WORDS, column_key, language_names, name_words, reads_as_name
from dialoc.contrasts.text import ends_sentence, words

_TITLE_ROWS = 30
_COMPARED_ROWS, _COMPARED_COLUMNS, _COMPARED_CHARACTERS = 200, 50, 300
_PHRASE_WORDS, _LONGEST_NAME_WORDS = 3, 9
_NUMBER = re.compile(r"[-+]?\d[\d.,]*%?")
_NO_VALUE = {"na", "n/a", "nan", "null", "none"}

Cell = tuple[str, list[str]]  # a cell of the row in question, and the filled cells below it


def has_letters(cell: str) -> bool:
    return any(map(str.isalpha, cell))


def _is_phrase(cell: str) -> bool:
    return len(words(cell)) >= _PHRASE_WORDS


def _is_one_word(cell: str) -> bool:
    """By its spaces too, so that a name such as text-nb is one."""
    return not ends_sentence(cell) and (len(words(cell)) == 1 or (cell.isascii() and " " not in cell))


def _is_at_home(cell: str, column: Sequence[str], parts: Callable[[str], Iterable[str]]) -> bool:
    """Whether the cell's words or letters come again in its column, at least a third as much as other cells' do."""
    sets = [set(parts(text[:_COMPARED_CHARACTERS])) for text in (cell, *column)]
    counts = Counter(part for own in sets for part in own)
    own_share, *shares = (sum(counts[part] > 1 for part in own) / max(len(own), 1) for own in sets)
    return not shares or own_share >= median(shares) / 3


def _over_numbers(cells: Sequence[Cell]) -> list[str]:
    return [cell for cell, column in cells if column and all(map(_NUMBER.fullmatch, column))]


def _names_its_columns(cells: Sequence[Cell]) -> bool:
    """A word above numbers, numbers above words, or two names of languages or of kinds of column."""
    labels = [cell for cell in _over_numbers(cells) if cell and cell.lower() not in _NO_VALUE]
    if any(not any(map(str.isdigit, cell)) for cell in labels):
        return True
    if not any(has_letters(cell) for cell, _ in cells):
        return True
    return len({cell for cell, _ in cells if reads_as_name(cell.removesuffix(":"))}) >= 2


def _words_in(column: Sequence[str], left_out: str) -> set[str]:
    return {word for cell in column if cell != left_out for word in words(cell[:_COMPARED_CHARACTERS])}


def _are_words_above_sentences(texts: Sequence[Cell], below: Sequence[Sequence[str]]) -> bool:
    if len({cell for cell, _ in texts}) < 2 or not all(_is_one_word(cell) for cell, _ in texts):
        return False
    own = [cell for cell, _ in texts]
    others = [worded for row in below if (worded := list(filter(has_letters, row))) and worded != own]
    if not others or any(len(row) > 1 and all(map(_is_one_word, row)) for row in others):
        return False
    return not all(set(words(cell)) <= _words_in(column, cell) for cell, column in texts)


def _is_a_pair(texts: Sequence[Cell]) -> bool:
    """Two sentences, or two phrases of the kind that stand below them."""
    possible = [(cell, column) for cell, column in texts if ends_sentence(cell) or _is_phrase(cell)]
    full = sorted(possible, key=lambda own: -len(words(own[0])))[:2]  # the others are labels
    if len(full) < 2:
        return False
    endings = [cell for cell, _ in full if ends_sentence(cell)]
    if not all(cell.endswith(("?", "？", "؟")) for cell in endings):
        return True
    # A long header speaks of its column, also when it is a form's question.
    used = [set(name_words(cell)) for cell, _ in full]
    topics = [frozenset((own & COLUMN_WORDS) | (own & language_names())) for own in used]
    if len(set(filter(None, topics))) >= 2:
        return False
    if endings:
        return True
    if sum(bool(own & COLUMN_WORDS) for own in used) >= 2:
        return False
    if min(len(own) for own in used) > _LONGEST_NAME_WORDS:
        return True
    unpunctuated = any(not column or not all(map(ends_sentence, column)) for _, column in full)
    return unpunctuated and all(_is_at_home(*cell, parts) for cell in full for parts in (words, str.lower))


def _cells(row: Sequence[str], below: Sequence[Sequence[str]]) -> list[Cell]:
    def column(number: int) -> list[str]:
        return [cells[number] for cells in below if number < len(cells) and cells[number]]

    return [(cell, column(number)) for number, cell in enumerate(row[:_COMPARED_COLUMNS])]


def is_header(row: Sequence[str], below: Sequence[Sequence[str]]) -> bool | None:
    """True for a header, False for a pair, and None where the table does not show which."""
    cells = _cells(row, below)
    if _names_its_columns(cells):
        return True
    texts = [(cell, column) for cell, column in cells if has_letters(cell)]
    above_numbers = _over_numbers(cells)
    if any(map(_NUMBER.fullmatch, above_numbers)) or _is_a_pair(texts):
        return False
    unnamed_index = _over_numbers(cells[:1]) == [""]
    return True if unnamed_index or _are_words_above_sentences(texts, below) else None


def _is_note(cells: Sequence[str]) -> bool:
    """Such as "Saved:" and a date."""
    key, *values = filter(None, cells)
    short = key.endswith(":") and not _is_phrase(key)
    return short and not any(value.endswith(":") or ends_sentence(value) for value in values)


def find_start(rows: Sequence[Row], expected: Sequence[str]) -> tuple[int, bool | None]:
    """The table's first row below any title, and `is_header` of it. `expected` names columns that mark the header."""
    top = [cells for _, cells in rows[: _TITLE_ROWS + _COMPARED_ROWS]]
    if wanted := {column_key(name) for name in expected if not name.isdigit()}:
        for number, cells in enumerate(top[:_TITLE_ROWS]):
            if wanted <= set(map(column_key, cells)):
                return number, True
    filled = [sum(map(bool, cells)) for cells in top]
    wide = [number for number, count in enumerate(filled[:_TITLE_ROWS]) if count > 1 and not _is_note(top[number])]
    if not wide:
        return 0, True
    ((usual, _),) = Counter(filled[number] for number in wide).most_common(1)
    start, verdict = wide[0], is_header(top[wide[0]], top[wide[0] + 1 :])
    # A row of several cells is a title only if it is narrow or set apart, and a header follows.
    for previous, number in zip(wide, wide[1:], strict=False):
        set_apart = rows[number][0] > rows[previous][0] + 1
        if not (set_apart or filled[previous] < usual - 1):
            break
        if top[number] == top[start]:
            continue
        below = top[number + 1 :]
        if _names_its_columns(_cells(top[number], below)) or (verdict is not False and is_header(top[number], below)):
            start, verdict = number, True
    return start, verdict
