"""Finds where the two sides of a pair choose different forms of one word."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from os.path import commonprefix
from typing import Any, NamedTuple

import regex

from dialoc.causal.cases import Case
from dialoc.contrasts import Contrast, Pair
from dialoc.contrasts.text import Span, pieces
from dialoc.models.encoders import Encoder

_HAN = regex.compile(r"\p{Han}+")
_BEGINS_WITH_A_LETTER = regex.compile(r"['’]?\p{L}")


class DecisionPoint(NamedTuple):
    case: Case  # both sides, up to the first token in which the word's two forms differ
    word_a: str
    word_b: str


@dataclass(frozen=True)
class _Side:
    text: str
    ids: Any
    offsets: Sequence[Span]

    def word(self, span: Span) -> str:
        return self.text[slice(*span)]

    def is_word(self, span: Span) -> bool:
        return bool(_BEGINS_WITH_A_LETTER.match(self.word(span)))

    def han_characters(self, spans: Sequence[Span]) -> list[Span]:
        """Chinese words taken apart, for where the two sides' were cut in unlike places."""
        return [
            part
            for span in spans
            for part in ([(n, n + 1) for n in range(*span)] if _HAN.fullmatch(self.word(span)) else [span])
        ]

    def tokens_of(self, word: Span) -> range | None:
        """The word's tokens, with any space before it; None if one of them reaches into another word."""
        begin, end = len(self.text[: word[0]].rstrip()), word[1]
        inside = [n for n, (start, stop) in enumerate(self.offsets) if stop > begin and start < end]
        if not inside or self.offsets[inside[0]][0] < begin or self.offsets[inside[-1]][1] > end:
            return None
        return range(inside[0], inside[-1] + 1)


def _point(pair: Pair, a: _Side, b: _Side, word_a: Span, word_b: Span) -> DecisionPoint | str:
    span_a, span_b = a.tokens_of(word_a), b.tokens_of(word_b)
    if span_a is None or span_b is None:
        return "a token spans two words"
    if a.ids[: span_a.start] == b.ids[: span_b.start]:
        return "the text before it is the same"
    same = len(commonprefix([a.ids[span_a.start : span_a.stop], b.ids[span_b.start : span_b.stop]]))
    if same == min(len(span_a), len(span_b)):
        return "one form's tokens begin the other's"
    cut_a, cut_b = span_a.start + same, span_b.start + same
    if not (cut_a and cut_b):
        return "nothing comes before it"
    case = Case(a.ids[:cut_a], b.ids[:cut_b], (a.ids[cut_a],), (b.ids[cut_b],), pair=pair)
    return DecisionPoint(case, a.word(word_a), b.word(word_b))


def _differing(a: _Side, b: _Side) -> Iterator[tuple[list[Span], list[Span], bool]]:
    """The stretches between what both sides share, and whether each aligns one to one."""
    of_a, of_b = pieces(a.text), pieces(b.text)
    blocks = SequenceMatcher(None, list(map(a.word, of_a)), list(map(b.word, of_b)), autojunk=False).get_opcodes()
    # Sentences with no word in common can be equally long by chance.
    anchored = any(tag == "equal" and any(map(a.is_word, of_a[start:end])) for tag, start, end, _, _ in blocks)
    anchored = anchored or not set("".join(_HAN.findall(a.text))).isdisjoint(b.text)
    for tag, from_a, to_a, from_b, to_b in blocks:
        if tag == "equal":
            continue
        words_a, words_b = of_a[from_a:to_a], of_b[from_b:to_b]
        characters_a, characters_b = a.han_characters(words_a), b.han_characters(words_b)
        sizes_a, sizes_b = (
            [len(side.han_characters([span])) for span in spans] for side, spans in [(a, words_a), (b, words_b)]
        )
        if sizes_a != sizes_b and len(characters_a) == len(characters_b):
            words_a, words_b = characters_a, characters_b
        yield words_a, words_b, anchored and len(words_a) == len(words_b)


def decision_points(encoder: Encoder, contrast: Contrast) -> tuple[list[DecisionPoint], dict[str, int]]:
    """The points, and how many differing words gave none, by reason.

    Words are aligned one to one between words that both sides share. Marks of punctuation count for the
    alignment, but are no decision.
    """
    points = []
    passed: Counter[str] = Counter()
    for pair in contrast:
        a, b = (_Side(text, *encoder.with_offsets(text)) for text in (pair.text_a, pair.text_b))
        for words_a, words_b, aligned in _differing(a, b):
            if not aligned:
                passed["the words do not align one to one"] += max(len(words_a), len(words_b))
                continue
            for word_a, word_b in zip(words_a, words_b, strict=True):
                if a.is_word(word_a) and b.is_word(word_b) and a.word(word_a) != b.word(word_b):
                    found = _point(pair, a, b, word_a, word_b)
                    if isinstance(found, str):
                        passed[found] += 1
                    else:
                        points.append(found)
    return points, dict(passed)
