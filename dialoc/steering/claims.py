"""The claims of steering and erasure."""

import math
from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from dialoc.cues.claims import follows_cue
from dialoc.results import Estimate, Finding, Retelling, claim, verdict
from dialoc.results.claims import SWAPPED, Measure, Plain
from dialoc.results.findings import is_clear, p_text, too_few

_ADVICE = ("So a direction between the sides may be the variety's.", "So a direction may only steer toward odd words.")
_LEAST_SEEN = 0.5  # by how much more of b's real sentences than of a's must count for b, if a miss is to mean anything


def _steers_plainly(told: Retelling) -> Plain:
    row = told.rows("steering").query("chosen").iloc[0]
    moves = "moves" if told.found else "does not clearly move"
    return (
        f"Steering {moves} the choices of {told.run.model_name} between two forms of a word toward {told.sides.b}.",
        f"At layer {row.layer} and strength {row.strength:g}, held-out choices shift by {told.estimate:.2f} logits, "
        f"and with a random direction by {told.control:.2f}.",
    )


@claim(
    "steers",
    question=5,
    control="Steering along one random direction of the same size.",
    limit="That steered text is good text in that variety. The held-out sentences are new, but their differing words "
    "may have been seen.",
    plainly=_steers_plainly,
    brief="a push inside {model} moves its choices of words toward {b}",
    rank=1,
    measure=Measure("Shift of a choice under steering, in logits"),
    compared="the shift under steering",
)
def steers(follows: Finding, b: str, chosen: pd.Series, twin: pd.Series, settings: int) -> Finding:
    shift, found = Estimate.of(chosen, "choice_shift"), None
    if pd.isna(chosen.choice_p):
        wording = "whether the direction steers is untested: among the held-out pairs, {too_few}. Use more pairs."
    elif follows.outcome != "found":
        wording = "whether the direction steers toward {b} is untested, as the model is not shown to follow the cue."
    else:
        found = is_clear(chosen.choice_p, shift, 0, twin.choice_shift)
        wording = f"the direction {'steers' if found else 'does not clearly steer'} the model toward {{b}} ({{p}})."
    wording += " At layer {row[layer]} and strength {row[strength]:g},"
    wording += " chosen among {settings} settings on the training pairs," if settings > 1 else ""
    if chosen.choices:
        wording += " it shifts held-out choices by {estimate:.2f} logits, against {control_value:.2f} for a random "
        wording += "direction, and"
    wording += " perplexity changes by a factor of {cost:.2f}."
    details = {"b": b, "row": chosen, "settings": settings, "cost": Estimate.of(chosen, "perplexity_ratio")}
    details |= {"p": p_text(chosen.choice_p), "too_few": too_few(chosen.choices, "choices")}
    control = ("random direction", twin.choice_shift)
    return verdict(follows.contrast, wording, shift, found, control=control, **details)


def _continues_plainly(told: Retelling) -> Plain:
    unsteered, tokens = told.rows("steering").iloc[0].target_rate, told.run.settings["max_new_tokens"]
    texts, b = told.rows("samples").query("side == 'a' and direction == 'none'"), told.sides.b
    return (
        f"When it writes freely, the steered model uses {b} more often."
        if told.found
        else f"In {len(texts)} short texts that it wrote, the steered model is not shown to use {b} more often.",
        f"Words that mark it show in {told.estimate:.0%} of texts of up to {tokens} tokens, against "
        f"{Estimate(unsteered):.0%} without steering and {told.control:.0%} with a random direction.",
    )


