"""Arranges patching cases into passes and rows, so that few sentences run twice and few slots are padding."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dialoc.models.layout import Row, shared_prefix

Sentence = tuple[int, ...]
Case = tuple[Sentence, Sentence]  # the target, and the source of the patch

_FORKS_A_TARGET = 256  # past this, attention among the forks costs more than running the target again


@dataclass(frozen=True)
class _Group:
    """Cases with one target. Their forks must lie in its row, and their sources anywhere in its pass."""

    target: Sentence
    cases: tuple[int, ...]
    sources: tuple[Sentence, ...]

    @property
    def rank(self) -> tuple[int, int]:
        """Sorts the groups with the most forks first, and then those with the most tokens."""
        own = sum(len(source) - shared_prefix(source, self.target) for source in self.sources)
        return -len(self.cases), -len(self.target) - own


def _groups(cases: Sequence[Case], indices: Iterable[int], n_sites: int) -> list[_Group]:
    """Longest first, in an order that does not depend on that of `cases`."""
    by_target = defaultdict(list)
    for index in sorted(indices, key=lambda index: cases[index]):
        by_target[cases[index][0]].append(index)
    most = max(1, _FORKS_A_TARGET // n_sites)
    parts = [own[start : start + most] for own in by_target.values() for start in range(0, len(own), most)]
    groups = [_Group(cases[part[0]][0], tuple(part), tuple(cases[index][1] for index in part)) for part in parts]
    return sorted(groups, key=lambda group: group.rank)


def _neighbours_together(groups: Sequence[_Group]) -> list[_Group]:
    """A walk from each group to one that shares a sentence with it. It follows the null's chain of targets first."""
    as_target, as_source = defaultdict(list), defaultdict(list)
    for group in groups:
        as_target[group.target].append(group)
        for source in group.sources:
            as_source[source].append(group)
    walked: dict[_Group, None] = {}
    waiting = list(reversed(groups))
    while waiting:
        group = waiting.pop()
        if group not in walked:
            walked[group] = None
            waiting += [other for source in group.sources for other in as_source.pop(source, [])]
            waiting += [other for sentence in (*group.sources, group.target) for other in as_target[sentence]]
    return list(walked)


def _cut(groups: Sequence[_Group], n_sites: int, budget: int) -> list[list[int]]:
    passes: list[list[int]] = []
    present: set[Sentence] = set()
    slots = 0

    def needs(group: _Group) -> int:
        return sum(map(len, {group.target, *group.sources} - present)) + n_sites * len(group.cases)

    for group in groups:
        if not passes or slots + needs(group) > budget:
            passes.append([])
            present.clear()
            slots = 0
        slots += needs(group)
        passes[-1] += group.cases
        present.update((group.target, *group.sources))
    return passes


def plan_passes(cases: Sequence[Case], n_sites: int, budget: int) -> list[list[int]]:
    """The indices of the cases in each pass. A pass holds one target, or as many as fit in `budget` slots."""
    groups = _neighbours_together(_groups(cases, range(len(cases)), n_sites))
    fewest = len(_cut(groups, n_sites, budget))
    # The smallest budget that needs no more passes evens them out: a last pass of a few tokens is a slow one.
    even = bisect_left(range(budget), True, key=lambda smaller: len(_cut(groups, n_sites, smaller)) <= fewest)
    return _cut(groups, n_sites, even)


@dataclass
class _Filling:
    """A row that is being filled."""

    share: bool
    sentences: list[Sentence] = field(default_factory=list)
    cases: list[int] = field(default_factory=list)
    width: int = 0
    by_beginning: dict[Sentence, list[Sentence]] = field(default_factory=dict)

    def width_with(self, sentence: Sentence) -> int:
        alike = self.by_beginning.get(sentence[:2])
        if not alike:
            return self.width + len(sentence)
        if sentence in alike:
            return self.width
        common = max(shared_prefix(sentence, other) for other in alike) if self.share else 0
        return self.width + len(sentence) - common

    def add(self, sentence: Sentence) -> None:
        self.width = self.width_with(sentence)
        alike = self.by_beginning.setdefault(sentence[:2], [])
        if sentence not in alike:
            alike.append(sentence)
            self.sentences.append(sentence)


def _fill(groups: Sequence[_Group], n_rows: int, width: float, share: bool) -> list[_Filling]:
    """A source stays beside its target, with which it often shares a beginning, while the row is within `width`."""
    rows = [_Filling(share) for _ in range(n_rows)]
    room = -(-sum(len(group.cases) for group in groups) // n_rows)
    placed = {group.target for group in groups}
    for group in groups:
        row = min(rows, key=lambda row: (max(len(row.cases) + len(group.cases), room), row.width_with(group.target)))
        row.add(group.target)
        row.cases += group.cases
        for source in group.sources:
            if source not in placed and source[:2] == group.target[:2] and row.width_with(source) <= width:
                row.add(source)
                placed.add(source)
    loose = {source for group in groups for source in group.sources} - placed
    for source in sorted(loose, key=lambda source: (-len(source), source)):
        min(rows, key=lambda row: row.width_with(source)).add(source)
    return [row for row in rows if row.sentences]


def arrange(
    cases: Sequence[Case], indices: Sequence[int], n_sites: int, d_model: int, *, share: bool
) -> list[tuple[Row, list[int]]]:
    """The rows of one pass, each with the cases whose forks it holds: the cheapest of some ways to fill them."""
    groups = _groups(cases, indices, n_sites)
    tokens = sum(map(len, {sentence for index in indices for sentence in cases[index]}))

    def cost(rows: Sequence[_Filling]) -> float:
        # On average a block computes half of the forks. Attention costs more for each slot as a row widens.
        width = max(row.width for row in rows) + max(len(row.cases) for row in rows) * n_sites / 2
        return len(rows) * width * (1 + width / (3 * d_model))

    counts = {-(-len(groups) // together) for together in (1, 2, 3, 4, 6, 8)}
    ways = [
        _fill(groups, n, slack * tokens / n, share) for n in sorted(counts) for slack in (0, 0.8, 0.9, 0.95, 1, 1.05, 2)
    ]
    return [
        (Row(list(row.sentences), [row.sentences.index(cases[index][0]) for index in row.cases]), row.cases)
        for row in min(ways, key=cost)
    ]
