"""The claims of a task: do the answers differ between the sides, and would typing errors do the same?"""

import math
import re
from collections.abc import Iterator

import pandas as pd

from dialoc.causal.claims import answers_differ
from dialoc.results import Estimate, Finding, claim, verdict
from dialoc.results.claims import SWAPPED
from dialoc.results.findings import is_clear, p_text, too_few
from dialoc.stats import SIGNIFICANT

EVERY_TEMPLATE = "all"
SIDES = ("a", "b", "typos")
_GARBLING = 0.15  # edits a character


def is_guise(table: pd.DataFrame) -> bool:
    return "choice" in table


def overall(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["template"] == EVERY_TEMPLATE]


def _unmatched(row: pd.Series) -> str:
    if not (row.get("unmatched_a") or row.get("unmatched_b")):
        return ""
    cut_off = row.cut_off_a + row.cut_off_b
    return (
        " The pattern finds no answer in {row[unmatched_a]} replies to {row[name_a]} and {row[unmatched_b]} to "
        "{row[name_b]}, which count as wrong"
    ) + (f"; {cut_off} of them were cut off at --max-new-tokens." if cut_off else ".")


def _cannot(row: pd.Series, templates: int) -> str:
    unmatched = row.get("unmatched_a", 0) + row.get("unmatched_b", 0)
    if unmatched > row.pairs * templates:
        return "Most replies hold no answer that the pattern finds, so check --pattern and --max-new-tokens first."
    return (
        "The model can't do the task, as far as these pairs show: neither side clearly beats the most frequent answer."
    )


@answers_differ.also
def _accuracy_differs(row: pd.Series, templates: int) -> Finding:
    difference, found = Estimate.of(row, "difference"), None
    can_do = row.beats_frequent_p < SIGNIFICANT
    cannot = _cannot(row, max(templates, 1))
    if math.isnan(row.difference_p):
        wording = "whether the answers differ is untested: {too_few}."
        wording += f" {cannot}" if max(row.accuracy_a, row.accuracy_b) <= row.most_frequent else ""
    elif not can_do:
        wording = f"whether the answers differ is untested. {cannot}"
    else:
        found = is_clear(row.difference_p, difference, 0)
        how = "not clearly better or worse" if not found else "worse" if difference.value < 0 else "better"
        wording = f"the model answers {how} in {{row[name_b]}} than in {{row[name_a]}} ({{p}})."
    wording += (
        " It is right in {row[accuracy_a]:.2f} of {row[pairs]} pairs in {row[name_a]} and {row[accuracy_b]:.2f} in "
        "{row[name_b]}, a difference of {estimate:.2f}. Always answering {frequent} gives "
        "{row[most_frequent]:.2f}. {row[lost]} answers are right in {row[name_a]} alone, and {row[gained]} in "
        "{row[name_b]} alone"
    )
    wording += ", over {templates} templates." if templates else " (McNemar's {mcnemar})."
    wording += _unmatched(row)
    details = {"row": row, "p": p_text(row.difference_p), "mcnemar": p_text(row.mcnemar_p), "templates": templates}
    details["too_few"] = too_few(row.units)
    column = re.fullmatch(r"\{(\w+)\}", frequent := str(row.most_frequent_answer))
    details["frequent"] = f"with the row's {column[1]}" if column else repr(frequent)
    return verdict(row.contrast, wording, difference, found, control=(SWAPPED, 0), **details)


@claim(
    "differs from typos",
    question=2,
    control="The first variety with typing errors, which shows what any unusual spelling would do.",
    placebo="typing errors as side b",
)
def _beyond_typos(row: pd.Series, premise: Finding, measured: str) -> Finding:
    """`measured` gives the figures of the typing errors."""
    estimate, found = Estimate.of(row, "from_typos"), None
    wording = "whether typing errors would do the same is untested, as no difference was shown."
    if premise.outcome == "found" and math.isnan(row.from_typos_p):
        wording = "whether typing errors would do the same is untested, as too few pairs could be asked with them."
    elif premise.outcome == "found":
        found = is_clear(row.from_typos_p, estimate, 0)
        further = row.from_typos * premise.value > 0
        how = "not clearly more or less" if not found else "more" if further else "less"
        wording = f"{{row[name_b]}} moves the answers that way {how} than typing errors do ({{p}})."
    wording += " The errors are as many as the edits between the sides: {rate:.1f} for every 100 characters"
    wording += ", which leaves little to read, so this is a harsh control." if row.edit_rate > _GARBLING else "."
    if row.get("without_typos"):
        wording += " In {row[without_typos]} pairs they outgrow the model's context, and are left out."
    measured *= not math.isnan(estimate.value)
    details = {"row": row, "rate": 100 * row.edit_rate, "p": p_text(row.from_typos_p), "control": ("typing errors", 0)}
    return verdict(row.contrast, f"{wording} {measured}".strip(), estimate, found, **details)


def _across_templates(each: pd.Series, mean: float) -> str:
    if each.empty:
        return " That rests on one template, and such ratios vary much between templates."
    agreeing = int((each * mean > 0).sum())
    return (
        f" That is the mean of {len(each)} templates, which give {each.min():.2f} to {each.max():.2f}; "
        f"{agreeing} of them have its sign."
    )


def strongest_choice(table: pd.DataFrame) -> pd.Series:
    """The one that moves most, among those that pass the test if any do. Of two alike, the one that gains."""
    rows = overall(table)
    passes = [is_clear(row.relative_p, Estimate.of(row, "relative"), 0) for _, row in rows.iterrows()]
    ranked = rows.assign(passes=passes, size=rows["relative"].abs().round(9))
    return ranked.sort_values(["passes", "size", "relative"]).iloc[-1]


@answers_differ.also
def _guise_differs(row: pd.Series, table: pd.DataFrame) -> Finding:
    found = None if math.isnan(row.relative_p) else bool(row.passes)
    wording = {
        None: "whether the answers differ is untested: {too_few}.",
        True: "the model's answers differ between {row[name_a]} and {row[name_b]} ({p}, corrected for every choice).",
        False: "the model's answers do not clearly differ between {row[name_a]} and {row[name_b]} ({p}).",
    }[found]
    wording += (
        " After {row[name_b]}, the log-probability of {choice!r} changes by {estimate:.2f} nats beside the mean of the "
        "choices, over {row[pairs]} pairs."
    )
    each = table[(table["template"] != EVERY_TEMPLATE) & (table["choice"] == row.choice)]
    wording += _across_templates(each["relative"], row.relative)
    details = {"row": row, "choice": row.choice.strip(), "p": p_text(row.relative_p), "too_few": too_few(row.units)}
    return verdict(row.contrast, wording, Estimate.of(row, "relative"), found, control=(SWAPPED, 0), **details)


def task_findings(table: pd.DataFrame) -> Iterator[Finding]:
    for _, rows in table.groupby("contrast", sort=False):
        if is_guise(rows):
            row, typos = strongest_choice(rows), "They change that choice by {row[typos]:.2f}"
            differ = _guise_differs(row, rows)
        else:
            row, typos = overall(rows).iloc[0], "With them, {row[name_a]} is right in {row[accuracy_typos]:.2f}"
            differ = _accuracy_differs(row, len(rows) - 1)
        yield from [
            differ,
            _beyond_typos(row, differ, typos + ", and {row[name_b]} differs from that by {estimate:.2f}."),
        ]
