"""A finding is a row of data, and its sentence is drawn from that row."""

import math
from collections.abc import Iterable
from statistics import NormalDist
from string import Formatter
from typing import Any, NamedTuple

import pandas as pd

from dialoc.stats import FEWEST_UNITS

SIGNIFICANT = 0.05
ONLY_APART = "That shows only that the sides can be told apart, as a text and its typing errors can."
_OUTCOMES = {True: "found", False: "not found", None: "untested"}


def formatted(value: float, spec: str) -> str:
    """A half is rounded away from 0. Left to its binary form, 0.975 would be both 0.97 and 98%."""
    return format(value * (1 + 1e-12), spec)


class _Wording(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        return formatted(value, format_spec) if format_spec and isinstance(value, float) else format(value, format_spec)


class Estimate(NamedTuple):
    """A value with its 95% interval. It formats as `0.5 (0.4 to 0.6)`."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @classmethod
    def of(cls, row: Any, column: str = "value") -> "Estimate":
        """From a table's row. The bounds are `COLUMN_low` and `COLUMN_high`, or else `low` and `high`."""
        prefix = f"{column}_" if f"{column}_low" in row else ""
        return cls(*(number(row[name]) for name in (column, f"{prefix}low", f"{prefix}high")))

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    def holds(self, value: float) -> bool:
        return bool(self.low <= value <= self.high)

    def exceeds(self, other: "Estimate", searched: int = 1) -> bool:
        """Whether the intervals lie apart, widened by Bonferroni's rule: a cautious test, however the two covary."""
        widening = NormalDist().inv_cdf(SIGNIFICANT / 2 / searched) / NormalDist().inv_cdf(SIGNIFICANT / 2)
        return self.value - other.value > widening * (self.value - self.low + other.high - other.value)

    def __format__(self, spec: str) -> str:
        """`spec` is a float's, or `layer` for a layer that may never be reached."""
        if spec == "layer":
            value, low, high = ("never" if math.isnan(part) else int(part) for part in self)
            return f"{value} ({low} to {high})"
        if math.isnan(self.value):
            return "none"
        value, low, high = (formatted(part, f"z{spec}") for part in self)
        return value if math.isnan(self.low) else f"{value} ({low} to {high})"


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


def number(cell: Any) -> float:
    return math.nan if pd.isna(cell) else float(cell)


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
    """Fills `wording` in from the finding's own fields.

    Args:
        contrast: What the finding is about. It opens the sentence.
        claim: A few fixed words.
        wording: A format string, which may use `estimate`, `value`, `control_value` and the `details`.
            A user's text goes in as a detail, and never into the wording itself.
        estimate: The number behind the claim.
        found: The result of the claim's test, or None if it has none. The wording then says why.
        control: The control's name and value.
        details: What else the sentence names, such as the layer.
    """
    control_name, control_value = control[0], number(control[1])
    fields = {"estimate": estimate, "value": estimate.value, "control_value": control_value}
    sentence = _Wording().format(wording, **fields, **details)
    sentence = f"{contrast}: {sentence}" if contrast else sentence
    outcome = _OUTCOMES[None if found is None else bool(found)]
    return Finding(contrast, claim, outcome, *estimate, control_name, control_value, sentence)


def findings_table(findings: Iterable[Finding]) -> pd.DataFrame:
    table = pd.DataFrame(list(findings), columns=list(Finding._fields))
    return table.astype(dict.fromkeys(["value", "low", "high", "control_value"], float))
