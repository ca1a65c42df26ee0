"""The claims of patching: where a difference is carried."""

import math
from collections.abc import Iterator, Mapping

import pandas as pd

from dialoc.cues.claims import EVERY_WORD, follows_cue
from dialoc.results import Estimate, Finding, Retelling, claim, verdict
from dialoc.results.claims import Measure, Plain
from dialoc.results.findings import finding, p_text, too_few
from dialoc.results.frames import rows_of
from dialoc.stats import SIGNIFICANT

CUE_ADVICE = (
    "The curve gives the part of that shift that each patch restores.",
    "So do not read the curve as the variety's.",
)
_UNRELATED = ("unrelated sentence", "an unrelated sentence")  # the null as a control's name, and in a sentence
_ANOTHER_PAIR = ("another pair", "another pair's sentence")


def valued(curves: pd.DataFrame) -> pd.DataFrame:
    return curves.rename(columns={"mean": "value", "transfer": "value"})


def overall_of(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["words"] == EVERY_WORD] if "words" in table else table


def strongest_sites(curves: pd.DataFrame) -> pd.DataFrame:
    """Each contrast's site with the most transfer, and the null's there."""
    curves = overall_of(valued(curves)).dropna(subset="value")
    best = curves.loc[curves.groupby("contrast", sort=False)["value"].idxmax()]
    sites = "layer " + best["layer"].astype(str) + (" head " + best["head"].astype(str) if "head" in best else "")
    return best.assign(site=sites)


def _against_null(row: pd.Series, opening: str, null: tuple[str, str], **details: object) -> Finding:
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
            how = "more" if row.lead_p < SIGNIFICANT else "not clearly more"
            wording = f"{measured}. That is {how} ({{p}}, corrected for every site)"
            wording += (
                "." if found or row.lead_p >= SIGNIFICANT else ", but its interval reaches down to 0 or to the null's."
            )
            wording = wording[0].lower() + wording[1:]
    return verdict(row.contrast, wording, transfer, found, control=(null[0], row.get("null")), **details)


@claim(
    "site transfers",
    question=4,
    control="The same patch taken from an unrelated sentence, called the null.",
    limit="That no other place carries the difference too.",
    brief="one place in {model} carries some of the difference between the varieties",
    rank=3,
)
def site_transfers(row: pd.Series, null: tuple[str, str] = _UNRELATED) -> Finding:
    return _against_null(row, "Of all that were patched, {site} transfers most", null, site=row.site)


def _measure(told: Retelling) -> Measure | None:
    layer = told.rows("commit_layers").query("threshold == 0.5")["layer"].iloc[0]
    if pd.isna(layer):
        return None
    if told.run.settings["at"] == "last":
        return Measure("Layers later than an unrelated sentence, at half of the transfer", f"layer {layer:.0f}")
    return Measure(f"Transfer where it passes one half, at {told.run.settings['at']}s", f"layer {layer:.0f}")


def _plainly(told: Retelling) -> Plain:
    row, model = told.rows("commit_layers").query("threshold == 0.5").iloc[0], told.run.model_name
    if pd.isna(row.layer):
        return None
    at = f"layer {row.layer:.0f} {told.layers}"
    if told.run.settings["at"] == "last":
        later, null = told.estimate, "never" if pd.isna(row.null_layer) else f"by layer {row.null_layer:.0f}"
        when = "not clearly earlier or later" if not told.found else "later" if later.value > 0 else "earlier"
        return (
            f"{told.sides.a} and {told.sides.b} part ways inside {model} {when} than two unrelated sentences do.",
            f"Half of the difference in its prediction arrives by {at}, and for unrelated sentences {null}. Only that "
            f"gap in layers is tested. On the pairs that have a control, it is {later:.0f}.",
        )
    effect = f"the effect of {'a cue' if told.run.settings['at'] == 'cue' else 'a sentence'} in {told.sides.b}"
    if told.run.settings["reverse"]:
        return None
    return (
        f"In {model}, half of {effect} on its choice of word has arrived by {at}."
        if told.found
        else f"No layer of {model} is shown to carry {effect}, beyond what an unrelated sentence does.",
        f"A patch at layer {row.layer:.0f} transfers {told.estimate:.0%} of the effect, and one from an unrelated "
        f"sentence {told.control:.0%}.",
    )


@claim(
    "commits apart from null",
    question=4,
    control="The same patch taken from an unrelated sentence, called the null. It is compared where half has arrived.",
    limit="That the variety is stored at that layer, or that the model knows it as a variety. It is the layer by "
    "which these sentences' differences have reached the prediction.",
    plainly=_plainly,
    brief="{model} takes in {b} differently from an unrelated sentence",
    rank=2,
    measure=_measure,
)
def commits(curve: pd.DataFrame, layer: Estimate, null: tuple[str, str]) -> Finding:
    """The last layer transfers everything by construction, so the strongest site would say nothing."""
    if math.isnan(layer.value):
        wording = "where that shift is carried is untested, as no layer transfers half of it. An answer's later "
        return verdict(curve["contrast"].iloc[0], wording + "tokens can read the prompt themselves.", layer, None)
    there = curve[curve["layer"] == layer.value].iloc[0]
    return _against_null(there, "The transfer passes one half at layer {at:layer}", null, at=layer)


def site_findings(curves: pd.DataFrame) -> list[Finding]:
    return [site_transfers(row) for _, row in strongest_sites(curves).iterrows()]


def with_premise(premise: Finding, curves: pd.DataFrame, layers: pd.DataFrame | None) -> list[Finding]:
    """A curve is a ratio of noise unless the sides shift the choice at all. `layers` has the commit layers."""
    name = premise.contrast
    if premise.outcome != "found":
        why = "the model is not shown to follow the cue" if premise.claim == follows_cue.name else "none was shown"
        where = site_transfers if layers is None else commits
        return [premise, where.untested(name, f"where that shift is carried is untested, as {why}.")]
    curve = overall_of(valued(rows_of(curves, name)))
    null = _UNRELATED if premise.claim in (follows_cue.name, fits_context.name) else _ANOTHER_PAIR
    if layers is None:
        return [premise, *(site_transfers(row, null) for _, row in strongest_sites(curve).iterrows())]
    half = rows_of(layers, name).query("threshold == 0.5").iloc[0]
    return [premise, commits(curve, Estimate.of(half, "layer"), null)]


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


@claim("fits context", placebo="an untrained model")
def fits_context(row: pd.Series, passed_over: Mapping[str, int]) -> Finding:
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
    return verdict(row.contrast, wording, share, found, control=("chance", 0.5), **details)
