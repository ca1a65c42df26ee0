"""Figures 2 to 4 of When Alignment Hurts, codelengths and angles."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from dialoc.results import drawing
from dialoc.results.findings import SIGNIFICANT, Estimate, Finding, finding
from dialoc.results.runs import Run
from dialoc.results.views import View, measure_of, stacked, with_intervals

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
        axes.set(xlabel="PC 1", ylabel="PC 2", zlabel="Layer")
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
    wording = (
        "at layer {layer}, {place} lies at a cosine distance of {estimate:.4f} from {anchor}, against "
        "{control_value:.4f} for mismatched sentences. The difference is not tested."
    )
    for place, row in ends.items() if len(rows) > 1 else [("it", rows.iloc[0])]:
        distance, control = Estimate.of(row, "cosine_distance"), ("mismatched", row.cosine_distance_mismatched)
        details = {"layer": row.layer, "place": place, "anchor": anchor}
        yield finding(row.variety, "lies apart", wording, distance, control=control, **details)
    wording = "{value:.0%} of its sentences are copies of {anchor}, at distance 0. That is a count, and needs no test."
    for row in rows[rows["identical"] > 0.1].itertuples():
        yield finding(row.variety, "copies anchor", wording, Estimate(row.identical), anchor=anchor)


def codelength_findings(table: pd.DataFrame, angles: pd.DataFrame) -> Iterator[Finding]:
    real, shuffled = (table[table["labels"] == labels]["compression"] for labels in ("real", "shuffled"))
    wording = (
        "Variety labels compress by {least:.2f} to {value:.2f}, and shuffled labels by {control_value:.2f}. Only a "
        "value above 1 can show that a variety is encoded. The difference is not tested."
    )
    control = ("shuffled labels", shuffled.iloc[0])
    yield finding("", "compresses", wording, Estimate(real.max()), control=control, least=real.min())
    refit = angles.query("first == second").iloc[0]
    wording = "two fits of its own probe lie {value:.0f} degrees apart. That is the noise in any angle, and no test."
    yield finding(refit["first"], "angles vary", wording, Estimate(refit["degrees"]))


def findings(run: Run) -> Iterator[Finding]:
    yield from distance_findings(run.table("distances"), run.record["anchor"])
    if "codelengths" in run.tables:
        yield from codelength_findings(run.table("codelengths"), run.table("angles"))
    if "correlations" in run.tables:
        table = run.table("correlations").dropna()
        row = table.loc[table["r"].abs().idxmax()]
        p = min(1, row.p * len(table))
        wording = (
            "The strongest of {count} correlations with the scores is r = {estimate:.2f}, for {measure} at layer "
            "{row[layer]} over {row[varieties]} varieties (p = {p:.2g} after Bonferroni's correction)."
        )
        details = {"count": len(table), "measure": MEASURES[row.measure], "row": row, "p": p}
        r, control = Estimate.of(row, "r"), ("no correlation", 0)
        yield finding("", "predicts score", wording, r, found=p < SIGNIFICANT, control=control, **details)


def compare(runs: Mapping[str, Run], out: Run) -> None:
    table = stacked(runs, "distances")
    out.write_table("comparison", table)
    rows = measure_of(table, "cosine_distance").rename(columns={"variety": "contrast"})
    drawing.by_layer_and_depth(out, rows, "value", "Distance from the anchor across models", "Cosine distance")


VIEW = View(findings=findings, draw=draw, summary=summary, compare=compare, pools=True, details=("codelengths",))
