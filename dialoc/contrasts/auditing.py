"""What is wrong with a contrast, before any model sees it."""

import html
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.stats import binom

from dialoc.contrasts.misalignment import misaligned
from dialoc.contrasts.pairs import Contrast
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.text import normalise_text, words
from dialoc.contrasts.typography import KEPT, REMOVABLE
from dialoc.contrasts.varieties import side_names
from dialoc.errors import DialocError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SIGNIFICANT = 0.01
_TRUSTED = 0.8  # the share of planted misalignments that the check must catch
_MARKERS = 10
_FEWEST_PAIRS = 8  # with a smaller lead, no sign test reaches that level


def in_words(problem: str, names: Sequence[str]) -> str:
    """A problem of the table, with the variety's name for its side."""
    stem, _, side = problem.rpartition(" side ")
    return f"{stem} sentence in {names[side == 'b']}" if side in ("a", "b") else problem


@dataclass(frozen=True)
class Audit:
    name: str
    sizes: dict[str, float]  # pairs, mean words on each side, and mean word overlap
    problems: pd.DataFrame  # row (from 1), pair_id, problem, detail
    markers: pd.DataFrame  # side, word, only_a, only_b
    typography: pd.DataFrame  # feature, a, b, only_a, only_b, p, gives_away, removable
    planted_caught: float | None = None  # of unrelated pairs put in as a test, the share flagged; None if too few rows
    names: tuple[str, str] = ("side a", "side b")

    @property
    def finds_misaligned(self) -> bool:
        """Whether the check for misaligned rows can be trusted."""
        return self.planted_caught is not None and self.planted_caught >= _TRUSTED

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
            found.append(f"{len(rows):,} of {sizes['pairs']:,} {in_words(str(problem), self.names)} (rows {listed}).")
        if self.planted_caught is None:
            found.append("The check for misaligned rows cannot be trusted here: there are too few rows to test it.")
        elif not self.finds_misaligned:
            found.append(
                f"The check for misaligned rows cannot be trusted here: it caught {self.planted_caught:.0%} of the "
                "unrelated pairs that were put in to test it, as happens with free rewordings and distant spellings. "
                "Rows that it lists may be right, and others wrong, so read a sample."
            )
        for row in self.typography[self.typography["gives_away"]].itertuples():
            remedy = "Normalising removes it." if row.removable else "Normalising keeps it."
            where = f"in {self.names[0]} alone in {row.only_a} pairs, and in {self.names[1]} alone in {row.only_b}"
            found.append(f"Typography gives the side away: {row.feature}, {where}. {remedy}")
        for side, rows in self.markers.groupby("side"):
            found.append(f"Words that mark {self.names[side == 'b']}: {', '.join(rows['word'])}.")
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


def _telling_characters(a: Sequence[str], b: Sequence[str]) -> list[tuple[Any, ...]]:
    """Rows of the typography table for single characters that outlast normalising and give the side away.

    Every character is tried, so the test is corrected for their number. Letters are spelling, and count only
    where one of them alone settles half of the pairs.
    """
    sets = [(set(x), set(y)) for x, y in zip(a, b, strict=True)]
    in_a, in_b = (Counter(character for pair in sets for character in pair[side]) for side in (0, 1))
    in_both = Counter(character for x, y in sets for character in x & y)
    tried = sorted((in_a.keys() | in_b.keys()) - {"'"})  # the apostrophe has a feature of its own
    rows = []
    for character in tried:
        only_a, only_b = in_a[character] - in_both[character], in_b[character] - in_both[character]
        is_spelling = unicodedata.category(character)[0] in "LM"
        if abs(only_a - only_b) < (len(a) / 2 if is_spelling else _FEWEST_PAIRS):
            continue
        if (p := min(1.0, _sign_test(only_a, only_b) * len(tried))) < _SIGNIFICANT:
            feature = f"the character {character!r}"
            rows.append((feature, in_a[character], in_b[character], only_a, only_b, p, True, False))
    return sorted(rows, key=lambda row: -abs(row[3] - row[4]))[:_MARKERS]


def _typography(contrast: Contrast, plain_a: Sequence[str], plain_b: Sequence[str]) -> pd.DataFrame:
    rows: list[tuple[Any, ...]] = []
    for feature, test in (REMOVABLE | KEPT).items():
        a, b = (np.array([bool(test(text)) for text in texts]) for texts in (contrast.texts_a, contrast.texts_b))
        only_a, only_b = int((a & ~b).sum()), int((b & ~a).sum())
        p = _sign_test(only_a, only_b)
        rows.append((feature, int(a.sum()), int(b.sum()), only_a, only_b, p, p < _SIGNIFICANT, feature in REMOVABLE))
    rows += _telling_characters(plain_a, plain_b)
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
    suspects, planted_caught = misaligned(a, b)
    found += _repeats(a, b) + [(row, "may be misaligned", detail) for row, detail in suspects]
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
    names = side_names(contrast[0].lang_a, contrast[0].lang_b)
    return Audit(
        contrast.name, sizes, table, _markers(sets_a, sets_b), _typography(contrast, a, b), planted_caught, names
    )
