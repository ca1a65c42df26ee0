"""Whether the sides differ at all in a measure: the premise of every patch on answers or on a metric."""

import math

import pandas as pd

from dialoc.cues.claims import follows_cue
from dialoc.results import Estimate, Finding, Retelling, claim, verdict
from dialoc.results.claims import SWAPPED, Measure
from dialoc.results.findings import is_clear, p_text, too_few

ANSWERS = "the lead of side b's answer over side a's"


@claim("metric differs")
def metric_differs(row: pd.Series, measure: str, reverse: bool = False, unit: str = "") -> Finding:
    found = None if math.isnan(row.p) else is_clear(row.p, Estimate.of(row, "gap"), 0)
    wording = {
        None: "whether {measure} differs between the sides is untested: {too_few}.",
        True: "{measure} is {way} after side {sides[1]} than after side {sides[0]} ({p}).",
        False: "{measure} does not clearly differ between the sides ({p}).",
    }[found]
    if row.points:
        wording += " It changes by {estimate:.3g}{unit}, and rises in a share of {share:.2f} of {points} cases."
    details = {"measure": measure, "way": "higher" if row.gap > 0 else "lower", "share": Estimate.of(row, "share")}
    details |= {"points": row.points, "p": p_text(row.p), "too_few": too_few(row.units)}
    details |= {"sides": "ba" if reverse else "ab", "unit": unit}
    return verdict(row.contrast, wording, Estimate.of(row, "gap"), found, control=(SWAPPED, 0), **details)


def _answer_measure(told: Retelling) -> Measure | None:
    """A matched guise is about each model's own strongest choice, so its values do not compare."""
    return None if "choice" in told.run.table("scores") else Measure("Accuracy, second variety less first")


@claim(
    "answers differ",
    question=2,
    control="The same pairs with the two varieties swapped at random.",
    limit="That the same holds for other questions, or other ways of asking them.",
    brief="{model} answers differently in {b}",
    rank=1,
    measure=_answer_measure,
    compared="the second variety's accuracy less the first's",
)
def answers_differ(row: pd.Series) -> Finding:
    # Reversing swaps the two answers as well, which leaves the sentence about them true as it is.
    return metric_differs.test(row, ANSWERS, unit=" nats")


def shift_finding(row: pd.Series, measure: str, reverse: bool = False) -> Finding:
    return answers_differ(row) if measure == ANSWERS else metric_differs(row, measure, reverse)


def why_untested(premise: Finding) -> str:
    """Of what rests on a premise that was not found, to follow "as"."""
    return "the model is not shown to follow the cue" if premise.claim == follows_cue.name else "no shift was shown"
