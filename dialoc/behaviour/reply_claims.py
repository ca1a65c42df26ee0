"""The claim `replies follow`."""

from collections.abc import Callable, Iterator, Mapping

import pandas as pd

from dialoc.results import Estimate, Finding, Retelling, claim, verdict
from dialoc.results.claims import Measure, Plain
from dialoc.results.findings import is_clear, p_text
from dialoc.results.frames import rows_of
from dialoc.results.sides import Sides
from dialoc.stats import FEWEST_UNITS

_SHARES = (
    "Of the words that mark a side, {b} has {rates[none]:.0%} with no cue, {rates[a]:.0%} after {a}, and "
    "{rates[b]:.0%} after {b}."
)
_EVENED = (
    " With typing errors that make both cues as surprising, it has {rates[a_evened]:.0%} and {rates[b_evened]:.0%}."
)


def _shares(rates: pd.DataFrame) -> dict[str, Estimate]:
    return {row.cue: Estimate(row.rate) for row in rates.itertuples()}


def drift_in_words(drift: pd.DataFrame, left_out: str) -> str:
    if drift.empty:
        return f" Drift is left out, as {left_out}." if left_out else ""
    between = drift["filler_tokens"].round().astype(int)  # whole sentences can be far from what was asked for
    held, lost = between[drift["holds"]], between[~drift["holds"]]
    if drift["p"].isna().all():
        return f" Drift is untested, as fewer than {FEWEST_UNITS} distinct cues and choices can be paired."
    if held.empty:
        return " In the test of drift, the cue is not shown to hold even with no other text before the choice."
    reach = f"across {held.max()} tokens of other text" if held.max() else "with no other text between"
    further = f", but is not shown to across {lost.min()} tokens" if len(lost) else ""
    untried = f" Longer stretches are left out, as {left_out}." if left_out and lost.empty else ""
    return f" A cue still shifts a single choice {reach}{further}.{untried}"


def _outcome(test: pd.Series) -> tuple[bool | None, str]:
    untested = "whether the replies follow a cue is untested: "
    if not test.counter_sees:
        return None, untested + (
            "the counter of marks is not shown to tell the sides apart in held-out sentences. It finds a mark of {b} "
            "in {seen:.0%} of those in {b}, and in {mistyped:.0%} of those with typing errors. A word list, or a "
            "longer one, may help: see --words."
        )
    if pd.isna(test.rise_p) or pd.isna(test.evened_p):
        return None, untested + (
            f"a test needs marks after {FEWEST_UNITS} distinct cues and prompts, and there are {{units}}. Add a word "
            "list with --words, or raise --samples."
        )
    if not is_clear(test.rise_p, Estimate.of(test, "rise"), 0):
        return False, "the replies do not clearly follow the cue: no rise in the share of {b} is shown."
    if not is_clear(test.evened_p, Estimate.of(test, "evened"), 0):
        return (
            False,
            "the replies do not clearly follow the cue: the rise is not shown to be more than noise would give.",
        )
    return True, "the replies follow the cue."


def _plainly(told: Retelling) -> Plain:
    model, (a, b, *_) = told.run.model_name, told.sides
    short = f"After a sentence in {b}, {model} {'writes' if told.found else 'is not shown to write'} more {b}"
    rates = told.rows("rates")
    evidence = (_SHARES + _EVENED).format(a=a, b=b, rates=_shares(rates))
    evidence += f" That rests on {rates['marks'][rates['cue'].isin(['a', 'b'])].sum()} marks after the real cues."
    evidence += drift_in_words(told.rows("drift"), told.rows("test").iloc[0].drift_left_out)
    return f"{short}{', and more' if told.found else ''} than typing errors would make it.", evidence


@claim(
    "replies follow",
    question=2,
    control="For the replies: the same prompts after the other variety, and after typing errors that surprise the "
    "model as much.",
    limit="That the replies are good text in that variety. Only the listed words are counted, and most replies may "
    "hold none. A word of the prompt does not count, but its change of letters may still be copied.",
    plainly=_plainly,
    brief="{model} writes more {b} after reading it",
    rank=2,
    measure=Measure("Rise of the second variety's share in replies, without surprise"),
    compared="the rise after an evened cue",
)
def replies_follow(test: pd.Series, rates: pd.DataFrame, drift: pd.DataFrame, sides: Sides) -> Finding:
    found, wording = _outcome(test)
    if found is not None and rates["marks"].all():  # a share of a few marks would mislead
        wording += f" {_SHARES}{_EVENED}"
    if found is not None:
        wording += " With the evened cues, its share rises by {estimate:.2f} ({p}, over {units} distinct cues)."
    details = {"a": sides.a, "b": sides.b, "rates": _shares(rates), "drift": drift_in_words(drift, test.drift_left_out)}
    details |= {"seen": test.counter_seen_in_b, "mistyped": test.counter_seen_in_typos, "p": p_text(test.evened_p)}
    details["units"] = min(test.rise_units, test.evened_units)
    rise = Estimate.of(test, "evened") if test.counter_sees else Estimate()
    control = ("typing errors that are as surprising", 0)
    return verdict(test.contrast, wording + "{drift}", rise, found, control=control, **details)


def reply_findings(table: Callable[[str], pd.DataFrame], sides: Mapping[str, Sides]) -> Iterator[Finding]:
    for _, test in table("test").iterrows():
        rates, drift = (rows_of(rows, test.contrast) for rows in map(table, ("rates", "drift")))
        yield replies_follow(test, rates, drift, sides[test.contrast])
