"""The claims of P1 to P4."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from dialoc.results import Estimate, Finding, Retelling, claim, verdict
from dialoc.results.claims import Measure, Plain
from dialoc.results.findings import ONLY_APART, too_few
from dialoc.stats import FEWEST_UNITS

ACCURACIES = {
    "accuracy": "probe",
    "accuracy_words": "bag of words",
    "accuracy_characters": "character n-grams",
    "accuracy_embeddings": "embeddings alone",
    "accuracy_length": "token count",
    "accuracy_swapped": "swapped labels",
}


def quoted_layers(table: pd.DataFrame) -> Iterator[tuple[str, int, pd.DataFrame]]:
    """For each contrast, the layer of its most accurate probe or else the middle one, and its rows by metric."""
    for contrast, rows in table.groupby("contrast", sort=False):
        accuracy = rows[rows["metric"] == "accuracy"].set_index("layer")["value"]
        layer = accuracy.idxmax() if len(accuracy) else rows["layer"].quantile(0.5, interpolation="lower")
        yield contrast, int(layer), rows[rows["layer"] == layer].set_index("metric")


def _plainly(told: Retelling) -> Plain:
    accuracy, (a, b, *_) = told.rows("probes").query("metric == 'accuracy'"), told.sides
    if accuracy.empty:  # it was trained on another contrast
        return None
    reading = f"Reading the inside of {told.run.model_name}"
    control = f"the best control, {told.finding.control} ({told.control:.0%})"
    layer = accuracy["layer"][accuracy["value"].idxmax()]
    evidence = f"The best probe, at layer {layer} {told.layers}, is right in {told.estimate:.0%} of sentences"
    if told.found:
        short = f"{reading} tells {a} from {b} better than the wording alone does. {ONLY_APART}"
        return short, f"{evidence}, against {control}."
    return f"{reading} is not shown to tell {a} from {b} better than {control}.", f"{evidence}, and chance is 50%."


@claim(
    "beats surface",
    question=3,
    control="Probes that see only a sentence's words, its letters, its length, or the model's input before any layer."
    " The best of these is the one to beat.",
    limit="That the model knows a variety, or uses what a probe can read. And a probe that does not beat the controls"
    " does not show that the model lacks the distinction: the wording alone may leave little room to do better.",
    plainly=_plainly,
    brief="the inside of {model} reveals the variety better than the wording does",
    rank=0,
    in_numbers=lambda told: f"{Estimate(told.finding.value):.0%}, against {told.control:.0%}",
    measure=Measure("Accuracy of the best probe"),
    compared="the best probe's accuracy",
)
def beats_surface(contrast: str, layer: int, rows: pd.DataFrame, caveat: str) -> Finding:
    lead, units = Estimate.of(rows.loc["accuracy_over_surface"]), rows["units"].iloc[0]
    surface = rows["value"].filter(list(ACCURACIES)).drop(["accuracy", "accuracy_swapped"])
    accuracy, control = Estimate.of(rows.loc["accuracy"]), (ACCURACIES[surface.idxmax()], surface.max())
    found = None if units < FEWEST_UNITS else lead.low > 0 and accuracy.low > surface.max()
    if found is None:
        wording = "whether the probe beats the surface of the text is untested: {too_few}."
    elif found:
        wording = f"the probe beats every surface control. {ONLY_APART}"
    else:
        wording = "the probe does not clearly beat the surface of the text."
    wording += (
        " At its best, layer {layer}, it scores {estimate:.2f}, against {control_value:.2f} for the strongest control "
        "({strongest}) and {swapped:.2f} with swapped labels. Its lead is {lead:.2f}.{caveat}"
    )
    details = {"layer": layer, "swapped": rows["value"]["accuracy_swapped"], "lead": lead, "strongest": control[0]}
    details |= {"caveat": caveat, "too_few": too_few(units)}
    return verdict(contrast, wording, accuracy, found, control=control, **details)


def _alike(contrast: str, layer: int, rows: pd.DataFrame, metric: str, name: str) -> Finding:
    units = rows["units"].iloc[0]
    paired, mismatched = (Estimate.of(rows.loc[key]) for key in (metric, f"{metric}_mismatched"))
    closer = mismatched.exceeds(paired) if metric == "js" else paired.exceeds(mismatched)
    found = None if units < FEWEST_UNITS else closer
    if found is None:
        wording = "whether paired sentences are more alike than mismatched ones is untested: {too_few}."
    else:
        wording = f"paired sentences are {'' if found else 'not clearly '}more alike than mismatched ones."
    wording += " At layer {layer} their {name} is {estimate:.3f}, against {control_value:.3f}."
    details = {"layer": layer, "name": name, "too_few": too_few(units)}
    return verdict(contrast, wording, paired, found, control=("mismatched", mismatched.value), **details)


LIKENESSES = {
    metric: claim(name, placebo="unrelated sentences")(partial(_alike, metric=metric, name=measure))
    for metric, name, measure in [
        ("cosine", "alike by cosine", "cosine"),
        ("cka", "alike by CKA", "CKA"),
        ("js", "predict alike", "Jensen-Shannon divergence"),
    ]
}


def probe_findings(table: pd.DataFrame, caveat: str = "") -> Iterator[Finding]:
    for contrast, layer, rows in quoted_layers(table):
        if "accuracy" in rows.index:
            yield beats_surface(contrast, layer, rows, caveat)
        yield from (alike(contrast, layer, rows) for metric, alike in LIKENESSES.items() if metric in rows.index)
