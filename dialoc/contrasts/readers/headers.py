"""Where a table starts, and whether its first row is a header.

A wrong guess loses a pair or adds one. So a row that no rule settles is put to the user.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from statistics import median

from rapidfuzz.distance import Levenshtein

from dialoc.contrasts.edits import edits_between
from dialoc.contrasts.readers.grids import Row
from dialoc.contrasts.readers.names import COLUMN_WORDS, column_key, language_names, name_words, reads_as_name
from dialoc.contrasts.text import ends_sentence, words

_TITLE_ROWS = 30
_COMPARED_ROWS, _COMPARED_COLUMNS, _COMPARED_CHARACTERS = 200, 50, 300
_PHRASE_WORDS, _LONGEST_NAME_WORDS = 3, 9
_ALIKE = 0.6
_NUMBER = re.compile(r"[-+]?\d[\d.,]*%?")
_QUESTION_MARKS = ("?", "？", "؟")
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
    counts = Counter(part for of_cell in sets for part in of_cell)
    own_share, *shares = (sum(counts[part] > 1 for part in of_cell) / max(len(of_cell), 1) for of_cell in sets)
    return not shares or own_share >= median(shares) / 3


def _over_numbers(cells: Sequence[Cell]) -> list[str]:
    return [cell for cell, column in cells if column and all(map(_NUMBER.fullmatch, column))]


def _names_its_columns(cells: Sequence[Cell]) -> bool:
    """A word above numbers, numbers above words, or two names of languages or of kinds of column."""
    labels = [cell for cell in _over_numbers(cells) if has_letters(cell) and cell.lower() not in _NO_VALUE]
    if any(not any(map(str.isdigit, cell)) for cell in labels):
        return True
    if not any(has_letters(cell) for cell, _ in cells):
        return True
    return len({cell for cell, column in cells if cell not in column and reads_as_name(cell.removesuffix(":"))}) >= 2


def _are_capitals_above_words(texts: Sequence[Cell]) -> bool:
    lower_below = all(len(column) > 1 and all(map(str.islower, column)) for _, column in texts)
    return len(texts) > 1 and lower_below and all(cell[0].isupper() and _is_one_word(cell) for cell, _ in texts)


def _is_above_tags(cell: str, column: Sequence[str]) -> bool:
    return cell not in column and 2 * len(set(column)) <= len(column)


def _are_two_spellings(texts: Sequence[Cell]) -> bool:
    """As harbor and harbour are, above other single words."""
    if len(texts) != 2 or not all(column and all(map(_is_one_word, [cell, *column])) for cell, column in texts):
        return False
    (first, _), (second, _) = texts
    is_plain = (
        (first + second).isalpha()
        and first[1:].islower()
        and second[1:].islower()
        and not any(map(reads_as_name, (first, second)))
    )
    return is_plain and first != second and Levenshtein.normalized_similarity(first, second) >= _ALIKE


def _shares_an_edit(texts: Sequence[Cell]) -> bool:
    """With a row below. `north` and `south` are alike too."""
    (first, below_first), (second, below_second) = texts
    return any(edits_between(first, second) & edits for edits in map(edits_between, below_first, below_second))


def _has_two_statements(row: Sequence[str]) -> bool:
    stopped = [cell for cell in row[:_COMPARED_COLUMNS] if ends_sentence(cell) and not cell.endswith(_QUESTION_MARKS)]
    return sum(len(words(cell)) > 1 for cell in stopped) >= 2


def _words_in(column: Sequence[str], left_out: str) -> set[str]:
    return {word for cell in column if cell != left_out for word in words(cell[:_COMPARED_CHARACTERS])}


def _are_words_above_sentences(texts: Sequence[Cell], below: Sequence[Sequence[str]]) -> bool:
    if len({cell for cell, _ in texts}) < 2 or not all(_is_one_word(cell) for cell, _ in texts):
        return False
    in_row = [cell for cell, _ in texts]
    others = [worded for row in below if (worded := list(filter(has_letters, row))) and worded != in_row]
    if not others or any(len(row) > 1 and all(map(_is_one_word, row)) for row in others):
        return False
    return not all(set(words(cell)) <= _words_in(column, cell) for cell, column in texts)


def _is_a_pair(texts: Sequence[Cell], repeated: bool) -> bool:
    """Two sentences, or two phrases of the kind that stand below them."""
    possible = [(cell, column) for cell, column in texts if ends_sentence(cell) or _is_phrase(cell)]
    full = sorted(possible, key=lambda both: -len(words(both[0])))[:2]  # the others are labels
    if len(full) < 2:
        return False
    endings = [cell for cell, _ in full if ends_sentence(cell)]
    if not all(cell.endswith(_QUESTION_MARKS) for cell in endings):
        return True
    # A long header speaks of its column, also when it is a form's question.
    used = [set(name_words(cell)) for cell, _ in full]
    topics = [frozenset((of_cell & COLUMN_WORDS) | (of_cell & language_names())) for of_cell in used]
    if len(set(filter(None, topics))) >= 2:
        return False
    if endings:
        return True
    if sum(bool(of_cell & COLUMN_WORDS) for of_cell in used) >= 2:
        return False
    if min(len(of_cell) for of_cell in used) > _LONGEST_NAME_WORDS:
        return True
    unpunctuated = any(not column or not all(map(ends_sentence, column)) for _, column in full)
    return (repeated or unpunctuated) and all(
        _is_at_home(*cell, parts) for cell in full for parts in (words, str.lower)
    )


def _cells(row: Sequence[str], below: Sequence[Sequence[str]]) -> list[Cell]:
    others = [cells for cells in below if cells != row] or below  # joined files repeat their header

    def column(number: int) -> list[str]:
        return [cells[number] for cells in others if number < len(cells) and cells[number]]

    return [(cell, column(number)) for number, cell in enumerate(row[:_COMPARED_COLUMNS])]


def is_header(row: Sequence[str], below: Sequence[Sequence[str]]) -> bool | None:
    """True for a header, False for a pair, and None where the table does not show which."""
    if _has_two_statements(row):
        return False
    cells = _cells(row, below)
    texts = [(cell, column) for cell, column in cells if has_letters(cell)]
    if _names_its_columns(cells):
        return True
    if _are_two_spellings(texts):
        return False if texts[0][0].islower() and _shares_an_edit(texts) else None
    if _are_capitals_above_words(texts):
        return True
    first_is = _over_numbers(cells[:1])
    if any(map(_NUMBER.fullmatch, first_is)) or _is_a_pair(texts, repeated=row in below):
        return False
    like_names = _are_words_above_sentences(texts, below)
    if any(map(_NUMBER.fullmatch, _over_numbers(cells))):
        return None if like_names else False  # the number may be a year that names its column
    # Without a name among them, single words may be a first pair.
    has_a_name = any(reads_as_name(cell) or "_" in cell or _is_above_tags(cell, column) for cell, column in texts)
    return True if (like_names and has_a_name) or first_is == [""] else None  # an index often has no name


def _is_note(cells: Sequence[str]) -> bool:
    """Such as "Saved:" and a date."""
    key, value, *more = filter(None, cells)
    plain = not (more or value.endswith(":") or ends_sentence(value) or (has_letters(value) and _is_phrase(value)))
    return plain and key.endswith(":") and len(words(key)) == 1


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
    gaps = [after[0] > before[0] + 1 for before, after in pairwise(rows[: len(top)])]
    double_spaced = len(gaps) > 2 and all(gaps)
    # A row of several cells is a title only if it looks like one, and a header follows.
    for previous, number in pairwise(wide):
        set_apart = rows[number][0] > rows[previous][0] + 1 and not double_spaced
        narrow = filled[previous] < (usual - 1 if verdict else usual)
        if _has_two_statements(top[previous]) or not (set_apart or narrow or top[previous][0].endswith(":")):
            break
        below = top[number + 1 :]
        if top[number] == top[start] or not is_header(top[number], below):
            continue
        may_be_title = verdict or previous == wide[0]  # one row of prose can be a title, and two are pairs
        if verdict is None or (may_be_title and _names_its_columns(_cells(top[number], below))):
            start, verdict = number, True
    return start, verdict
