"""What is wrong with a contrast, before any model sees it."""

import html
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.stats import binom, median_abs_deviation
from sklearn.feature_extraction.text import TfidfVectorizer

from dialoc.contrasts.pairs import Contrast
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.text import normalise_text, words
from dialoc.contrasts.typography import KEPT, REMOVABLE
from dialoc.errors import DialocError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SIGNIFICANT = 0.01
_NEIGHBOURS = (-3, -2, -1, 1, 2, 3)
_MARKERS = 10


@dataclass(frozen=True)
class Audit:
    name: str
    sizes: dict[str, float]  # pairs, mean words on each side, and mean word overlap
    problems: pd.DataFrame  # row (from 1), pair_id, problem, detail
    markers: pd.DataFrame  # side, word, only_a, only_b
    typography: pd.DataFrame  # feature, a, b, only_a, only_b, p, gives_away, removable

    def to_frame(self) -> pd.DataFrame:
        return self.problems

    def findings(self) -> list[str]:
        sizes = self.sizes
        found = [
            f"{self.name}: {sizes['pairs']:,} pairs of {sizes['words_a']:.1f} and {sizes['words_b']:.1f} words on "
            f"average. The sides share {sizes['overlap']:.0%} of their words."
        ]
        for problem, rows in self.problems.groupby("problem", sort=False):
            listed = ", ".join(map(str, rows["row"][:8])) + (", ..." if len(rows) > 8 else "")
            found.append(f"{len(rows):,} of {sizes['pairs']:,} {problem} (rows {listed}).")
        for row in self.typography[self.typography["gives_away"]].itertuples():
            remedy = "Normalising removes it." if row.removable else "Normalising keeps it."
            where = f"on side a alone in {row.only_a} pairs, and on b alone in {row.only_b}"
            found.append(f"Typography gives the side away: {row.feature}, {where}. {remedy}")
        for side, rows in self.markers.groupby("side"):
            found.append(f"Words that mark side {side}: {', '.join(rows['word'])}.")
        return found

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws how many pairs have each problem, and returns the axes.

        Args:
            ax: The axes to draw on. By default those of a new pyplot figure.
        """
        counts = self.problems["problem"].value_counts()
        counts["have no problem"] = self.sizes["pairs"] - self.problems["row"].nunique()
        return counts.to_frame().plot.barh(ax=ax, xlabel="Pairs", ylabel="", legend=False)

    def _repr_html_(self) -> str:
        sentences = "".join(f"<p>{html.escape(sentence)}</p>" for sentence in self.findings())
        return sentences + self.problems.to_html(index=False, max_rows=10)


def _sign_test(only_a: int, only_b: int) -> float:
    return min(1.0, 2 * float(binom.cdf(min(only_a, only_b), only_a + only_b, 0.5)))


def _repeats(a: Sequence[str], b: Sequence[str]) -> list[tuple[int, str, str]]:
    found = []
    first: dict[tuple[str, ...], int] = {}
    for row, (x, y) in enumerate(zip(a, b, strict=True)):
        if not (x and y):
            found.append((row, "are empty on a side", ""))
            continue
        keys = {"repeat an earlier pair": ("pair", x, y), "repeat an earlier side a": ("a", x)}
        earlier = {
            problem: first.setdefault(key, row)
            for problem, key in (keys | {"repeat an earlier side b": ("b", y)}).items()
        }
        repeated = [(row, problem, f"row {other + 1}") for problem, other in earlier.items() if other != row]
        found += repeated[:1] if earlier["repeat an earlier pair"] != row else repeated
    return found


def _misaligned(a: Sequence[str], b: Sequence[str]) -> list[tuple[int, str, str]]:
    """Rows whose `b` is far more like a nearby row's `a` than its own, or whose lengths are far apart."""
    if not any(a) or not any(b):
        return []
    vectors = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3), dtype=np.float32).fit_transform([*a, *b])
    of_a, of_b, rows = vectors[: len(a)], vectors[len(a) :], np.arange(len(a))
    others = np.clip(rows + np.array([0, *_NEIGHBOURS])[:, None], 0, len(a) - 1)
    likeness = np.stack([np.asarray(of_b.multiply(of_a[other]).sum(axis=1)).ravel() for other in others])
    own, best, nearest = likeness[0], likeness.max(axis=0), others[likeness.argmax(axis=0), rows]
    shifted = (best > 2 * own + 0.15) & (best > own[nearest])
    ratio = np.log([(len(y) + 10) / (len(x) + 10) for x, y in zip(a, b, strict=True)])
    uneven = np.abs(ratio - np.median(ratio)) > max(5 * median_abs_deviation(ratio, scale="normal"), np.log(2))
    # Only where the sides normally look alike does a pair with nothing in common stand out.
    unlike = (own < 0.1 * np.median(own)) & (np.median(own) > 0.4)
    found = []
    for row in np.flatnonzero(shifted | uneven | unlike).tolist():
        detail = f"{len(a[row])} against {len(b[row])} characters" if uneven[row] else "the sides share almost nothing"
        if a[row] and b[row]:
            detail = f"b resembles a of row {nearest[row] + 1}" if shifted[row] else detail
            found.append((row, "may be misaligned", detail))
    return found


