"""The claims about a route."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from dialoc import stats
from dialoc.causal.claims import why_untested
from dialoc.circuits.claims import premise
from dialoc.results import Estimate, Finding, Retelling, claim, verdict
from dialoc.results.claims import Measure, Plain
from dialoc.results.findings import p_text, too_few
from dialoc.results.frames import rows_of
from dialoc.stats import SIGNIFICANT

SPAN_NAMES = {
    "before": "the text before the first difference",
    "word": "the differing words",
    "rest": "the rest of that sentence",
    "start": "the text that follows it",
    "last": "the last token",
}
_METHODS = {"mean": "the mean difference", "learned": "a learned subspace", "sae": "the SAE's leading features"}


def crossings(spans: pd.DataFrame) -> tuple[int | None, int | None]:
    """The layer by which half of the shift has left `word`, and that by which half has reached `last`."""
    word, last = (spans[spans["span"] == span].set_index("layer")["recovered"] for span in ("word", "last"))
    left = word.index[(word < 0.5) & (word.cummax() >= 0.5)]
    return min(left, default=None), min(last.index[last >= 0.5], default=None)


def _journey(spans: pd.DataFrame) -> str:
    """The layers are read off the estimates, and have no test of their own."""
    (left, arrived), differs = crossings(spans), spans["last_differs"].iloc[0]
    if differs == 1:
        return "The last token itself differs in every case, so nothing shows a way to it."
    text = f"Half of the shift has left the differing words by about layer {left}"
    text = "After no layer do the differing words alone hold half of the shift" if left is None else text
    text += "." if arrived is None else f", and half has reached the last token by about layer {arrived}."
    if differs:
        text += f" In {differs:.0%} of the cases the last token itself differs, and is not counted among those words."
    return text


def _strongest(spans: pd.DataFrame) -> pd.Series:
    """Of those that pass the test, if any do; and of the differing words, if they do and hold half of the shift."""
    tested = spans[(spans["span"] != "last") | (spans["layer"] < spans["layer"].max())]
    passes = (tested["lead_p"] < SIGNIFICANT) & (tested["low"] > tested["null"].clip(lower=0))
    ranked = tested.assign(passes=passes, is_word=(tested["span"] == "word") & (tested["recovered"] >= 0.5))
    return ranked.sort_values(["passes", "is_word", "recovered"]).iloc[-1]


def _span_measure(told: Retelling) -> Measure | None:
    if (spans := told.rows("spans")).empty:
        return None
    row = _strongest(spans)
    return Measure("Share of the shift in one part of the text", f"{SPAN_NAMES[row.span]}, layer {row.layer}")


def _span_plainly(told: Retelling) -> Plain:
    spans, model = told.rows("spans"), told.run.model_name
    row = _strongest(spans)
    if not told.found:
        return f"No part of the text is shown to carry more of the effect in {model} than typing errors do.", ""
    return (
        f"In {model}, the effect of {told.sides.b} can be traced to {SPAN_NAMES[row.span]}. {_journey(spans)}",
        f"At layer {row.layer} {told.layers}, a patch at {SPAN_NAMES[row.span]} brings over {told.estimate:.0%} of it, "
        f"and one from a sentence with typing errors {told.control:.0%}.",
    )


@claim(
    "span carries",
    question=4,
    control="For a part of the text: the same part, taken from the first variety with typing errors.",
    limit="That the parts add up: where two hold the same thing, each recovers it.",
    plainly=_span_plainly,
    brief="the effect of {b} can be traced to one part of the text in {model}",
    rank=1,
    measure=_span_measure,
)
def span_carries(spans: pd.DataFrame) -> Finding:
    row = _strongest(spans)
    found = None if pd.isna(row.lead_p) else bool(row.passes)
    wording = {
        None: "whether a span carries the shift is untested: {why}.",
        True: "a span carries more of the shift than typing errors do ({p}, corrected for every layer and span).",
        False: "no span clearly carries more of the shift than typing errors do ({p}).",
    }[found]
    wording += " Splicing in {name} at layer {layer} recovers {estimate:.2f}"
    wording += "." if pd.isna(row.null) else ", against {control_value:.2f} from typing errors."
    wording += " {journey}" if found else ""
    why = "no case has room for its control" if pd.isna(row.null) else too_few(row.units)
    details = {"name": SPAN_NAMES[row.span], "layer": row.layer, "p": p_text(row.lead_p), "journey": _journey(spans)}
    control = ("typing errors", row.null)
    return verdict(row.contrast, wording, Estimate.of(row, "recovered"), found, control=control, why=why, **details)


def passes(row: pd.Series, random: pd.Series, p: float) -> bool:
    is_above = row.low > max(0, random.recovered) and row.removed_low > max(0, random.removed)
    return bool(p < SIGNIFICANT and is_above and row.draws_beaten == row.draws)


def control_of(row: pd.Series, directions: pd.DataFrame) -> pd.Series:
    alike = (directions[["layer", "span", "rank"]] == row[["layer", "span", "rank"]]).all(axis=1)
    return directions[alike & (directions["method"] == "random")].iloc[0]


def _amount(row: pd.Series) -> str:
    return "most" if min(row.low, row.removed_low) > 0.5 else "part"


def _overshoots(row: pd.Series) -> bool:
    return row.low > max(row.whole_span, row.removed_high)


def _direction_plainly(told: Retelling) -> Plain:
    row = told.rows("directions").query("chosen").iloc[told.place]
    count = "one direction" if row["rank"] == 1 else f"a set of {row['rank']} directions"
    holds = f"holds {_amount(row)} of" if told.found else "is not shown to hold"
    evidence = f"It is {_METHODS[row.method]}. On held-out pairs, exchanging it brings over {told.estimate:.0%}, and "
    evidence += f"removing it takes away {Estimate.of(row, 'removed'):.0%}. Random ones bring over {told.control:.0%}."
    if _overshoots(row):
        evidence += " The exchange overshoots what that part of the text holds, so go by the removal."
    return f"In {SPAN_NAMES[row.span]} at layer {row.layer}, {count} {holds} the effect of {told.sides.b}.", evidence


@claim(
    "direction carries",
    question=4,
    control="For a direction: 20 random ones, or random subspaces of the same rank.",
    limit="That the direction stands for the variety and nothing else, or that no other direction would do.",
    plainly=_direction_plainly,
)
def direction_carries(row: pd.Series, random: pd.Series, p: float) -> Finding:
    found = None if math.isnan(p) else passes(row, random, p)
    what = _METHODS[row.method] + (f" of rank {row['rank']}" if row.method == "learned" else "")
    what = f"the SAE's top {row['rank']} features" if row.method == "sae" and row["rank"] > 1 else what
    wording = {
        None: "whether the shift is carried by {what} is untested: in the held-out half, {too_few}.",
        True: "in {name} at layer {row[layer]}, {amount} of the shift is carried by {what}.",
        False: "in {name} at layer {row[layer]}, the shift is not clearly carried by {what}.",
    }[found]
    wording += (
        " On held-out units, exchanging it recovers {estimate:.2f} and removing it takes away {removed:.2f}, against "
        "{control_value:z.2f} and {random[removed]:z.2f} for random ones"
    )
    test = " ({p} after Holm's correction; it beats {row[draws_beaten]:.0f} of {row[draws]:.0f})."
    wording += "." if found is None else test
    if _overshoots(row):
        wording += " The exchange overshoots, since the whole span recovers only {row[whole_span]:.2f}: go by removal."
    if row.left_out:
        wording += " That leaves out {row[left_out]:.0f} of the cases, which have no token there but the first."
    details = {"what": what, "name": SPAN_NAMES[row.span], "row": row, "random": random, "p": p_text(p)}
    details |= {"amount": _amount(row), "too_few": too_few(row.units)}
    details |= {"removed": Estimate.of(row, "removed"), "control": ("random subspaces", random.recovered)}
    return verdict(row.contrast, wording, Estimate.of(row, "recovered"), found, **details)


def direction_findings(directions: pd.DataFrame) -> list[Finding]:
    """Of each method at its chosen rank, in each place."""
    chosen = directions[directions["chosen"].astype(bool)]
    both_ways = np.maximum(chosen["lead_p"], chosen["removed_p"]).astype(float)
    corrected = zip(chosen.iterrows(), stats.holm(both_ways.tolist()), strict=True)
    return [direction_carries(row, control_of(row, directions), p) for (_, row), p in corrected]


def route_findings(table: Callable[[str], pd.DataFrame], about: Mapping[str, Mapping[str, Any]]) -> Iterator[Finding]:
    for _, row in table("preferences").iterrows():
        yield (shifts := premise(row, about[row.contrast], "route"))
        spans, directions = (rows_of(rows, row.contrast) for rows in map(table, ("spans", "directions")))
        without_case = "one half has no case for it, or the model has one layer"
        why = without_case if shifts.outcome == "found" else why_untested(shifts)
        if len(spans):
            yield span_carries(spans)
        else:
            yield span_carries.untested(row.contrast, f"whether a span carries the shift is untested, as {why}.")
        untested = direction_carries.untested(row.contrast, f"whether a direction carries it is untested, as {why}.")
        yield from direction_findings(directions) or [untested]
