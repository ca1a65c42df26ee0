"""Finds where the two sides of a pair choose different forms of one word."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from os.path import commonprefix
from typing import Any

import regex

from dialoc.contrasts import Contrast
from dialoc.contrasts.text import WORD
from dialoc.models.tokens import encode_with_offsets

_WORD_OR_MARK = regex.compile(rf"{WORD.pattern}|\S")


@dataclass(frozen=True)
class DecisionPoint:
    pair: int  # its index in the contrast
    word_a: str
    word_b: str
    context_a: list[int]  # the tokens before the first one that differs in the word
    context_b: list[int]
    token_a: int
    token_b: int


@dataclass(frozen=True)
class _Side:
    words: list[Any]  # matches of `_WORD_OR_MARK`
    ids: list[int]
    offsets: Sequence[tuple[int, int]]

    def tokens_of(self, word: int) -> range | None:
        """The word's tokens, with any space before it; None if one of them reaches into another word."""
        begin, end = self.words[word - 1].end() if word else 0, self.words[word].end()
        own = [n for n, (start, stop) in enumerate(self.offsets) if stop > begin and start < end]
        if not own or self.offsets[own[0]][0] < begin or self.offsets[own[-1]][1] > end:
            return None
        return range(own[0], own[-1] + 1)


def _point(pair: int, a: _Side, b: _Side, word_a: int, word_b: int) -> DecisionPoint | str:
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
    return DecisionPoint(
        pair, a.words[word_a][0], b.words[word_b][0], a.ids[:cut_a], b.ids[:cut_b], a.ids[cut_a], b.ids[cut_b]
    )


def decision_points(tokenizer: Any, contrast: Contrast) -> tuple[list[DecisionPoint], dict[str, int]]:
    """The points, and how many differing words gave none, by reason.

    Words are aligned one to one between words that both sides share. Marks of punctuation count for the
    alignment, but are no decision.
    """
    points = []
    passed: Counter[str] = Counter()
    for number, pair in enumerate(contrast):
        a, b = (
            _Side(list(_WORD_OR_MARK.finditer(text)), *encode_with_offsets(tokenizer, text))
            for text in (pair.text_a, pair.text_b)
        )
        matcher = SequenceMatcher(None, [word[0] for word in a.words], [word[0] for word in b.words], autojunk=False)
        blocks = matcher.get_opcodes()
        # Sentences with no word in common can be equally long by chance.
        anchored = any(tag == "equal" and any(w[0].isalpha() for w in a.words[i:j]) for tag, i, j, _, _ in blocks)
        for tag, from_a, to_a, from_b, to_b in blocks:
            if tag == "equal":
                continue
            if to_a - from_a != to_b - from_b or not anchored:
                passed["the words do not align one to one"] += max(to_a - from_a, to_b - from_b)
                continue
            for word_a, word_b in zip(range(from_a, to_a), range(from_b, to_b), strict=True):
                if a.words[word_a][0][0].isalpha() and b.words[word_b][0][0].isalpha():
                    found = _point(number, a, b, word_a, word_b)
                    if isinstance(found, str):
                        passed[found] += 1
                    else:
                        points.append(found)
    return points, dict(passed)
