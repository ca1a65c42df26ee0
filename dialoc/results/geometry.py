"""Figures 2 to 4 of When Alignment Hurts, codelengths and angles."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from dialoc.results import drawing
from dialoc.results.explanations import TOPICS
from dialoc.results.findings import SIGNIFICANT, Estimate, Finding, finding, is_clear, p_text, too_few
from dialoc.results.runs import Run
from dialoc.results.views import View, measure_of, stacked, with_intervals
from dialoc.stats import FEWEST_UNITS

MEASURES = {"l2": "L2 distance", "cosine_distance": "Cosine distance"}
_CONTROL = "#BBBBBB"


def draw_compression(axes: Axes, table: pd.DataFrame, colour: Mapping[str, Any]) -> None:
    """A bar for each probe. The controls are grey."""
    real = table["labels"] == "real"
    labels = table["variety"].where(real, table["variety"] + ", " + table["labels"]).tolist()
    tints = [colour[variety] if own else _CONTROL for variety, own in zip(table["variety"], real, strict=True)]
    axes.barh(labels, table["compression"], color=tints)
    axes.plot(table["online_compression"], labels, "o", color="black", markeredgecolor="white")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Compression (dots: online code)")
    axes.invert_yaxis()


def _draw_codelengths(run: Run, colour: dict[str, str]) -> None:
    table, angles, anchor = run.table("codelengths"), run.table("angles"), run.record["anchor"]
    to_anchor = angles[(angles["first"] == anchor) | (angles["second"] == anchor)]
    others = to_anchor["second"].where(to_anchor["first"] == anchor, to_anchor["first"])
    title = f"Variational probes in {run.model_name}"
    with drawing.panels(run, "codelengths", title, 2, height=max(2.9, 0.25 * len(table))) as (left, right):
        draw_compression(left, table, colour)
        tints = [_CONTROL if other == anchor else colour[other] for other in others]
        right.barh(others.replace(anchor, f"{anchor}, refit"), to_anchor["degrees"], color=tints)
        right.set(xlabel=f"Angle to {anchor}, in degrees", xlim=(0, 90))
        right.invert_yaxis()


def draw_distances(axes: Axes, distances: pd.DataFrame, measure: str = "cosine_distance") -> None:
    colour = drawing.colours(distances["variety"])
    for variety, rows in distances.groupby("variety", sort=False):
        drawing.curve(axes, measure_of(rows, measure), "layer", "value", color=colour[variety], label=variety)
    mismatched = distances.groupby("layer")[f"{measure}_mismatched"].mean()
    axes.plot(mismatched, ":", color=drawing.GREY, label="mismatched sentences")
    axes.set(xlabel="Layer", ylabel=MEASURES[measure])


def draw(run: Run) -> None:
    distances, paths, anchor = run.table("distances"), run.table("trajectories"), run.record["anchor"]
    colour = drawing.colours(distances["variety"]) | {anchor: "#000000"}
    with drawing.panels(run, "distances", f"Distance from {anchor} in {run.model_name}", 2, height=3.4) as panels:
        for axes, measure in zip(panels, MEASURES, strict=True):
            draw_distances(axes, distances, measure)
        drawing.legend(panels[0], drawing.colours(distances["variety"]), {"mismatched sentences": ":"})
    title = f"Trajectories through {run.model_name}"
    with drawing.figure(run, "trajectories", title, size=(6.5, 6), subplot_kw={"projection": "3d"}) as ((axes,),):
        for variety, rows in paths.groupby("variety", sort=False):
            axes.plot(rows["x"], rows["y"], rows["layer"], ".-", color=colour[variety], markersize=4, linewidth=1.1)
        axes.set(xlabel="First principal component", ylabel="Second principal component", zlabel="Layer")
        axes.set_box_aspect(None, zoom=0.9)
        drawing.legend(axes, colour)
    if "codelengths" in run.tables:
        _draw_codelengths(run, colour)
    if "correlations" in run.tables:
        with drawing.panels(run, "correlations", "Distance against score, over varieties", 2, sharey=True) as panels:
            for axes, (measure, rows) in zip(
                panels, run.table("correlations").groupby("measure", sort=False), strict=True
            ):
                drawing.curve(axes, rows, "layer", "r", color=drawing.PALETTE[0])
                axes.axhline(0, color="black", linewidth=0.8)
                axes.set(title=MEASURES[measure], xlabel="Layer", ylabel="Pearson's r, with 95% interval", ylim=(-1, 1))


def _middle(distances: pd.DataFrame) -> pd.DataFrame:
    return distances[distances["layer"] == distances["layer"].quantile(0.5, interpolation="lower")]


def summary(run: Run) -> pd.DataFrame:
    rows = _middle(run.table("distances"))
    table = rows[["variety", "layer", "l2"]].assign(
        **{"cosine distance (95% interval)": with_intervals(rows, "cosine_distance", ".4f")},
        mismatched=rows["cosine_distance_mismatched"],
        identical=rows["identical"],
    )
    if "codelengths" in run.tables:
        table = table.merge(run.table("codelengths").query("labels == 'real'")[["variety", "compression"]])
    return table


def distance_findings(distances: pd.DataFrame, anchor: str) -> Iterator[Finding]:
    rows = _middle(distances).sort_values("cosine_distance")
    ends = {"the nearest variety": rows.iloc[0], "the farthest variety": rows.iloc[-1]}
    copies = ", ".join(f"{row.identical:.0%} in {row.variety}" for row in rows[rows["identical"] > 0.1].itertuples())
    for number, (place, row) in enumerate(ends.items() if len(rows) > 1 else [("it", rows.iloc[0])]):
        distance, mismatched = Estimate.of(row, "cosine_distance"), Estimate.of(row, "cosine_distance_mismatched")
        found = None if row.units < FEWEST_UNITS else mismatched.exceeds(distance, len(rows))
        if found is None:
            wording = "whether its sentences lie nearer to their own in {anchor} than to others is untested: {too_few}."
        else:
            wording = f"its sentences lie {'' if found else 'not clearly '}nearer to their own in {{anchor}} than to "
            wording += "others."
        wording += " At layer {layer}, {place} lies at a cosine distance of {estimate:.4f}, against "
        wording += "{control_value:.4f} for mismatched sentences."
        wording += " Some sentences are copies of {anchor}, at distance 0: {copies}." if copies and not number else ""
        details = {"layer": row.layer, "place": place, "anchor": anchor, "copies": copies}
        details |= {"too_few": too_few(row.units), "control": ("mismatched", mismatched.value)}
        yield finding(row.variety, "alike by distance", wording, distance, found=found, **details)


def codelength_findings(table: pd.DataFrame, angles: pd.DataFrame) -> Iterator[Finding]:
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
    yield finding("", "compresses", wording, Estimate(best.compression), found=found, **details)


def correlation_finding(correlations: pd.DataFrame) -> Finding:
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
    return finding("", "predicts score", wording, r, found=found, control=control, **details)


def findings(run: Run) -> Iterator[Finding]:
    yield from distance_findings(run.table("distances"), run.record["anchor"])
    if "codelengths" in run.tables:
        yield from codelength_findings(run.table("codelengths"), run.table("angles"))
    if "correlations" in run.tables:
        yield correlation_finding(run.table("correlations"))


def compare(runs: Mapping[str, Run], out: Run) -> None:
    table = stacked(runs, "distances")
    out.write_table("comparison", table)
    rows = measure_of(table, "cosine_distance")
    rows = rows.rename(columns={"variety": "contrast", "cosine_distance_mismatched": "mismatched"})
    title = "Distance from the anchor across models"
    drawing.by_layer_and_depth(out, rows, "value", title, "Cosine distance", control="mismatched")


VIEW = View(
    topic=TOPICS["geometry"],
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    pools=True,
    details=("codelengths",),
)
