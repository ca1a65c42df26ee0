"""How the sides of a pair differ: the first word in which they do, and the changes of letters."""

import unicodedata
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import accumulate, groupby
from os.path import commonprefix

import regex
from rapidfuzz.distance import Levenshtein

from dialoc.contrasts.text import INVISIBLE, Span, is_word, pieces

Edit = frozenset[str]  # letters, and those that stand for them on the other side
_CAPITAL: Edit = frozenset("Aa")
_NO_LETTER = regex.compile(rf"[^\p{{L}}\p{{M}}\p{{N}}]|[ʼ{INVISIBLE}]")


def _letters(text: str) -> str:
    """Not case-folded, since `ß` against `ss` is a spelling."""
    return _NO_LETTER.sub("", unicodedata.normalize("NFC", text)).lower()


def first_differing_words(text_a: str, text_b: str) -> tuple[Span, Span] | None:
    """Where they stand. None if the sides first differ in a mark, a space or case alone."""
    texts = text_a, text_b
    spans = [pieces(text) for text in texts]
    a, b = ([text[slice(*span)] for span in of_text] for text, of_text in zip(texts, spans, strict=True))
    same = len(commonprefix([a, b]))
    if same == min(len(a), len(b)) or not (is_word(a[same]) and is_word(b[same])):
        return None
    span_a, span_b = spans[0][same], spans[1][same]
    if text_a[: span_a[0]] != text_b[: span_b[0]]:
        return None
    # As in `any more` and `anymore`: the other word is this one, or this one joined to the next.
    joined_a, joined_b = (list(accumulate(map(_letters, side[same:]))) for side in (a, b))
    return None if joined_a[0] in joined_b or joined_b[0] in joined_a else (span_a, span_b)


def _letter_edits(first: str, second: str) -> Iterator[Edit]:
    if first[:1].isupper() != second[:1].isupper():
        yield _CAPITAL
    first, second = sorted([first.lower(), second.lower()])
    for is_equal, together in groupby(Levenshtein.opcodes(first, second), lambda step: step.tag == "equal"):
        if is_equal:
            continue
        steps = list(together)
        start = steps[0].src_start
        old, new = first[start : steps[-1].src_end], second[steps[0].dest_start : steps[-1].dest_end]
        before = "" if old and new else first[:start][-1:]
        yield frozenset([before + old, before + new])


def edits_between(text_a: str, text_b: str) -> frozenset[Edit]:
    """Such as `z` to `s`. Added letters go with the one before them, as in `o` to `ou`. An edit has no direction."""
    first, second = sorted([text[slice(*span)] for span in pieces(text)] for text in (text_a, text_b))
    found: set[Edit] = set()
    for tag, start, end, other_start, other_end in SequenceMatcher(None, first, second, autojunk=False).get_opcodes():
        if tag != "replace":
            continue
        old, new = first[start:end], second[other_start:other_end]
        found.update(_letter_edits(" ".join(old), " ".join(new)))
        if len(old) == len(new):
            found.update(*map(_letter_edits, old, new))
    return frozenset(found)
