"""Finds rows whose two sides do not belong together, and measures how well it can."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import median_abs_deviation
from sklearn.feature_extraction.text import TfidfVectorizer

from dialoc.contrasts.text import spaced

_NEIGHBOURS = (-3, -2, -1, 1, 2, 3)
_PLANT_EVERY = 7  # rows, so that no planted row is another's neighbour
_FEWEST_ROWS = 10


def _suspects(of_a: Any, of_b: Any, lengths_a: np.ndarray, lengths_b: np.ndarray) -> dict[int, str]:
    """Rows whose `b` is far more like a nearby row's `a` than its own, or whose lengths are far apart."""
    rows = np.arange(len(lengths_a))
    others = np.clip(rows + np.array([0, *_NEIGHBOURS])[:, None], 0, len(rows) - 1)
    likeness = np.stack([np.asarray(of_b.multiply(of_a[other]).sum(axis=1)).ravel() for other in others])
    in_row, best, nearest = likeness[0], likeness.max(axis=0), others[likeness.argmax(axis=0), rows]
    shifted = (best > 2 * in_row + 0.15) & (best > in_row[nearest])
    ratio = np.log((lengths_b + 10) / (lengths_a + 10))
    uneven = np.abs(ratio - np.median(ratio)) > max(5 * median_abs_deviation(ratio, scale="normal"), np.log(2))
    # Only where the sides normally look alike does a pair with nothing in common stand out.
    unlike = (in_row < 0.15 * np.median(best)) & (np.median(best) > 0.4)
    found = dict.fromkeys(rows[unlike].tolist(), "the sides share almost nothing")
    found |= {row: f"{lengths_a[row]} against {lengths_b[row]} characters" for row in rows[uneven].tolist()}
    found |= {row: f"b resembles a of row {nearest[row] + 1}" for row in rows[shifted].tolist()}
    return {row: found[row] for row in sorted(found) if lengths_a[row] and lengths_b[row]}


def misaligned(a: Sequence[str], b: Sequence[str]) -> tuple[list[tuple[int, str]], float | None]:
    """The likely rows, each with its reason; and the share that is caught when rows are given a far row's `b`."""
    if not any(a) or not any(b):
        return [], None
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3), dtype=np.float32)
    vectors = vectorizer.fit_transform(map(spaced, [*a, *b]))
    of_a, of_b = vectors[: len(a)], vectors[len(a) :]
    lengths_a, lengths_b = (np.array([len(text) for text in texts]) for texts in (a, b))
    found = list(_suspects(of_a, of_b, lengths_a, lengths_b).items())
    if len(a) < _FEWEST_ROWS:
        return found, None
    caught = []
    for first in range(_PLANT_EVERY):  # each row is planted once
        sources = np.arange(len(a))
        planted = sources[first::_PLANT_EVERY].copy()
        sources[planted] = (planted + len(a) // 2) % len(a)
        flagged = _suspects(of_a, of_b[sources], lengths_a, lengths_b[sources])
        caught += [row in flagged for row in planted.tolist() if lengths_a[row] and lengths_b[sources[row]]]
    return found, float(np.mean(caught)) if caught else None
