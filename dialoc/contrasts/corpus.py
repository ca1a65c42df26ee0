"""A parallel corpus: a column of sentences for each variety."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Self, cast

import numpy as np

from dialoc import files
from dialoc.contrasts.pairs import Contrast, Pair
from dialoc.contrasts.sharing import linked_groups
from dialoc.contrasts.units import FEWEST_DOCUMENTS, differences, is_spread
from dialoc.contrasts.varieties import Group, Variety, groups, variety
from dialoc.errors import DialocError, check_positive, unknown
from dialoc.inference import Units
from dialoc.stats import FEWEST_UNITS

_PAPER_SPLIT = 1000


def independent_groups(*datasets: "Contrast | Corpus") -> list[int]:
    """The groups for folds and resampling, over the rows of all `datasets`. Rows that share a sentence are in one.

    So are those of a document, and pairs that differ in the same words, as far as enough groups remain.
    """
    rows: list[Iterable[str]] = []
    documents: list[str] = []
    for data in datasets:
        if isinstance(data, Contrast):
            rows += [(pair.text_a, pair.text_b) for pair in data]
            documents += [pair.document for pair in data]
        else:
            rows += zip(*data.columns.values(), strict=True)
            documents += data.documents or [""] * len(data)
    last = slice(-len(datasets[-1]), None)
    if all(isinstance(data, Contrast) for data in datasets):
        traits = [of_pair for data in datasets for of_pair in differences(cast(Contrast, data))]
        for links, fewest in [(documents, FEWEST_DOCUMENTS), ([], FEWEST_UNITS)]:
            if is_spread((by_words := linked_groups(rows, links, traits))[last], fewest):
                return by_words
    by_document = linked_groups(rows, documents)
    return by_document if len(set(by_document[last])) >= FEWEST_DOCUMENTS else linked_groups(rows)


@dataclass(frozen=True, repr=False)
class Corpus:
    """Any two columns are a contrast. A slice takes rows."""

    name: str
    columns: Mapping[str, Sequence[str]]
    ids: Sequence[str] = ()
    documents: Sequence[str] = ()
    held_out: Sequence[bool] = ()  # the publisher's own test rows
    provenance: Mapping[str, Any] = field(default_factory=dict, compare=False)
    source: str | None = None  # whose codes the columns are named by

    def __post_init__(self) -> None:
        if len({len(column) for column in self.columns.values()}) != 1:
            sizes = ", ".join(f"{name} has {len(column):,}" for name, column in self.columns.items())
            raise DialocError(f"{self.name}: unequal numbers of lines, so rows cannot be aligned ({sizes}).")
        if not self.ids:
            object.__setattr__(self, "ids", [str(row) for row in range(len(self))])

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, rows: slice) -> Self:
        return self.take(range(len(self))[rows])

    def __repr__(self) -> str:
        return f"<Corpus {self.name!r}: {len(self)} rows of {', '.join(self.columns)}>"

    def take(self, rows: Sequence[int]) -> Self:
        def pick(values: Sequence[Any]) -> list[Any]:
            return [values[row] for row in rows] if values else []

        columns = {name: pick(column) for name, column in self.columns.items()}
        return replace(
            self,
            columns=columns,
            ids=pick(self.ids),
            documents=pick(self.documents),
            held_out=pick(self.held_out),
        )

    def first(self, count: int | None) -> Self:
        """The first `count` rows, and as many of the publisher's test rows, so that its split survives."""
        parts = [
            [row for row in range(len(self)) if bool(self.held_out and self.held_out[row]) == held]
            for held in (False, True)
        ]
        return self.take([row for rows in parts for row in rows[:count]])

    def variety(self, column: str) -> Variety:
        return variety(column, self.source)

    @property
    def group(self) -> Group | None:
        """The variety group that has its dominant variety and another among the columns."""
        codes = {self.variety(column).code for column in self.columns}
        return next((g for g in groups().values() if g.dominant in codes and codes & set(g.others)), None)

    @property
    def dominant(self) -> str:
        """The column of the group's dominant variety; without a group, the first."""
        return self.column(self.group.dominant) if self.group else next(iter(self.columns))

    def column(self, name: str) -> str:
        """The column that `name` means, by any of its variety's codes."""
        if name in self.columns:
            return name
        for column in self.columns:
            if self.variety(column).code.casefold() == self.variety(name).code.casefold():
                return column
        raise DialocError(f"{self.name}: {unknown('variety', name, self.columns)}")

    def digest(self) -> str:
        return files.digest([list(self.columns.items()), self.ids, self.documents, self.held_out])

    def contrast(self, a: str, b: str) -> Contrast:
        a, b = self.column(a), self.column(b)
        rows = zip(self.columns[a], self.columns[b], self.ids, self.documents or [""] * len(self), strict=True)
        code_a, code_b = self.variety(a).code, self.variety(b).code
        pairs = [Pair(x, y, row, code_a, code_b, self.name, document) for x, y, row, document in rows]
        return Contrast(re.sub(r"[/\\]", "-", f"{self.name}-{a}-{b}"), pairs, self.provenance)

    def every_two(self) -> dict[tuple[str, str], Contrast]:
        """By their columns. Those with the dominant variety come first, and have it as side a."""
        in_order = sorted(self.columns, key=lambda column: column != self.dominant)
        twos = {both: self.contrast(*both) for both in combinations(in_order, 2)}
        for (a, b), contrast in twos.items():
            if all(pair.defect for pair in contrast):
                raise DialocError(f"In {self.name}, no row differs between {a} and {b}. Leave one of them out.")
        return twos

    def split(
        self, *, train: int | None = None, test: int | None = None, seed: int = 0, most: int | None = _PAPER_SPLIT
    ) -> tuple[Self, Self]:
        """Training and test rows that share no sentence and no document, each in a seeded order.

        The publisher's test rows are the test set where there are any. Otherwise the sizes default to 1,000
        each, or to 5 to 3 of a smaller corpus. `most=None` keeps every other row for training.
        """
        check_positive(train=train, test=test)
        rows, random = list(zip(*self.columns.values(), strict=True)), np.random.default_rng(seed)
        shuffled = Units(linked_groups(rows, self.documents) if rows else []).shuffled(random.permutation).values()
        testing: list[int] = []
        training: list[int] = []
        if any(self.held_out) and not all(self.held_out):
            for group_rows in shuffled:
                official = [row for row in group_rows if self.held_out[row]]
                (testing if official else training).extend(official or group_rows)
        else:
            default = _PAPER_SPLIT if len(self) >= 2 * _PAPER_SPLIT else round(len(self) * 3 / 8)
            wanted = test or max(1, min(default, len(self) - (train or 0)))
            for group_rows in shuffled:
                (testing if len(testing) + len(group_rows) <= wanted else training).extend(group_rows)
            taken = set(testing)
            if len(testing) < wanted and (spare := [each for each in shuffled if each[0] not in taken]):
                smallest = set(sorted(spare, key=len)[0])  # whole groups fell short: cut one more, and drop its rest
                testing += sorted(smallest)[: wanted - len(testing)]
                training = [row for row in training if row not in smallest]
        if len(training) < (train or 1) or len(testing) < (test or 1):
            raise DialocError(
                f"{self.name} is too small to split: its {len(self)} rows give {len(training)} for training and "
                f"{len(testing)} for testing that share no sentence or document; "
                f"{train or 1} and {test or 1} are needed."
            )
        most = train or (None if any(self.held_out) and len(training) < 2 * _PAPER_SPLIT else most)
        return (
            self.take(random.permutation(training).tolist()[:most]),
            self.take(random.permutation(testing).tolist()[:test]),
        )
