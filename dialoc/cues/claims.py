"""The claim `follows cue`, on which `gap`, patching at cues, circuits and steering all rest."""

from collections.abc import Mapping, Sequence
from enum import Enum

import pandas as pd

from dialoc.inference import Units
from dialoc.results import Estimate, Finding, Retelling, claim, verdict
from dialoc.results.claims import Measure, Plain
from dialoc.results.findings import p_text, too_few
from dialoc.stats import SIGNIFICANT

EVERY_WORD = "(all)"
CUE_PS = ["p", "evened_all_p", "evened_p", "unshared_p"]  # the model follows the cue only if all pass
STRONG = 0.7  # the share of cases below which the sentence calls an effect weak
_CONTROL = ("typing errors that are as surprising", 0)


class CueVerdict(Enum):
    """Each is the opening of its sentence."""

    FOLLOWS = "the model follows the cue"
    NO_SHIFT = "the model does not clearly follow the cue: no shift is shown"
    NOISE = "the model does not clearly follow the cue: the shift is not shown to be more than noise would give"
    COPYING = "the model does not clearly follow the cue: the shift may be only a copying of letters"
    FEW_CHOICES = "whether the model follows a cue is untested: {too_few}"
    FEW_EVENED = (
        "whether the model follows a cue is untested: noise cannot be ruled out, as too few cues could be evened"
    )
    FEW_UNSHARED = (
        "whether the model follows a cue is untested: copying cannot be ruled out, as too few choices have a cue "
        "without their own change of letters"
    )
    OLDER = "whether the model follows a cue is untested: an older dialoc measured it without a control for noise"

    @property
    def found(self) -> bool | None:
        outcomes = {
            CueVerdict.FOLLOWS: True,
            CueVerdict.NO_SHIFT: False,
            CueVerdict.NOISE: False,
            CueVerdict.COPYING: False,
        }
        return outcomes.get(self)


def preferences(contrast: str, cases: pd.DataFrame, seed: int) -> pd.DataFrame:
    """From cases with `m_a`, `m_b` and `unit`; and `cue_unit`, if they have a cue."""
    shifts, units = cases["m_b"] - cases["m_a"], Units.of(cases, seed)
    share = units.share(shifts > 0)
    row = {"contrast": contrast, "words": EVERY_WORD, "points": len(cases)}
    row |= {"share": share.value, "low": share.low, "high": share.high} | units.mean(shifts).columns("gap")
    return pd.DataFrame([row | {"units": units.count, "p": units.swap_p(shifts)}])


def _shift_columns(name: str, cases: pd.DataFrame, suffix: str, seed: int) -> dict[str, float]:
    shifts, units = cases[f"m_b{suffix}"] - cases[f"m_a{suffix}"], Units.of(cases, seed)
    test = {f"{name}_p": units.swap_p(shifts), f"{name}_units": units.count, f"{name}_points": len(cases)}
    return units.mean(shifts).columns(name) | test


def cue_test(contrast: str, cases: pd.DataFrame, seed: int) -> pd.DataFrame:
    """`preferences`, with three more shifts.

    `evened_all` is after the evened cues. On the cases that share no edit with their cue, `unshared` is after the real
    cues, and `evened` after the evened ones.
    """
    is_evened, is_unshared = cases["m_a_evened"].notna(), ~cases["shares_edit"]
    columns = _shift_columns("evened", cases[is_evened & is_unshared], "_evened", seed)
    columns |= _shift_columns("evened_all", cases[is_evened], "_evened", seed)
    columns |= _shift_columns("unshared", cases[is_unshared], "", seed)
    return preferences(contrast, cases, seed).assign(**columns, cues_not_evened=cases["cue_id"][~is_evened].nunique())


def cue_verdict(row: pd.Series) -> CueVerdict:
    """From a row of `cue_test`: the first part of the test that fails, if one does."""
    if "evened" not in row:
        return CueVerdict.OLDER
    parts = [
        ("gap", row.p, CueVerdict.FEW_CHOICES, CueVerdict.NO_SHIFT),
        ("evened_all", row.evened_all_p, CueVerdict.FEW_EVENED, CueVerdict.NOISE),
        ("evened", row.evened_p, CueVerdict.FEW_UNSHARED, CueVerdict.COPYING),
        ("unshared", row.unshared_p, CueVerdict.FEW_UNSHARED, CueVerdict.COPYING),
    ]
    for shift, p, without_test, failed in parts:
        if pd.isna(p):
            return without_test
        if not (p < SIGNIFICANT and Estimate.of(row, shift).low > 0):
            return failed
    return CueVerdict.FOLLOWS


