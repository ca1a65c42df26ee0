"""The claims about distances and codelengths."""

from collections.abc import Iterator

import pandas as pd

from dialoc.results import Estimate, Finding, claim, verdict
from dialoc.results.findings import is_clear, p_text, too_few
from dialoc.stats import FEWEST_UNITS, SIGNIFICANT

MEASURES = {"l2": "L2 distance", "cosine_distance": "Cosine distance"}


def middle_layer(distances: pd.DataFrame) -> pd.DataFrame:
    return distances[distances["layer"] == distances["layer"].quantile(0.5, interpolation="lower")]


@claim("alike by distance", placebo="unrelated sentences")
def alike_by_distance(row: pd.Series, varieties: int, anchor: str, place: str, copies: str) -> Finding:
    distance, mismatched = Estimate.of(row, "cosine_distance"), Estimate.of(row, "cosine_distance_mismatched")
    found = None if row.units < FEWEST_UNITS else mismatched.exceeds(distance, varieties)
    if found is None:
        wording = "whether its sentences lie nearer to their own in {anchor} than to others is untested: {too_few}."
    else:
        wording = (
            f"its sentences lie {'' if found else 'not clearly '}nearer to their own in {{anchor}} than to others."
        )
    wording += " At layer {layer}, {place} lies at a cosine distance of {estimate:.4f}, against "
    wording += "{control_value:.4f} for mismatched sentences."
    wording += " Some sentences are copies of {anchor}, at distance 0: {copies}." if copies else ""
    details = {"layer": row.layer, "place": place, "anchor": anchor, "copies": copies, "too_few": too_few(row.units)}
    return verdict(row.variety, wording, distance, found, control=("mismatched", mismatched.value), **details)


def distance_findings(distances: pd.DataFrame, anchor: str) -> Iterator[Finding]:
    rows = middle_layer(distances).sort_values("cosine_distance")
    copies = ", ".join(f"{row.identical:.0%} in {row.variety}" for row in rows[rows["identical"] > 0.1].itertuples())
    yield alike_by_distance(rows.iloc[0], len(rows), anchor, "the nearest variety" if len(rows) > 1 else "it", copies)
    if len(rows) > 1:
        yield alike_by_distance(rows.iloc[-1], len(rows), anchor, "the farthest variety", "")


@claim(
    "compresses",
    question=3,
    control="The same probe on shuffled variety labels.",
    brief="the inside of {model} tells a variety from single pieces of words",
    rank=3,
)
def compresses(table: pd.DataFrame, angles: pd.DataFrame) -> Finding:
    real, shuffled = table[table["labels"] == "real"], table[table["labels"] == "shuffled"]["compression"].iloc[0]
    best = real.loc[real["compression"].idxmax()]
    p = best.p * len(real)
    found = None if pd.isna(p) else p < SIGNIFICANT and best.compression > max(1, shuffled)
    wording = {
        None: "Whether single tokens encode a variety is untested: too few held-out rows differ in distinct words.",
        True: "Single tokens encode {best[variety]}: its labels compress, and are read on held-out sentences ({p}, "
        "corrected for the varieties).",
        False: "No variety is shown to be encoded in single tokens. That takes a compression above 1, and labels that "
        "are read on held-out sentences.",
    }[found]
    wording += (
        " Variety labels compress by {least:.2f} to {value:.2f}, and shuffled labels by {control_value:.2f}. Two fits "
        "of one probe lie {refit:.0f} degrees apart, which is the noise in any angle."
    )
    details = {"best": best, "p": p_text(p), "least": real["compression"].min()}
    details |= {"refit": angles.query("first == second")["degrees"].iloc[0], "control": ("shuffled labels", shuffled)}
    return verdict("", wording, Estimate(best.compression), found, **details)


@claim("predicts score", placebo="random scores")
def predicts_score(correlations: pd.DataFrame) -> Finding:
    table = correlations.dropna()
    row = table.loc[table["r"].abs().idxmax()]
    p = min(1, row.p * len(table))
    r, control = Estimate.of(row, "r"), ("no correlation", 0)
    found = is_clear(p, r, 0)
    wording = "Distance predicts the scores. " if found else "Distance does not clearly predict the scores. "
    wording += (
        "The strongest of {count} correlations with the scores is r = {estimate:.2f}, for {measure} at layer "
        "{row[layer]} over {row[varieties]} varieties ({p} after Bonferroni's correction)."
    )
    details = {"count": len(table), "measure": MEASURES[row.measure], "row": row, "p": p_text(p)}
    return verdict("", wording, r, found, control=control, **details)
