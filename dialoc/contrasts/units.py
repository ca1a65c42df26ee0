"""The units of a test. Twenty pairs that all set `colour` against `color` are one piece of evidence, not twenty."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from dialoc import stats
from dialoc.contrasts.sharing import linked_groups
from dialoc.contrasts.text import pieces, words

FEWEST_DOCUMENTS = 20
Pairs = Sequence[Any]  # not imported: a contrast splits itself through this module


def _in_one_alone(first: Iterable[str], second: Iterable[str]) -> frozenset[str]:
    ours, theirs = Counter(first), Counter(second)
    return frozenset((ours - theirs) + (theirs - ours))


def differing_words(text_a: str, text_b: str) -> frozenset[str]:
    """The words that one side has more often than the other; failing those, the marks and capitals, or what moved."""
    if differing := _in_one_alone(words(text_a), words(text_b)):
        return differing
    a, b = ([text[start:end] for start, end in pieces(text)] for text in (text_a, text_b))
    return _in_one_alone(a, b) or frozenset(ours for ours, theirs in zip(a, b, strict=True) if ours != theirs)


def differs_only_in_length(text_a: str, text_b: str) -> bool:
    """Whether one side is the other with more words before or after it."""
    shorter, longer = sorted([words(text_a), words(text_b)], key=len)
    added = len(longer) - len(shorter)
    return added > 0 and any(longer[start : start + len(shorter)] == shorter for start in range(added + 1))


def shares_most_words(first: set[str], second: set[str]) -> bool:
    return 2 * len(first & second) > min(len(first), len(second))


def differences(pairs: Pairs) -> list[list[Hashable]]:
    """Each pair's differing words, as its trait for `linked_groups`."""
    return [[differing] if (differing := differing_words(pair.text_a, pair.text_b)) else [] for pair in pairs]


def is_spread(groups: Sequence[int], fewest: int) -> bool:
    """Whether there are enough groups, and a few do not hold most of the rows."""
    return len(set(groups)) >= fewest and stats.effective_count(groups) >= fewest / 2


def labelled(groups: Sequence[int], ids: Sequence[str]) -> list[str]:
    """Each group under its first id, so that the order of a file does not matter."""
    first: dict[int, str] = {}
    for row in stats.natural_order(ids):
        first.setdefault(groups[row], ids[row])
    return [first[group] for group in groups]


def units_of(pairs: Pairs) -> list[str]:
    """Pairs are one unit if they share a sentence or differ in the same words.

    So are those of a document, where that leaves enough units.
    """
    rows, traits = [(pair.text_a, pair.text_b) for pair in pairs], differences(pairs)
    groups = linked_groups(rows, [pair.document for pair in pairs], traits)
    if not is_spread(groups, FEWEST_DOCUMENTS):
        groups = linked_groups(rows, traits=traits)
    return labelled(groups, [pair.id for pair in pairs])


def is_new(tested: Pairs, trained_on: Pairs) -> list[bool]:
    """For each tested pair, whether no training pair differs in the same words."""
    seen = {trait for traits in differences(trained_on) for trait in traits}
    return [seen.isdisjoint(traits) for traits in differences(tested)]
