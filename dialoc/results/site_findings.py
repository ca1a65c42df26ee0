"""Findings of patching at cues or decision points, or of a block's parts."""

import math
from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from dialoc.results.cues import EVERY_WORD, FOLLOWS, follows_cue
from dialoc.results.findings import SIGNIFICANT, Estimate, Finding, finding, is_clear, p_text, too_few

PassedOver = Mapping[str, Mapping[str, int]]  # by contrast and reason
ANSWERS = "the lead of side b's answer over side a's"
_UNRELATED = ("unrelated sentence", "an unrelated sentence")  # the null as a control's name, and in a sentence
_ANOTHER_PAIR = ("another pair", "another pair's sentence")


def valued(curves: pd.DataFrame) -> pd.DataFrame:
    return curves.rename(columns={"mean": "value", "transfer": "value"})


def overall_of(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["words"] == EVERY_WORD] if "words" in table else table


def strongest_sites(curves: pd.DataFrame, null: pd.DataFrame | None = None) -> pd.DataFrame:
    """Each contrast's site with the most transfer, and the null's there."""
    curves = overall_of(valued(curves)).dropna(subset="value")
    best = curves.loc[curves.groupby("contrast", sort=False)["value"].idxmax()]
    keys = [name for name in ("contrast", "layer", "head") if name in best]
    if null is not None and "null" not in best:  # older runs keep it in a table of its own
        best = best.merge(overall_of(valued(null))[[*keys, "value"]].rename(columns={"value": "null"}), how="left")
    sites = "layer " + best["layer"].astype(str) + (" head " + best["head"].astype(str) if "head" in best else "")
    return best.assign(site=sites)


def _against_null(row: pd.Series, claim: str, opening: str, null: tuple[str, str], **details: object) -> Finding:
    """Tests the transfer in a row of curves against the null's."""
    transfer, found = Estimate.of(row), None
    if pd.isna(row.get("null")):
        wording = f"untested, as there is no null to set beside it. {opening}: {{estimate:.2f}}."
    else:
        measured = f"{opening}: {{estimate:.2f}}, against {{control_value:.2f}} from {null[1]}"
        details |= {"too_few": too_few(row.units), "p": p_text(row.lead_p)}
        if pd.isna(row.lead_p):
            wording = f"the lead over the null is untested: {{too_few}}. {measured}."
        else:
            found = row.lead_p < SIGNIFICANT and transfer.low > max(0, row.null)
            verdict = "more" if row.lead_p < SIGNIFICANT else "not clearly more"
            wording = f"{measured}. That is {verdict} ({{p}}, corrected for every site)"
            wording += (
                "." if found or row.lead_p >= SIGNIFICANT else ", but its interval reaches down to 0 or to the null's."
            )
            wording = wording[0].lower() + wording[1:]
    return finding(row.contrast, claim, wording, transfer, found=found, control=(null[0], row.get("null")), **details)


def site_findings(curves: pd.DataFrame, null: tuple[str, str] = _UNRELATED) -> Iterator[Finding]:
    for _, row in strongest_sites(curves).iterrows():
        yield _against_null(
            row, "site transfers", "Of all that were patched, {site} transfers most", null, site=row.site
        )


def _where(
    premise: Finding, curves: pd.DataFrame, commits: pd.DataFrame | None, null: tuple[str, str] = _UNRELATED
) -> Iterator[Finding]:
    """The curve is a ratio of noise unless the sides shift the choice at all."""
    name = premise.contrast
    own = overall_of(valued(curves[curves["contrast"] == name]))
    if premise.outcome != "found":
        claim = "site transfers" if commits is None else "commits apart from null"
        why = "the model is not shown to follow the cue" if premise.claim == FOLLOWS else "none was shown"
        yield finding(name, claim, f"where that shift is carried is untested, as {why}.", Estimate())
    elif commits is None:
        yield from site_findings(own, null)
    else:  # the last layer transfers everything by construction, so the strongest site would say nothing
        layer = Estimate.of(commits[commits["contrast"] == name].query("threshold == 0.5").iloc[0], "layer")
        if math.isnan(layer.value):
            wording = "where that shift is carried is untested, as no layer transfers half of it. An answer's later "
            yield finding(name, "commits apart from null", wording + "tokens can read the prompt themselves.", layer)
            return
        there = own[own["layer"] == layer.value].iloc[0]
        yield _against_null(
            there, "commits apart from null", "The transfer passes one half at layer {at:layer}", null, at=layer
        )