@claim(
    "continues in b",
    question=5,
    limit="That steering fails in free writing, if no sign shows. The texts are short, and may hold no word that "
    "differs.",
    plainly=_continues_plainly,
)
def continues_in_b(
    steered: Finding, names: Sequence[str], rows: Mapping[str, pd.Series], reference_rates: Mapping[str, float]
) -> Finding:
    """Any direction promotes the words of its own training pairs, so this counts only once it has steered."""
    chosen, rate, found = rows["chosen"], Estimate.of(rows["chosen"], "target_rate"), None
    rises = is_clear(chosen.rate_p, rate, rows["plain"].target_rate, rows["twin"].target_rate)
    if steered.outcome != "found":
        wording = "whether the text goes on in {b} is untested, as steering was not shown."
    elif pd.isna(chosen.rate_p):
        wording = "whether the text goes on in {b} is untested: among the held-out pairs, {too_few}."
    elif not rises and reference_rates["b"] - reference_rates["a"] < _LEAST_SEEN:
        wording = "whether the text goes on in {b} is untested, as the measure misses most real text in it."
    else:
        found = rises
        wording = (
            f"with that setting, the text {'goes' if found else 'does not clearly go'} on in {{b}} more often ({{p}})."
        )
    wording += (
        " A share of {estimate:.2f} of the continuations has mostly marks of {b}, against {plain[target_rate]:.2f} "
        "unsteered and {control_value:.2f} for a random direction; {chosen[undecided_rate]:.2f} are undecided, and "
        "{chosen[broken_rate]:.2f} broken. The same count takes {rates[b]:.2f} of the real sentences in {b} for it, "
        "and {rates[a]:.2f} of those in {a}."
    )
    details = {**rows, "rates": reference_rates, "p": p_text(chosen.rate_p), "too_few": too_few(chosen.units)}
    details |= {"a": names[0], "b": names[1]}
    control = ("random direction", rows["twin"].target_rate)
    return verdict(steered.contrast, wording, rate, found, control=control, **details)


@claim("erasure costs", question=5, limit="That erasing removes the variety from the model.")
def erasure_costs(contrast: str, b: str, row: pd.Series, plain: pd.Series, layers: int) -> Finding:
    p = min(1, row.cost_p * layers) if pd.notna(row.cost_p) else math.nan
    cost, control = Estimate.of(row, "perplexity_ratio"), (SWAPPED, row.swapped_ratio)
    found = None if math.isnan(p) else is_clear(p, cost, 1, row.swapped_ratio)
    if found is None:
        wording = "the cost of erasing at layer {row[layer]} is untested: among the held-out pairs, {too_few}."
    else:
        wording = f"erasing the difference at layer {{row[layer]}} {'costs' if found else 'does not clearly cost'} "
        wording += "more than erasing a made-up one ({p}, corrected for the layers)."
    wording += (
        " Perplexity changes by a factor of {estimate:.2f}, against {control_value:.2f} with sides swapped at random. "
        "A fresh last-layer probe goes from {plain[probe_accuracy]:.2f} to {row[probe_accuracy]:.2f}, and {b} is kept "
        "in {row[kept_rate]:.2f} of continuations, from {plain[kept_rate]:.2f}; these two are not part of the test."
    )
    details = {"b": b, "row": row, "plain": plain, "p": p_text(p), "too_few": too_few(row.units)}
    return verdict(contrast, wording, cost, found, control=control, **details)


def steering_findings(
    cued: pd.Series,
    passed_over: Mapping[str, int],
    names: Sequence[str],
    rows: pd.DataFrame,
    reference_rates: Mapping[str, float],
) -> Iterator[Finding]:
    """`cued` is the contrast's row of the cue's test."""
    follows = follows_cue(cued, names, passed_over, _ADVICE)
    plain, chosen = rows.iloc[0], rows[rows["chosen"]].iloc[0]
    twins = rows[rows["direction"] == "random"].set_index(["layer", "strength"])
    twin = twins.loc[chosen.layer, chosen.strength]
    steered = steers(follows, names[1], chosen, twin, len(twins))
    yield from [follows, steered]
    yield continues_in_b(steered, names, {"chosen": chosen, "twin": twin, "plain": plain}, reference_rates)
    erased = rows[rows["direction"] == "erased"]
    for _, row in erased.iterrows():
        yield erasure_costs(cued.contrast, names[1], row, plain, len(erased))
