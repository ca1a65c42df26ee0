"""The claims about what a variety costs."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from dialoc.cues.claims import follows_cue
from dialoc.results import Estimate, Finding, Retelling, claim, verdict
from dialoc.results.claims import SWAPPED, Measure, Plain
from dialoc.results.findings import is_clear, p_text, too_few
from dialoc.results.frames import rows_of
from dialoc.stats import SIGNIFICANT

_BITS = Measure("Bits, second variety over first", spec=".3f")
_ADVICE = (
    "So `patching --at cue` and `steering` are worth running.",
    "So the later analyses would not be about the variety. Try more pairs or a larger model first.",
)


def _cost_in_words(told: Retelling) -> str:
    row = told.rows("ratios").iloc[0]
    tokens, typos = Estimate(row.tokens_ratio), Estimate(row.typos_ratio)
    evidence = (
        f"The same {row.pairs} sentences take {told.estimate:.3f} times the bits, and {tokens:.2f} times the tokens."
    )
    return evidence + (f" As many typing errors take {typos:.3f} times the bits." if pd.notna(row.typos_ratio) else "")


def _more_plainly(told: Retelling) -> Plain:
    row, model, (a, b, *_) = told.rows("ratios").iloc[0], told.run.model_name, told.sides
    has_yardstick = pd.notna(row.yardstick_ratio_low)
    if told.found:
        length = ", which its length may explain" if row.tokens_ratio >= told.estimate.low else ""
        short = f"{b} is harder for {model} to predict than {a}{length}."
    else:
        short = (
            f"{b} is not clearly harder for {model} to predict than {f'a rewording of {a}' if has_yardstick else a}."
        )
    evidence = _cost_in_words(told)
    evidence += f" A mere rewording takes {told.control:.3f} times the bits." if has_yardstick else ""
    return short[0].upper() + short[1:], evidence


def _less_plainly(told: Retelling) -> Plain:
    short = f"{told.sides.b} is easier for {told.run.model_name} to predict than {told.sides.a}."
    return short[0].upper() + short[1:], _cost_in_words(told)


def _cost_in_brief(told: Retelling) -> str:
    extra = told.estimate.value - 1
    amount = format(Estimate(abs(extra)), ".0%" if abs(extra) > 0.01 else ".1%")
    return f"That text is {amount} {'more' if extra > 0 else 'less'} surprising."


def _cost_measure(told: Retelling) -> Measure | None:
    return None if _is_cheaper(told.rows("ratios").iloc[0]) else _BITS


def _measured(row: pd.Series) -> tuple[str, dict[str, Any]]:
    """The wording of the figures, and its details."""
    wording = (
        " It takes {estimate:.3f} times the bits and {tokens:.3f} times the tokens, and costs more in a share of "
        "{share:.2f} of {row[pairs]} pairs."
    )
    if pd.notna(row.typos_ratio):
        wording += " As many typing errors as there are edits between the sides take {typos:.3f} times the bits."
    if row.only_length:
        wording += " In {row[only_length]} pairs the sides differ only in length, and the test leaves those out."
    details = {"a": row.name_a, "b": row.name_b, "row": row, "p": p_text(row.p), "too_few": too_few(row.units)}
    details |= {name: Estimate.of(row, f"{name}_ratio") for name in ("tokens", "typos")}
    return wording, details | {"share": Estimate.of(row, "share"), "control": (SWAPPED, 1.0)}


def _is_cheaper(row: pd.Series) -> bool:
    return row.p < SIGNIFICANT and row.tested_excess < 0 and row.bits_ratio_high < 1


@claim(
    "costs more",
    question=2,
    control="For the cost: the same pairs with the two varieties swapped at random, which gives 1 times the bits.",
    limit="Why a variety costs more, if it does. A longer or freer translation costs more too.",
    plainly=_more_plainly,
    measure=_cost_measure,
    compared="the ratio of bits",
    aside=_cost_in_brief,
)
def costs_more(row: pd.Series) -> Finding:
    ratio, paraphrases = Estimate.of(row, "bits_ratio"), Estimate.of(row, "yardstick_ratio")
    (measured, details), has_yardstick = _measured(row), not math.isnan(paraphrases.low)
    above_a = row.p < SIGNIFICANT and row.tested_excess > 0 and ratio.low > 1
    found: bool | None = above_a and (not has_yardstick or ratio.exceeds(paraphrases))
    if math.isnan(row.p):
        found, wording = None, "whether {b} costs more than {a} is untested: {too_few}."
    elif found:
        wording = "{b} costs the model more than {a} ({p})."
    elif above_a:
        wording = "{b} does not clearly cost the model more than a rewording does, though more than {a} ({p})."
    elif _is_cheaper(row):
        wording = "{b} does not cost the model more than {a}."
    else:
        wording = "{b} does not clearly cost the model more than {a} ({p})."
    if has_yardstick:
        measured += " The paraphrases of {row[yardstick]} take {paraphrases:.3f} times the bits."
        details |= {"paraphrases": paraphrases, "control": ("paraphrases", paraphrases.value)}
    elif row.yardstick:
        measured += " {row[yardstick]} has too few pairs to serve as a yardstick."
    return verdict(row.contrast, wording + measured, ratio, found, **details)


@claim(
    "costs less",
    question=2,
    control="For the cost: the same pairs with the two varieties swapped at random, which gives 1 times the bits.",
    limit="Why a variety costs less. A shorter or plainer translation costs less too.",
    plainly=_less_plainly,
    measure=_BITS,
    aside=_cost_in_brief,
)
def costs_less(row: pd.Series) -> Finding:
    """It is listed only where it is found."""
    (measured, details), ratio = _measured(row), Estimate.of(row, "bits_ratio")
    return verdict(
        row.contrast, "{b} costs the model less than {a} ({p})." + measured, ratio, _is_cheaper(row), **details
    )


def rates_by_cue(rows: pd.DataFrame) -> dict[str, Estimate]:
    return {row.cue: Estimate.of(row, "rate") for _, row in rows.iterrows()}


def gap_findings(
    ratios: pd.DataFrame, preferences: pd.DataFrame, rates: pd.DataFrame, passed_over: Mapping[str, Mapping[str, int]]
) -> Iterator[Finding]:
    for (_, costs), (_, cued) in zip(ratios.iterrows(), preferences.iterrows(), strict=True):
        by_cue = rates_by_cue(rows_of(rates, costs.contrast))
        yield costs_more(costs)
        yield from [costs_less(costs)] if _is_cheaper(costs) else []
        yield follows_cue(cued, (costs.name_a, costs.name_b), passed_over[costs.contrast], _ADVICE, by_cue)


@claim("gap changes", placebo="before and after exchanged at random")
def gap_changes(row: pd.Series, measure: str, names: tuple[str, str]) -> Finding:
    change = Estimate.of(row, "change")
    found = None if math.isnan(row.p) else is_clear(row.p, change, 0)
    wording = {
        None: f"whether {measure} changes is untested: {{too_few}}.",
        True: f"{measure} {'rises' if change.value > 0 else 'falls'} ({{p}} after Holm's correction).",
        False: f"{measure} does not clearly change ({{p}}).",
    }[found]
    wording += " It goes from {row[before]:.2f} to {row[after]:.2f} {unit}, a change of {estimate:.2f}." * bool(
        row.units
    )
    details = {"a": names[0], "b": names[1], "row": row, "p": p_text(row.p), "too_few": too_few(row.units)}
    unit = "bits a sentence" if row.measure.startswith("bits") else "logits"
    return verdict(row.contrast, wording, change, found, control=("no change", 0), unit=unit, **details)
