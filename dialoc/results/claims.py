"""A claim is declared once, beside its analysis: its test, its control, its sentences and its placebo."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import pandas as pd

from dialoc.results.findings import Finding, finding
from dialoc.results.frames import rows_of
from dialoc.results.runs import Run
from dialoc.results.sides import Sides
from dialoc.stats import Estimate

SWAPPED = "sides swapped at random"
Test = Callable[..., Finding]
Plain = tuple[str, str] | None  # a short answer and its evidence; or None, to leave it to the finding's sentence


@dataclass(frozen=True)
class Retelling:
    """What a plain sentence is drawn from."""

    run: Run
    finding: Any  # a row of findings.csv
    sides: Sides

    @property
    def found(self) -> bool:
        return self.finding.outcome == "found"

    @property
    def estimate(self) -> Estimate:
        return Estimate.of(self.finding)

    @property
    def control(self) -> Estimate:
        return Estimate(self.finding.control_value)

    @property
    def layers(self) -> str:
        return f"of layers 0 to {self.run.record['model']['n_layers'] - 1}"

    @property
    def place(self) -> int:
        """Among the findings of its claim and its contrast, counted from 0."""
        findings = self.rows("findings")
        return findings.index[findings["claim"] == self.finding.claim].get_loc(self.finding.name)

    def rows(self, table: str) -> pd.DataFrame:
        return rows_of(self.run.table(table), self.finding.contrast)


class Measure(NamedTuple):
    """What a finding's value is, in the table of main results."""

    name: str
    note: str = ""  # on this value alone, such as the layer that was chosen
    spec: str = ".2f"


@dataclass(frozen=True, kw_only=True)
class Claim:
    """Calling it runs its test, and gives the finding. `claim` describes its fields."""

    name: str
    test: Test
    placebo: str
    question: int | None = None
    control: str = ""
    limit: str = ""
    first_sums_up: bool = False
    plainly: Callable[[Retelling], Plain] | None = None
    brief: str = ""
    rank: int = 9
    in_numbers: Callable[[Retelling], str] | None = None
    aside: Callable[[Retelling], str] | None = None
    measure: Measure | Callable[[Retelling], Measure | None] | None = None
    compared: str = ""
    method: str = ""
    paper: str = ""

    def __call__(self, *evidence: Any, **options: Any) -> Finding:
        return self.test(*evidence, **options)._replace(claim=self.name)

    def measure_in(self, told: Retelling) -> Measure | None:
        return self.measure(told) if callable(self.measure) else self.measure

    def also(self, test: Test) -> Self:
        """A decorator: the same claim, tested on another kind of evidence."""
        return replace(self, test=test)

    def untested(self, contrast: str, wording: str, estimate: Estimate | None = None, **details: Any) -> Finding:
        return finding(contrast, self.name, wording, estimate or Estimate(), **details)


CLAIMS: dict[str, Claim] = {}  # those of the modules that have been imported


def claim(name: str, *, placebo: str = SWAPPED, **about: Any) -> Callable[[Test], Claim]:
    """A decorator that makes a claim of a test: a function that returns a `verdict`.

    Args:
        name: A few fixed words.
        placebo: Data in which the claim must not hold.
        about: For the report. `question` is the one that it answers, from 2 to 5, or 0 for any; without one it is a
            side check. `control` and `limit` say what it is set against, and what one may not conclude.
            `first_sums_up` says that a contrast's first finding stands for its others. `plainly` retells a tested
            finding for a lay reader. `brief` is the claim as a clause about `{model}` and `{b}`, in everyday words: the
            summary answers a question with the one of lowest `rank`. If found, it adds its `in_numbers`, and the
            `aside` of any other that is. `measure` names its value for the table of main results. `compared` names it
            for `dialoc compare`, if it means the same in every model. `method` and `paper` are as in a topic.
    """

    def declare(test: Test) -> Claim:
        CLAIMS[name] = Claim(name=name, test=test, placebo=placebo, **about)
        return CLAIMS[name]

    return declare


def verdict(contrast: str, wording: str, estimate: Estimate, found: bool | None, **details: Any) -> Finding:
    """What a claim's test returns.

    Args:
        contrast: What it is about. It opens the sentence.
        wording: A format string, which may use `estimate`, `value`, `control_value` and the `details`.
            A user's text goes in as a detail, and never into the wording itself.
        estimate: The number behind the claim.
        found: The result of the test, or None if it could not be made. The wording then says why.
        details: `control`, as its name and value; and what else the sentence names, such as the layer.
    """
    return finding(contrast, "", wording, estimate, found=found, **details)
