"""Which variety a free text is in, by its marks: the words that belong to one side only."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from dialoc.contrasts.pairs import Contrast, Pair
from dialoc.contrasts.sharing import linked_groups
from dialoc.contrasts.text import is_same_word, words
from dialoc.contrasts.typos import with_typos
from dialoc.contrasts.units import units_of
from dialoc.contrasts.word_lists import WordList
from dialoc.inference import Units
from dialoc.stats import SIGNIFICANT

_SURE = 0.9  # the precision of the marks
_FOLDS = 5
_APART = 0.5  # by how much b's share of the marks must be higher in b's text than in a's
_MOST_PAIRS_ASKED = 10
_FEWEST_CHECKS = 5
_SHORTEST_LOOP = 6  # words


def distinct_share(text: str) -> float:
    in_text = words(text)
    return len(set(in_text)) / max(len(in_text), 1)


def is_broken(text: str) -> bool:
    """Mostly not letters, or with bytes that make no character, or a loop."""
    shown = "".join(text.split())
    in_words = sum(len(word) for word in words(text) if any(map(str.isalpha, word)))
    # A text that is cut off can end in half a character.
    if 2 * in_words <= len(shown) or "\ufffd" in shown.rstrip("\ufffd"):
        return True
    return len(words(text)) >= _SHORTEST_LOOP and distinct_share(text) <= 0.5


def marker_words(texts_a: Sequence[str], texts_b: Sequence[str]) -> tuple[set[str], set[str]]:
    """The words that only one side has, in enough pairs to be trusted.

    In minimal pairs one is enough, but a free translation has many one-sided words by chance. So each pair is left
    out in turn, to find the lowest count at which the other pairs' markers point to the right side of it.
    """
    sides = [[set(words(text)) for text in texts] for texts in (texts_a, texts_b)]
    counts = [Counter(word for sentence in side for word in sentence) for side in sides]
    checks = []  # in how many other pairs a marker stands, and whether it is right about this sentence
    for pair in zip(*sides, strict=True):
        for side, sentence in enumerate(pair):
            for word in sentence:
                elsewhere = [counts[n][word] - (word in pair[n]) for n in (0, 1)]
                if min(elsewhere) == 0 < max(elsewhere):
                    checks.append((max(elsewhere), elsewhere[side] > 0))
    for fewest in range(1, _MOST_PAIRS_ASKED + 1):
        right = [is_right for count, is_right in checks if fewest <= count <= 2 * fewest]
        if len(right) >= _FEWEST_CHECKS and np.mean(right) >= _SURE:
            break
    of_a, of_b = (
        {word for word, count in ours.items() if count >= fewest and word not in theirs}
        for ours, theirs in (counts, counts[::-1])
    )
    return of_a, of_b


def _phrases(text: str, longest: int) -> set[str]:
    in_text = words(text)
    return {" ".join(in_text[start : start + size]) for size in range(1, longest + 1) for start in range(len(in_text))}


def _longest(phrases: Iterable[str]) -> int:
    return max((phrase.count(" ") + 1 for phrase in phrases), default=1)


def _listed_marks(listed: WordList, pairs: Sequence[Pair]) -> tuple[set[str], set[str]]:
    """The pairs say which column is which side. An entry that they show on the other side too is no mark."""
    first, second = ({" ".join(words(entry)) for entry in column} - {""} for column in listed)
    longest = _longest(first | second)
    in_a = Counter(phrase for pair in pairs for phrase in _phrases(pair.text_a, longest))
    in_b = Counter(phrase for pair in pairs for phrase in _phrases(pair.text_b, longest))
    first, second = first - second, second - first
    if sum(in_a[entry] - in_b[entry] for entry in first) < sum(in_a[entry] - in_b[entry] for entry in second):
        first, second = second, first
    return first - in_b.keys(), second - in_a.keys()


@dataclass(frozen=True)
class Marks:
    of_a: Set[str]
    of_b: Set[str]

    @classmethod
    def fit(cls, pairs: Sequence[Pair], listed: WordList | None = None) -> Self:
        of_a, of_b = marker_words([pair.text_a for pair in pairs], [pair.text_b for pair in pairs])
        listed_a, listed_b = _listed_marks(listed or WordList((), ()), pairs)
        return cls(of_a | listed_a, of_b | listed_b)

    @cached_property
    def _longest(self) -> int:
        return _longest(self.of_a | self.of_b)

    def found(self, text: str, copyable: Set[str] = frozenset()) -> tuple[list[str], list[str]]:
        """Each side's marks in the text. Each counts once, so a loop gains nothing. The `copyable` words are none."""

        def is_own(mark: str) -> bool:
            return not all(any(is_same_word(word, shown) for shown in copyable) for word in mark.split())

        phrases = _phrases(text, self._longest)
        return sorted(filter(is_own, phrases & self.of_a)), sorted(filter(is_own, phrases & self.of_b))

    def counts(self, text: str, copyable: Set[str] = frozenset()) -> tuple[int, int]:
        of_a, of_b = self.found(text, copyable)
        return len(of_a), len(of_b)

    def _verdict(self, text: str, prompt: str) -> str:
        of_a, of_b = self.counts(text, set(words(prompt)))
        return "broken" if is_broken(text) else "undecided" if of_a == of_b else "a" if of_a > of_b else "b"

    def verdicts(self, texts: Sequence[str], prompts: Sequence[str] = ()) -> np.ndarray:
        """For each text: "a", "b", "undecided" or "broken"."""
        return np.array(list(map(self._verdict, texts, prompts or [""] * len(texts))))


class CounterCheck(NamedTuple):
    """What the marks of the other pairs make of each pair's own sentences."""

    share_in_a: float  # b's share of the marks that are found in side a
    share_in_b: float
    seen_in_b: float  # the share of b's sentences that hold a mark of b
    seen_in_typos: float  # the same for side a with typing errors
    p: float

    @property
    def sees(self) -> bool:
        are_apart = self.share_in_b - self.share_in_a >= _APART and self.p < SIGNIFICANT
        return are_apart and self.seen_in_typos <= self.seen_in_b / 2


def try_counter(pairs: Contrast, listed: WordList | None, seed: int) -> CounterCheck:
    """Each fifth of the pairs is held out in turn."""
    groups = Units(linked_groups([(pair.text_a, pair.text_b) for pair in pairs]))
    in_turn = list(groups.shuffled(np.random.default_rng(seed).permutation).values())
    counts = np.zeros((len(pairs), 3, 2))  # by pair, text and the marks' side
    for fold in range(_FOLDS):
        held_out = {row for rows in in_turn[fold::_FOLDS] for row in rows}
        marks = Marks.fit([pair for row, pair in enumerate(pairs) if row not in held_out], listed)
        for row in held_out:
            text_a, text_b = pairs[row].text_a, pairs[row].text_b
            counts[row] = list(map(marks.counts, (text_a, text_b, with_typos(text_a, text_b, seed))))
    in_a, in_b = (of_b / (of_a + of_b) if of_a + of_b else math.nan for of_a, of_b in counts.sum(axis=0)[:2].tolist())
    leans = counts[..., 1] - counts[..., 0]
    p = float(Units(units_of(pairs), seed=seed).lead_p(leans[:, 1] - leans[:, 0]))
    seen_in_b, seen_in_typos = (counts[:, 1:, 1] > 0).mean(axis=0).tolist()
    return CounterCheck(in_a, in_b, seen_in_b, seen_in_typos, p)
