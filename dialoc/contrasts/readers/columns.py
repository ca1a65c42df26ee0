"""Which columns of a table hold the varieties."""

import logging
import re
from collections.abc import Sequence
from itertools import permutations
from statistics import median

from dialoc.contrasts.readers.headers import has_letters
from dialoc.contrasts.readers.names import column_key, names_remarks
from dialoc.contrasts.readers.table import Table, shown
from dialoc.contrasts.text import ends_sentence, words
from dialoc.errors import DialocError

log = logging.getLogger(__name__)

SIDES = ("text_a", "text_b")
LABELS = ("id", "lang_a", "lang_b", "source", "document")
TEXT_NAMES = ("text", "sentence", "premise", "prompt", "question")
_SAMPLE_ROWS, _MEASURED_ROWS = 1000, 50
_SENTENCE_WORDS = 3
_KEY = re.compile(r"[!-~]*(\d|/[!-~]*)|[\da-f-]{8,}")
_OF_A_TASK = re.compile(r"(answer|label|choice|option)\d*[ab]?")

Samples = dict[int, list[str]]  # by column, some of its filled cells


def _text_samples(table: Table) -> Samples:
    samples = {}
    for column in range(len(table.names)):
        cells = [cell for cell in table.column(column, _SAMPLE_ROWS) if cell not in (None, "")]
        texts = [cell for cell in cells if isinstance(cell, str)]
        worded = sum(map(has_letters, texts))
        if worded and 3 * worded >= len(cells):
            samples[column] = texts
    return samples


def _are_keys(cells: Sequence[str]) -> bool:
    """Such as p12, a hash or an address. Words in Arabizi have digits too."""
    return all(map(_KEY.fullmatch, cells))


def _length(cells: Sequence[str]) -> float:
    return median(len(words(cell)) for cell in cells[:_MEASURED_ROWS])


