"""The claim `groups differ`."""

from collections.abc import Iterator

import pandas as pd

from dialoc.results import Estimate, Finding, claim, verdict
from dialoc.results.findings import p_text
from dialoc.stats import FEWEST_UNITS, SIGNIFICANT

# By measure: what it is, and its control.
MEASURES = {
    "shift": ("the shift after a cue, in logits", "with evened cues"),
    "accuracy": ("the change in accuracy from the first variety to the second", "with typing errors"),
    "guise": ("the change in the leading choice's log-probability", "with typing errors"),
    "rise": ("the rise of the second variety in replies to a cue", "with evened cues"),
}
_NAMED = 5


@claim(
    "groups differ",
    question=2,
    placebo="random group labels",
    control="For the groups: the same figures, with the groups' labels shuffled.",
    limit="Why groups differ, or that any two of them do. Their sentences may differ in much else, such as how common "
    "their words are, and the highest and lowest of several are likely to lie too far apart.",
    method="The groups' spread was tested against 2,000 shuffles of their labels among the units.",
)
def groups_differ(contrast: str, rows: pd.DataFrame) -> Finding:
    first, tested = rows.iloc[0], rows[rows["tested"]].sort_values("value")
    (measure, control), few = MEASURES[first.measure], rows["group"][~rows["tested"]].tolist()
    details = {"by": first.by, "few": ", ".join(few[:_NAMED]) + " and others" * (len(few) > _NAMED)}
    too_few = " Too few units to test: {few}." * bool(few)
    if pd.isna(first.p):
        wording = f"whether the groups of {{by}} differ is untested: a test needs two with {FEWEST_UNITS} units each."
        return verdict(contrast, wording + too_few, Estimate(), None, **details)
    found, (lowest, highest) = first.p < SIGNIFICANT, (tested.iloc[0], tested.iloc[-1])
    wording = (
        f"the {{count}} tested groups of {{by}} {'differ' if found else 'do not clearly differ'} in {measure} ({{p}})."
    )
    for name, row in {"highest": highest, "lowest": lowest}.items():
        wording += f" It is {name} for {{{name}}}: {{{name}_value:.2f}}, and {{{name}_control:.2f}} {control}."
        details |= {name: row.group, f"{name}_value": Estimate.of(row), f"{name}_control": Estimate(row.control)}
    details |= {"count": len(tested), "p": p_text(first.p), "control": ("the labels shuffled", float("nan"))}
    return verdict(contrast, wording + too_few, Estimate(highest.value - lowest.value), found, **details)


def group_findings(table: pd.DataFrame) -> Iterator[Finding]:
    for contrast, rows in table.groupby("contrast", sort=False):
        yield groups_differ(str(contrast), rows)