def _shifts_in_words(row: pd.Series) -> str:
    if not row.points:
        return ""
    wording = " A cue in {b} shifts the choice toward {b} by {real:.2f} logits, over {row[points]} cases."
    if row.get("evened_all_points"):
        wording += " With typing errors that make both cues as surprising, the shift is {evened_all:.2f}"
        if 0 < row.evened_points < row.evened_all_points:
            wording += "; and in the {row[evened_points]} cases whose cue lacks the choice's own change of letters, it "
            wording += "is {estimate:.2f}, from {unshared:.2f} with the real cues"
        wording += "." if pd.isna(row.evened_p) else " ({p}, over {row[evened_units]} distinct choices)."
    if row.get("tested_with", 1) > 1:
        wording += " The test has Holm's correction over the corpus's {row[tested_with]} contrasts."
    if row.get("cues_not_evened"):
        wording += " In {row[cues_not_evened]} pairs the cue could not be evened."
    return wording


def _rates_in_words(told: Retelling) -> str:
    if "rates" not in told.run.tables:
        return ""
    rate, (a, b, *_) = {row.cue: Estimate(row.rate) for row in told.rows("rates").itertuples()}, told.sides
    return (
        f"It picks the word of {b} in {rate['none']:.0%} of choices with no cue, in {rate['a']:.0%} after a sentence "
        f"in {a}, and in {rate['b']:.0%} after one in {b}. After {a} with typing errors, it does so in "
        f"{rate['noise']:.0%}. "
    )


def _rise_in_words(told: Retelling) -> str:
    rate = {row.cue: Estimate(row.rate) for row in told.rows("rates").itertuples()}
    return f"from {rate['a']:.0%} of choices to {rate['b']:.0%}"


def _plainly(told: Retelling) -> Plain:
    row, model, b = told.rows("preferences").iloc[0], told.run.model_name, told.sides.b
    if told.run.settings.get("reverse"):
        return None
    weakly, leans = ", though weakly" if row.share < STRONG else "", f"After a sentence in {b}, {model} leans further"
    short = {
        CueVerdict.FOLLOWS: f"{leans} toward {b} in the next one{weakly}, and more than typing errors would make it.",
        CueVerdict.NO_SHIFT: f"A sentence in {b} is not shown to make {model} lean toward {b} in the next one.",
        CueVerdict.NOISE: f"{leans} toward {b}, but not clearly more than typing errors would make it.",
        CueVerdict.COPYING: f"{leans} toward {b}, but it may only be copying letters.",
    }[cue_verdict(row)]
    evidence = f"{_rates_in_words(told)}The cue shifts the choice by {Estimate.of(row, 'gap'):.2f} logits. "
    if row.evened_points:
        evidence += f"With surprise and copying ruled out, the shift is {told.estimate:.2f}."
    if row.get("tested_with", 1) > 1:
        evidence += f" The test allows for having tried {row.tested_with} contrasts, and the intervals do not."
    return short, evidence.strip()


@claim(
    "follows cue",
    question=2,
    control="For the cue: typing errors that surprise the model as much. Cases in which the cue shows the choice's "
    "own change of letters are left out, since the model could copy it.",
    limit="That the model understands the variety, or writes it well, or tells it from a related one. The test errs "
    "toward no. If none is found, a larger model or more pairs may still show one. The choice is at the first "
    "word in which a pair differs, and in free translations that word need not mark the variety.",
    plainly=_plainly,
    brief="{model} leans toward {b} after reading it",
    rank=0,
    in_numbers=_rise_in_words,
    measure=Measure("Shift of a choice after a cue, without surprise or copying, in logits"),
    compared="the shift after an evened cue",
    paper="spelling",
)
def follows_cue(
    row: pd.Series,
    names: Sequence[str],
    passed_over: Mapping[str, int],
    advice: tuple[str, str],
    by_cue: Mapping[str, Estimate] | None = None,
) -> Finding:
    """From a row of `cue_test`. `advice` ends the sentence: the first if the cue is followed, else the second."""
    outcome = cue_verdict(row)
    wording = outcome.value + (", though weakly." if outcome.found and row.share < STRONG else ".")
    if by_cue and row.points:
        wording += (
            " It picks the word of {b} in {rates[none]:.0%} of choices with no cue, {rates[a]:.0%} after {a}, and "
            "{rates[b]:.0%} after {b}."
        )
        wording += " After {a} with typing errors, it does so in {rates[noise]:.0%}." * bool(row.evened_all_points)
    wording += _shifts_in_words(row) + "{reasons}"
    wording += "" if outcome.found is None else f" {advice[0] if outcome.found else advice[1]}"
    details = {"a": names[0], "b": names[1], "row": row, "rates": by_cue, "real": Estimate.of(row, "gap")}
    details["reasons"] = "".join(f" In {count} pairs {reason}." for reason, count in passed_over.items())
    details["too_few"], shift = too_few(row.units, "choices"), Estimate()
    if outcome is not CueVerdict.OLDER:
        details |= {name: Estimate.of(row, name) for name in ("evened_all", "unshared")} | {"p": p_text(row.evened_p)}
        shift = Estimate.of(row, "evened")
    return verdict(row.contrast, wording, shift, outcome.found, control=_CONTROL, **details)
