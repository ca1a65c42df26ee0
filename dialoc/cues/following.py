"""Measures what `follows cue` tests: each choice after the real cues, and after the evened ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from dialoc.contrasts import Contrast
from dialoc.cues.choices import Choice, CuedChoice, case_table, cued_choices, margins
from dialoc.cues.claims import cue_test
from dialoc.cues.evening import evened
from dialoc.models.engine import Engine


@dataclass(frozen=True)
class CuedCases:
    """Nothing is evened or scored twice."""

    model: Engine
    name: str
    seed: int
    cases: list[CuedChoice]
    passed_over: dict[str, int]  # how many pairs have no case, by reason
    _evened: dict[CuedChoice, CuedChoice | None] = field(default_factory=dict)
    _margins: dict[Choice, float] = field(default_factory=dict)

    def evened(self, bits: Mapping[str, float] | None = None) -> list[CuedChoice | None]:
        """Each case after its evened cue, or None if that cannot be made. `bits` has the sides' costs, if known."""
        if not self._evened:
            self._evened.update(
                zip(self.cases, evened(self.model, self.cases, self.seed, self.name, bits), strict=True)
            )
        return [self._evened[case] for case in self.cases]

    def table(self, known: Mapping[Choice, float] | None = None) -> pd.DataFrame:
        """A row for each case. `known` has margins that need not be measured again."""
        by_suffix: dict[str, Sequence[CuedChoice | None]] = {"": self.cases, "_evened": self.evened()}
        m = self._margins
        m.update(known or {})
        every = (choice for case in [*self.cases, *self.evened()] if case for choice in (case.after_a, case.after_b))
        missing = [choice for choice in dict.fromkeys(every) if choice not in m]
        m.update(zip(missing, margins(self.model, missing, f"Cueing the choices of {self.name}"), strict=True))
        table = case_table(self.cases)
        for suffix, cases in by_suffix.items():
            table[f"m_a{suffix}"] = pd.Series([m[case.after_a] if case else math.nan for case in cases], dtype=float)
            table[f"m_b{suffix}"] = pd.Series([m[case.after_b] if case else math.nan for case in cases], dtype=float)
        table["shares_edit"] = pd.Series([case.shares_edit for case in self.cases], dtype=bool)
        return table

    def test(self) -> pd.DataFrame:
        """The one row that the verdict is given from."""
        return cue_test(self.name, self.table(), self.seed)


def cued_cases(model: Engine, pairs: Contrast, cues: int, seed: int) -> CuedCases:
    """In the order of the pairs. The steps of a study share them, and all that has been measured on them."""
    memo = {} if model.memo is None or model.hooked else model.memo
    key = "cued cases", pairs.name, frozenset(pairs), cues, seed, model.encoder.shown("{text}")
    if key not in memo:
        memo[key] = CuedCases(model, pairs.name, seed, *cued_choices(model, pairs, cues, seed))
    places = {pair: place for place, pair in enumerate(pairs)}
    return replace(memo[key], cases=sorted(memo[key].cases, key=lambda case: places[case.words.pair]))