def _markers(a: Sequence[set[str]], b: Sequence[set[str]]) -> pd.DataFrame:
    only = {
        "a": Counter(word for x, y in zip(a, b, strict=True) for word in sorted(x - y)),
        "b": Counter(word for x, y in zip(a, b, strict=True) for word in sorted(y - x)),
    }
    rows = []
    for side, other in ("ab", "ba"):
        lead = {word: (n - only[other][word]) / (n + only[other][word]) ** 0.5 for word, n in only[side].items()}
        for word in sorted(lead, key=lambda word: -lead[word])[:_MARKERS]:
            if lead[word] >= 2:  # McNemar's z
                rows.append((side, word, only["a"][word], only["b"][word]))
    return pd.DataFrame(rows, columns=["side", "word", "only_a", "only_b"])


def _typography(contrast: Contrast) -> pd.DataFrame:
    rows = []
    for feature, test in (REMOVABLE | KEPT).items():
        a, b = (np.array([bool(test(text)) for text in texts]) for texts in (contrast.texts_a, contrast.texts_b))
        only_a, only_b = int((a & ~b).sum()), int((b & ~a).sum())
        p = _sign_test(only_a, only_b)
        rows.append((feature, int(a.sum()), int(b.sum()), only_a, only_b, p, p < _SIGNIFICANT, feature in REMOVABLE))
    return pd.DataFrame(rows, columns=["feature", "a", "b", "only_a", "only_b", "p", "gives_away", "removable"])


def audit(contrast: Pairs) -> Audit:
    """Finds copies, repeats, likely misaligned rows, and the words and typography that mark a side.

    Args:
        contrast: A `Contrast`, a list of pairs of strings, or a DataFrame.
    """
    contrast = as_contrast(contrast)
    if not contrast:
        raise DialocError(f"{contrast.name} has no pairs.")
    a, b = ([normalise_text(text) for text in texts] for texts in (contrast.texts_a, contrast.texts_b))
    found = [
        (row, "are identical on both sides" if pair.defect else "differ in typography alone", "")
        for row, pair in enumerate(contrast)
        if a[row] and a[row] == b[row]
    ]
    found += _repeats(a, b) + _misaligned(a, b)
    problems = [(row + 1, contrast[row].id, problem, detail) for row, problem, detail in found]
    words_a, words_b = ([words(text) for text in texts] for texts in (a, b))
    sets_a, sets_b = [set(each) for each in words_a], [set(each) for each in words_b]
    sizes = {
        "pairs": len(contrast),
        "words_a": float(np.mean([len(each) for each in words_a])),
        "words_b": float(np.mean([len(each) for each in words_b])),
        "overlap": float(np.mean([len(x & y) / max(len(x | y), 1) for x, y in zip(sets_a, sets_b, strict=True)])),
    }
    table = pd.DataFrame(problems, columns=["row", "pair_id", "problem", "detail"])
    return Audit(contrast.name, sizes, table, _markers(sets_a, sets_b), _typography(contrast))
