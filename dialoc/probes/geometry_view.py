"""Figures 2 to 4 of When Alignment Hurts, codelengths and angles."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from dialoc.probes.geometry_claims import MEASURES, compresses, distance_findings, middle_layer, predicts_score
from dialoc.results import Finding, Run, View, drawing
from dialoc.results.views import measure_of, stacked, topics_beside, with_intervals

_CONTROL = "#BBBBBB"


def draw_compression(axes: Axes, table: pd.DataFrame, colour: Mapping[str, Any]) -> None:
    """A bar for each probe. The controls are grey."""
    real = table["labels"] == "real"
    labels = table["variety"].where(real, table["variety"] + ", " + table["labels"]).tolist()
    tints = [colour[variety] if is_real else _CONTROL for variety, is_real in zip(table["variety"], real, strict=True)]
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
    with drawing.figure(run, "trajectories", title, rigid=True, size=(6.5, 6), subplot_kw={"projection": "3d"}) as (
        (axes,),
    ):
        for variety, rows in paths.groupby("variety", sort=False):
            axes.plot(rows["x"], rows["y"], rows["layer"], ".-", color=colour[variety], markersize=4, linewidth=1.1)
        axes.set(xlabel="First principal component", ylabel="Second principal component", zlabel="Layer")
        axes.set_box_aspect(None, zoom=0.9)
        drawing.legend(axes, colour)
    if "codelengths" in run.tables:
        _draw_codelengths(run, colour)
    if "correlations" in run.tables:
        title, table = "Distance against score, over varieties", run.table("correlations")
        for axes, measure, rows in drawing.facets(run, "correlations", title, table, "measure", sharey=True):
            drawing.curve(axes, rows, "layer", "r", color=drawing.PALETTE[0])
            axes.axhline(0, color="black", linewidth=0.8)
            axes.set(title=MEASURES[measure], xlabel="Layer", ylabel="Pearson's r, with 95% interval", ylim=(-1, 1))


def summary(run: Run) -> pd.DataFrame:
    rows = middle_layer(run.table("distances"))
    table = rows[["variety", "layer", "l2"]].assign(
        **{"cosine distance (95% interval)": with_intervals(rows, "cosine_distance", ".4f")},
        mismatched=rows["cosine_distance_mismatched"],
        identical=rows["identical"],
    )
    if "codelengths" in run.tables:
        table = table.merge(run.table("codelengths").query("labels == 'real'")[["variety", "compression"]])
    return table


def findings(run: Run) -> Iterator[Finding]:
    yield from distance_findings(run.table("distances"), run.record["anchor"])
    if "codelengths" in run.tables:
        yield compresses(run.table("codelengths"), run.table("angles"))
    if "correlations" in run.tables:
        yield predicts_score(run.table("correlations"))


def compare(runs: Mapping[str, Run], out: Run) -> None:
    table = stacked(runs, "distances")
    out.write_table("comparison", table)
    rows = measure_of(table, "cosine_distance")
    rows = rows.rename(columns={"variety": "contrast", "cosine_distance_mismatched": "mismatched"})
    title = "Distance from the anchor across models"
    drawing.by_layer_and_depth(out, rows, "value", title, "Cosine distance", control="mismatched")


VIEW = View(
    topic=topics_beside(__file__)["geometry"],
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    pools=True,
)