def null_finding(curves: pd.DataFrame) -> Iterator[Finding]:
    wording = "this is the control, and needs a sweep to test. It transfers most at {site}: {estimate:.2f}."
    for _, row in strongest_sites(curves).iterrows():
        yield finding(row.contrast, "null transfers", wording, Estimate.of(row), site=row.site)


def no_decision_point(passed_over: Mapping[str, int]) -> str:
    reasons = "; ".join(f"{count} where {reason}" for reason, count in passed_over.items())
    return (
        "no decision point. That takes pairs that align word by word and differ in two places or more. Of its "
        f"differing words: {reasons or 'none'}."
    )


def _fits_context(row: pd.Series, passed_over: Mapping[str, int]) -> Finding:
    measured = (
        "A form fits its own sentence better than the other side's in a share of {estimate:.2f} of {points} decision "
        "points, where chance is one half, and by {gap:.2f} logits on average"
    )
    found = None if pd.isna(row.p) else row.low > 0.5 and row.gap_low > 0 and row.p < SIGNIFICANT
    if not row.points:
        wording = "untested, as it has {no_point}"
    elif found is None:
        wording = f"whether words fit their context is untested: {{too_few}}. {measured}."
    else:
        wording = f"words {'fit' if found else 'do not clearly fit'} their own context. {measured} ({{p}})."
    if row.points:
        wording += " {passed_over} other differing words give no point. Any two sensible sentences can give such a "
        wording += "fit, so it does not show that the model knows a variety: --at cue tests that."
    details = {"points": row.points, "gap": Estimate.of(row, "gap"), "passed_over": sum(passed_over.values())}
    details |= {"p": p_text(row.p), "too_few": too_few(row.units, "choices")}
    details["no_point"] = no_decision_point(passed_over)
    share = Estimate.of(row, "share")
    return finding(row.contrast, "fits context", wording, share, found=found, control=("chance", 0.5), **details)


def decision_findings(
    curves: pd.DataFrame, preferences: pd.DataFrame, commits: pd.DataFrame | None, passed_over: PassedOver
) -> Iterator[Finding]:
    for _, row in overall_of(preferences).iterrows():
        fits = _fits_context(row, passed_over[row.contrast])
        yield from [fits, *_where(fits, curves, commits)]


def cue_findings(
    curves: pd.DataFrame,
    preferences: pd.DataFrame,
    commits: pd.DataFrame | None,
    passed_over: PassedOver,
    names: Mapping[str, Sequence[str]],
) -> Iterator[Finding]:
    advice = (
        "The curve gives the part of that shift that each patch restores.",
        "So do not read the curve as the variety's.",
    )
    for _, row in preferences.iterrows():
        follows = follows_cue(row, names[row.contrast], passed_over[row.contrast], advice)
        yield from [follows, *_where(follows, curves, commits)]


def shift_finding(row: pd.Series, measure: str, reverse: bool = False) -> Finding:
    """Whether a measure that the user chose differs between the sides, either way."""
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
    # Reversing swaps the two answers as well, which leaves the sentence about them true as it is.
    details["sides"] = "ba" if reverse and measure != ANSWERS else "ab"
    claim, details["unit"] = ("answers differ", " nats") if measure == ANSWERS else ("metric differs", "")
    control = ("sides swapped at random", 0)
    return finding(row.contrast, claim, wording, Estimate.of(row, "gap"), found=found, control=control, **details)


def shift_findings(
    curves: pd.DataFrame,
    preferences: pd.DataFrame,
    commits: pd.DataFrame | None,
    measure: str = ANSWERS,
    reverse: bool = False,
) -> Iterator[Finding]:
    for _, row in overall_of(preferences).iterrows():
        shifts = shift_finding(row, measure, reverse)
        yield from [shifts, *_where(shifts, curves, commits, _ANOTHER_PAIR)]
