"""Two runs, and what is read from them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pandas as pd

from dialoc.contrasts import Pair
from dialoc.contrasts.units import units_of
from dialoc.errors import DialocError
from dialoc.models.layout import Sentence

LAST = "last"
Stretch = tuple[range, range]  # in the target, and in the source


@dataclass(frozen=True)
class Case:
    """The first five are lists of token ids.

    Args:
        target: The run that is patched: side a.
        source: The run that the patch comes from: side b.
        answer_a: The answer that fits the target.
        answer_b: The answer that fits the source.
        null_source: For the control: a run that differs from the target, but not as the source does.
        spans: By name, a range of positions in the target and one in the source; or a list of such twos, in order.
        null_spans: The same for the null's source, where they are others.
        pair: What a metric of your own is given.
    """

    target: Sentence
    source: Sentence
    answer_a: Sentence = ()
    answer_b: Sentence = ()
    null_source: Sentence = ()
    spans: Mapping[str, Any] = field(default_factory=dict, hash=False)
    null_spans: Mapping[str, Any] = field(default_factory=dict, hash=False)
    pair: Pair = field(default=Pair("", ""), repr=False)

    def __post_init__(self) -> None:
        for name in ("target", "source", "answer_a", "answer_b", "null_source"):
            if isinstance(tokens := getattr(self, name), str | int):
                raise DialocError(f"A case's {name} is a list of token ids, as from model.tokenize, not {tokens!r}.")
            object.__setattr__(self, name, tuple(map(int, tokens)))
        if not (self.target and self.source) or bool(self.answer_a) != bool(self.answer_b):
            raise DialocError("A case needs a target and a source, and either both answers or none.")

    def stretches(self, span: str) -> list[Stretch]:
        if span == LAST:
            return [(range(len(self.target))[-1:], range(len(self.source))[-1:])]
        if span not in self.spans:
            raise DialocError(f"A case has no span {span!r}.")
        given = list(self.spans[span])
        stretches: Any = [tuple(given)] if given and isinstance(given[0], range) else given
        for side, tokens in enumerate([self.target, self.source]):
            edges = [0, *(edge for both in stretches for edge in (both[side].start, both[side].stop)), len(tokens)]
            if edges != sorted(edges) or any(both[side].step != 1 for both in stretches):
                raise DialocError(f"The span {span!r} must be unbroken ranges that are in order, and inside both runs.")
        return stretches

    def positions(self, span: str) -> tuple[list[int], list[int]]:
        """In the target, and in the source."""
        stretches = self.stretches(span)
        in_target, in_source = ([n for both in stretches for n in both[side]] for side in (0, 1))
        return in_target, in_source

    def reversed(self) -> "Case":
        spans = {name: [both[::-1] for both in self.stretches(name)] for name in self.spans}
        return Case(self.source, self.target, self.answer_b, self.answer_a, spans=spans, pair=self.pair)

    def null(self) -> "Case":
        return replace(
            self, source=self.null_source, null_source=(), spans=self.null_spans or self.spans, null_spans={}
        )


@dataclass(frozen=True, repr=False)
class Cases:
    """Cases, with a table that describes them.

    Args:
        rows: The cases.
        table: A row for each, with `pair_id` and `unit`. By default, cases are one unit if they share a run or differ
            in the same tokens.
        name: For the tables' column `contrast`.
        skipped: By id, why a pair has no case.
        passed_over: By reason, how many choices have none.
    """

    rows: Sequence[Case]
    table: Any = None
    name: str = "cases"
    skipped: dict[str, str] = field(default_factory=dict)
    passed_over: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.table is None:
            texts = [[" ".join(f"t{token}" for token in ids) for ids in (row.target, row.source)] for row in self.rows]
            pairs = [Pair(target, source, str(number)) for number, (target, source) in enumerate(texts)]
            table = pd.DataFrame({"pair_id": [pair.id for pair in pairs], "unit": units_of(pairs) if pairs else []})
            object.__setattr__(self, "table", table)
        if len(self.table) != len(self.rows) or not {"pair_id", "unit"} <= set(self.table):
            raise DialocError(f"The table needs the columns pair_id and unit, and {len(self.rows)} rows: one a case.")

    def __repr__(self) -> str:
        return f"<Cases {self.name!r}: {len(self.rows)}>"

    def take(self, numbers: Iterable[int]) -> Self:
        numbers = list(numbers)
        table = self.table.iloc[numbers].reset_index(drop=True)
        return replace(self, rows=[self.rows[number] for number in numbers], table=table)

    def reversed(self) -> Self:
        """Patched from side a into side b. The answers change places too, so each shift stays as it is."""
        return replace(self, rows=[case.reversed() for case in self.rows])

    @property
    def with_null(self) -> list[int]:
        return [number for number, case in enumerate(self.rows) if case.null_source]

    def null(self) -> Self:
        """The cases that have a null, with it as their source."""
        some = self.take(self.with_null)
        return replace(some, rows=[case.null() for case in some.rows])
