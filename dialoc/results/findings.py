"""A finding is a row of data, and its sentence is drawn from that row."""

import math
from collections.abc import Iterable
from string import Formatter
from typing import Any, NamedTuple

import pandas as pd

from dialoc.stats import FEWEST_UNITS, SIGNIFICANT, Estimate, formatted, number

ONLY_APART = "That shows only that the sides can be told apart, as a text and its typing errors can."
_OUTCOMES = {True: "found", False: "not found", None: "untested"}


class _Wording(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        return formatted(value, format_spec) if format_spec and isinstance(value, float) else format(value, format_spec)


class Finding(NamedTuple):
    contrast: str
    claim: str
    outcome: str
    value: float
    low: float
    high: float
    control: str
    control_value: float
    sentence: str


def is_clear(p: float, estimate: Estimate, *nulls: float) -> bool:
    """Whether a test passes, and the interval beside it agrees: it holds none of the values that mean no effect."""
    return bool(p < SIGNIFICANT) and not any(map(estimate.holds, nulls))


def p_text(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.2g}"


def too_few(units: int, kind: str = "differences") -> str:
    """Why a claim is untested, to follow a colon."""
    return f"a test needs {FEWEST_UNITS} distinct {kind} between the sides, and there are {int(units)}"


def finding(
    contrast: str,
    claim: str,
    wording: str,
    estimate: Estimate,
    *,
    found: bool | None = None,
    control: tuple[str, Any] = ("", math.nan),
    **details: Any,
) -> Finding:
    """Fills `wording` in from the finding's own fields. `claims.verdict` describes the arguments."""
    control_name, control_value = control[0], number(control[1])
    fields = {"estimate": estimate, "value": estimate.value, "control_value": control_value}
    sentence = _Wording().format(wording, **fields, **details)
    sentence = f"{contrast}: {sentence}" if contrast else sentence
    outcome = _OUTCOMES[None if found is None else bool(found)]
    return Finding(contrast, claim, outcome, *estimate, control_name, control_value, sentence)


def findings_table(findings: Iterable[Finding]) -> pd.DataFrame:
    table = pd.DataFrame(list(findings), columns=list(Finding._fields))
    return table.astype(dict.fromkeys(["value", "low", "high", "control_value"], float))
