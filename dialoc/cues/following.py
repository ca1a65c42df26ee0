"""Measures what `follows cue` tests: each choice after the real cues, and after the evened ones."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd

from dialoc.contrasts import Contrast
from dialoc.cues.choices import Choice, CuedChoice, case_table, cued_choices, margins
from dialoc.cues.evening import evened
from dialoc.models.engine import Engine
from dialoc.results.cues import cue_test


def cue_table(
    model: Engine,
    cases: Sequence[CuedChoice],
    evened_cases: Sequence[CuedChoice | None],
    name: str,
    known: Mapping[Choice, float] | None = None,
) -> pd.DataFrame:
    """A row for each case. `known` has the margins that need not be measured again."""
    m = dict(known or {})
    every = (choice for case in [*cases, *evened_cases] if case for choice in (case.after_a, case.after_b))
    missing = [choice for choice in dict.fromkeys(every) if choice not in m]
    m.update(zip(missing, margins(model, missing, f"Cueing the choices of {name}"), strict=True))
    table = case_table(cases)
    for suffix, of_kind in {"": cases, "_evened": evened_cases}.items():
        table[f"m_a{suffix}"] = pd.Series([m[case.after_a] if case else math.nan for case in of_kind], dtype=float)
        table[f"m_b{suffix}"] = pd.Series([m[case.after_b] if case else math.nan for case in of_kind], dtype=float)
    table["shares_edit"] = pd.Series([case.shares_edit for case in cases], dtype=bool)
    return table


def measure_following(model: Engine, contrast: Contrast, cues: int, seed: int) -> tuple[pd.DataFrame, dict[str, int]]:
    """The one row that `gap` would give its verdict from; and how many pairs have no case, by reason."""
    cases, passed_over = cued_choices(model, contrast, cues, seed)
    table = cue_table(model, cases, evened(model, cases, seed, contrast.name), contrast.name)
    return cue_test(contrast.name, table, seed), passed_over
