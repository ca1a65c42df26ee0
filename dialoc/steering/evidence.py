"""Which variety a continuation is in. It counts for a side only if it holds evidence of it."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from dialoc.contrasts.classifier import VarietyClassifier
from dialoc.contrasts.text import words

_SURE = 0.9  # the classifier's probability, and the precision of the markers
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


class Evidence:
    """Fitted on the training pairs."""

    def __init__(self, texts_a: Sequence[str], texts_b: Sequence[str]) -> None:
        self._markers = marker_words(texts_a, texts_b)
        self._classifier = VarietyClassifier({"a": texts_a, "b": texts_b})

    def _verdict(self, text: str, chance_of_b: float) -> str:
        if is_broken(text):
            return "broken"
        of_a, of_b = (len(markers.intersection(words(text))) for markers in self._markers)
        for_a, for_b = of_a > of_b or chance_of_b <= 1 - _SURE, of_b > of_a or chance_of_b >= _SURE
        return "undecided" if for_a == for_b else "a" if for_a else "b"

    def verdicts(self, texts: Sequence[str]) -> np.ndarray:
        """For each text: "a", "b", "undecided" or "broken"."""
        return np.array(list(map(self._verdict, texts, self._classifier.probability(texts, "b"))))
