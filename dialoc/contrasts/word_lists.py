"""A user's list of the words that differ between two varieties."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from dialoc.contrasts.pairs import as_pair
from dialoc.contrasts.readers.columns import SIDES, first_two_of_text
from dialoc.contrasts.readers.memory import refusing_for_size
from dialoc.contrasts.readers.tables import read_table
from dialoc.contrasts.text import words
from dialoc.errors import DialocError

_BETWEEN_FORMS = re.compile("[,;/،，、]")
_LONGEST_ENTRY = 6  # words


class WordList(NamedTuple):
    """Each variety's words and phrases."""

    first: Sequence[str]
    second: Sequence[str]


Words: TypeAlias = WordList | str | Path | Iterable[Sequence[str]]


def _forms(cells: Iterable[str], name: object) -> tuple[str, ...]:
    """A cell may list several."""
    forms = tuple(form.strip() for cell in cells for form in _BETWEEN_FORMS.split(cell) if form.strip())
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
