"""A user's list of the words that differ between two varieties."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from dialoc.contrasts.pairs import Contrast, as_pair
from dialoc.contrasts.provenance import read_provenance
from dialoc.contrasts.readers.columns import SIDES, first_two_of_text
from dialoc.contrasts.readers.memory import refusing_for_size
from dialoc.contrasts.readers.tables import read_table
from dialoc.contrasts.reading import SHIFTS_ARE_MEANT, contrast_in
from dialoc.contrasts.text import words
from dialoc.errors import DialocError

_BETWEEN_FORMS = re.compile("[,;/،，、]")
_LONGEST_ENTRY = 6  # words


class WordList(NamedTuple):
    """Each variety's words and phrases."""

    first: Sequence[str]
    second: Sequence[str]


Words: TypeAlias = WordList | str | Path | Iterable[Sequence[str]]


def forms_in(cell: str) -> list[str]:
    """A cell may list several."""
    return [form.strip() for form in _BETWEEN_FORMS.split(cell) if form.strip()]


def _forms(cells: Iterable[str], name: object) -> tuple[str, ...]:
    forms = tuple(form for cell in cells for form in forms_in(cell))
    if long := next((form for form in forms if len(words(form)) > _LONGEST_ENTRY), None):
        raise DialocError(f"{name} must list words or short phrases, and holds {long[:80]!r}.")
    return forms


def as_word_list(given: Words) -> WordList:
    """From a file, whose first two columns of text are read; or from pairs of words."""
    if isinstance(given, WordList):
        return given
    if isinstance(given, str | Path):
        path = Path(given).expanduser()
        with refusing_for_size(path):
            table = read_table(path, SIDES, header_if_unclear=False)  # as a pair of words, a header does no harm
        return WordList(*(_forms(table.texts(column), path) for column in first_two_of_text(table)))
    rows = given.itertuples(index=False) if hasattr(given, "itertuples") else given
    pairs = [as_pair(row[:2] if isinstance(row, tuple) else row) for row in rows]
    first, second = [pair.text_a for pair in pairs], [pair.text_b for pair in pairs]
    return WordList(_forms(first, "The word list"), _forms(second, "The word list"))


def load_word_pairs(path: Path, columns: Sequence[str] | None, header: bool | None) -> Contrast:
    """With its rows' other columns, so here it matters whether the first row names them."""
    with refusing_for_size(path):
        table = read_table(path, columns or SIDES, header=header)
    sides = list(map(table.index, columns)) if columns else first_two_of_text(table)
    for column in sides:
        _forms(table.texts(column), path)
    provenance = read_provenance(path) | {SHIFTS_ARE_MEANT: True}  # a sorted list's neighbours look alike
    return contrast_in(table, path.stem, provenance, [table.names[column] or str(column + 1) for column in sides])