def _vary(cells: Sequence[str]) -> bool:
    return len(cells) == 1 or len(set(cells)) > max(1, len(cells) // 5)


def _like_sentences(samples: Samples) -> set[int]:
    """The columns whose cells vary, and have at least half the words of the longest column's."""
    lengths = {column: _length(cells) for column, cells in samples.items() if _vary(cells) and not _are_keys(cells)}
    return {column for column, length in lengths.items() if 2 * length >= max(lengths.values())}


def _are_punctuated(cells: Sequence[str]) -> bool:
    return 2 * sum(map(ends_sentence, cells)) > len(cells)


def _is_label(column: int, samples: Samples, unlabelled: Sequence[int]) -> bool:
    """Of a column with a label's name. That name does not make a column of sentences a label."""
    if column not in _like_sentences(samples):
        return True
    if len(unlabelled) < 2:
        return False
    titles = not _are_punctuated(samples[column]) and all(_are_punctuated(samples[other]) for other in unlabelled)
    return titles or (_length(samples[column]) < _SENTENCE_WORDS and column > unlabelled[1])


def _candidates(table: Table) -> Samples:
    """The columns of text, without labels and keys."""
    texts = _text_samples(table)
    labels = {column_key(name) for name in LABELS if name != "source" or table.find("target") is None}
    unlabelled = [column for column in texts if column_key(table.names[column]) not in labels]
    samples = {n: cells for n, cells in texts.items() if n in unlabelled or not _is_label(n, texts, unlabelled)}
    worded = {column: cells for column, cells in samples.items() if not _are_keys(cells)}
    return worded if len(worded) >= 2 else samples


def _are_tags(cells: Sequence[str]) -> bool:
    """A few single words that come again, such as yes and no."""
    return _length(cells) < 2 and 3 * len(set(filter(has_letters, cells))) <= 2 * len(cells)


def _without_asides(table: Table, samples: Samples) -> Samples:
    """Leaves out answers, remarks and tags, where that clearly leaves two sides.

    A `source` that holds text may be a side or a citation, so beside one nothing is left out.
    """
    if len(samples) <= 2 or table.find("source") in samples:
        return samples
    asked = {n: cells for n, cells in samples.items() if not _OF_A_TASK.fullmatch(column_key(table.names[n]))}
    if len(asked) == 2 and all(_length(cells) >= _SENTENCE_WORDS for cells in asked.values()):
        return asked
    longest = max(map(len, samples.values()))
    full = {column for column in _like_sentences(samples) if len(samples[column]) == longest}  # comments can be a side
    kept = {n: cells for n, cells in samples.items() if n in full or not names_remarks(table.names[n])}
    if len(kept) > 2:
        kept = {column: cells for column, cells in kept.items() if not _are_tags(cells)}
        if any(_length(cells) < _SENTENCE_WORDS for cells in kept.values()):
            return samples
    return kept if len(kept) == len(_like_sentences(kept)) == 2 else samples


def _described(table: Table) -> str:
    if hint := table.path_hint():
        return hint.strip()
    first = [cells[0] or "" for cells in (table.column(column, 1) for column in range(len(table.names)))]
    return f"Its columns are: {', '.join(table.names[:40])}. Its first row reads [{shown(first)}]."


def _check_not_labelled(table: Table, sides: Sequence[int]) -> None:
    samples = _text_samples(table)
    for sentences, labels in permutations(sides):
        cells, is_named = samples[labels], _OF_A_TASK.fullmatch(column_key(table.names[labels]))
        is_short = _length(cells) < _SENTENCE_WORDS
        are_few = (2 if is_short else 4) * len(set(cells)) <= len(set(samples[sentences])) and not _are_punctuated(
            cells
        )
        if (are_few or (is_named and is_short)) and _length(samples[sentences]) >= _SENTENCE_WORDS:
            raise DialocError(
                f"{table.path} holds labelled sentences, and not pairs: {table.names[labels]!r} has values such as "
                f"[{shown(list(dict.fromkeys(cells))[:3])}]. Put the two versions of each sentence in one row. "
                "If these are two versions, call the columns text_a and text_b."
            )


def text_column(table: Table) -> int:
    """Of one side's own table: the column with a text's name, or else the only one of sentences."""
    samples = _candidates(table)
    for name in TEXT_NAMES:
        if (column := table.find(name)) in samples and (name != "question" or not _are_tags(samples[column])):
            return column
    if len(found := _like_sentences(samples)) != 1:
        raise DialocError(f"{table.path}: which column holds the text? {_described(table)} Name it with --text.")
    return found.pop()


def side_columns(table: Table, chosen: Sequence[str] | None) -> list[int]:
    if chosen is None and all(table.find(side) is None for side in SIDES):
        found = list(_without_asides(table, _candidates(table)))
        remarks = [table.names[column] for column in found if names_remarks(table.names[column])]
        if len(found) != 2 or len(remarks) == 1:
            problem = f"has {len(found)}" if len(found) != 2 else f"{remarks[0]!r} seems to hold remarks"
            raise DialocError(
                f"{table.path} needs two columns of text, and {problem}. {_described(table)} Choose the "
                "sides with `dialoc contrasts import FILE --columns A B`, or call them text_a and text_b."
                + " If all are varieties, `dialoc gap` and `dialoc study` take the file as --corpus."
                * (len(found) > 2)
            )
        _check_not_labelled(table, found)
        log.info("%s: side a is column %r, side b is %r.", table.path.name, *(table.names[n] for n in found))
        return found
    if chosen is None and (absent := [side for side in SIDES if table.find(side) is None]):
        raise DialocError(f"{table.where(0)}: {absent[0]!r} is missing.")
    found = [table.index(name) for name in chosen or SIDES]
    if len(found) != 2 or found[0] == found[1]:
        raise DialocError(f"A contrast needs two different columns, not {chosen}.")
    return found


def first_two_of_text(table: Table) -> list[int]:
    """For a word list, whose further columns may hold anything. Columns called text_a and text_b go first."""
    if all(table.find(side) is not None for side in SIDES):
        return list(map(table.index, SIDES))
    samples = _candidates(table)
    found = [column for column in samples if not _are_tags(samples[column])]
    found = found if len(found) >= 2 else list(samples)
    if len(found) < 2:
        raise DialocError(f"{table.path} needs a column of words for each side. {_described(table)}")
    return found[:2]


def variety_columns(table: Table) -> list[int]:
    """Of a corpus whose varieties were not named: every column of text, if all are alike."""
    samples = _candidates(table)
    if len(samples) < 2:
        raise DialocError(f"{table.path} needs a column of text for each of two or more varieties.{table.path_hint()}")
    alike = _like_sentences(samples) if len(samples) > 2 else set(samples)
    for column in samples:
        if column not in alike or names_remarks(table.names[column]):
            raise DialocError(
                f"{table.path}: is the column {table.names[column]!r} a variety? {_described(table)} "
                "Name the varieties' columns with --varieties."
            )
    varieties, others = (
        [name for n, name in enumerate(table.names) if (n in samples) == kept] for kept in (True, False)
    )
    left_out = f" The other columns ({', '.join(others)}) are not." if any(others) else ""
    log.info("%s: the varieties are %s.%s", table.path.name, ", ".join(varieties), left_out)
    return list(samples)
