"""Figures 2 to 4 of When Alignment Hurts, codelengths and angles."""

from collections.abc import Mapping

import pandas as pd

from dialoc.results import drawing
from dialoc.results.runs import Run
from dialoc.results.views import measure_of, stacked, with_interval

MEASURES = {"l2": "L2 distance", "cosine_distance": "Cosine distance"}


def _draw_codelengths(run: Run, colour: dict[str, str]) -> None:
    table, angles, anchor = run.table("codelengths"), run.table("angles"), run.record["anchor"]
    labels = [
        v if kind == "real" else f"{v}, {kind}" for v, kind in zip(table["variety"], table["labels"], strict=True)
    ]
    tints = [
        colour[v] if kind == "real" else "#BBBBBB" for v, kind in zip(table["variety"], table["labels"], strict=True)
    ]
    to_anchor = angles[(angles["first"] == anchor) | (angles["second"] == anchor)]
    others = to_anchor["second"].where(to_anchor["first"] == anchor, to_anchor["first"])
    title = f"Variational probes in {run.model_name}"
    with drawing.panels(run, "codelengths", title, 2, height=max(2.9, 0.25 * len(table))) as (left, right):
        left.barh(labels, table["compression"], color=tints)
        left.plot(table["online_compression"], labels, "o", color="black", markeredgecolor="white")
        left.axvline(1, color="black", linewidth=0.8)
        left.set_xlabel("Compression (dots: online code)")
        tints = ["#BBBBBB" if other == anchor else colour[other] for other in others]
        right.barh(others.replace(anchor, f"{anchor}, refit"), to_anchor["degrees"], color=tints)
        right.set(xlabel=f"Angle to {anchor}, in degrees", xlim=(0, 90))
        for axes in (left, right):
            axes.invert_yaxis()


def draw(run: Run) -> None:
    distances, paths, anchor = run.table("distances"), run.table("trajectories"), run.record["anchor"]
    colour = drawing.colours(distances["variety"]) | {anchor: "#000000"}
    with drawing.panels(run, "distances", f"Distance from {anchor} in {run.model_name}", 2, height=3.4) as panels:
        for axes, (measure, label) in zip(panels, MEASURES.items(), strict=True):
            for variety, rows in distances.groupby("variety", sort=False):
                drawing.curve(axes, measure_of(rows, measure), "layer", "value", color=colour[variety])
            axes.plot(distances.groupby("layer")[f"{measure}_mismatched"].mean(), ":", color=drawing.GREY)
            axes.set(xlabel="Layer", ylabel=label)
        drawing.legend(panels[0], {v: c for v, c in colour.items() if v != anchor}, {"mismatched sentences": ":"})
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


def _middle(run: Run) -> pd.DataFrame:
    distances = run.table("distances")
    return measure_of(distances[distances["layer"] == distances["layer"].max() // 2], "cosine_distance")


def summary(run: Run) -> pd.DataFrame:
    rows = _middle(run)
    table = rows[["variety", "layer", "l2"]].assign(
        **{"cosine distance (95% interval)": rows.apply(with_interval, axis=1, digits=4)},
        mismatched=rows["cosine_distance_mismatched"],
        identical=rows["identical"],
    )
    if "codelengths" in run.tables:
        table = table.merge(run.table("codelengths").query("labels == 'real'")[["variety", "compression"]])
    return table


def findings(run: Run) -> list[str]:
    rows, anchor = _middle(run).sort_values("value"), run.record["anchor"]
    ends = (
        {"nearest to": rows.iloc[0], "farthest from": rows.iloc[-1]}
        if len(rows) > 1
        else {"compared with": rows.iloc[0]}
    )
    sentences = [
        f"At layer {row.layer}, {row.variety} is {place} {anchor}: cosine distance {with_interval(row, 4)}, against "
        f"{row.cosine_distance_mismatched:.4f} for mismatched sentences."
        for place, row in ends.items()
    ]
    for row in rows[rows["identical"] > 0.1].itertuples():
        sentences.append(f"{row.identical:.0%} of the {row.variety} sentences are copies of {anchor}, at distance 0.")
    if "codelengths" in run.tables:
        by_labels = run.table("codelengths").groupby("labels")["compression"]
        sentences.append(
            f"Variety labels compress by {by_labels.min()['real']:.2f} to {by_labels.max()['real']:.2f}, and shuffled "
            f"labels by {by_labels.min()['shuffled']:.2f}. Only a value above 1 shows that the variety is encoded."
        )
        refit = run.table("angles").query("first == second")["degrees"].iloc[0]
        sentences.append(f"Two fits of {anchor}'s own probe lie {refit:.0f} degrees apart: the noise in any angle.")
    if "correlations" in run.tables:
        table = run.table("correlations").dropna().rename(columns={"r": "value"})
        row = table.loc[table["value"].abs().idxmax()]
        sentences.append(
            f"The strongest of {len(table)} correlations with the scores is r = {with_interval(row)}, for "
            f"{MEASURES[row.measure]} at layer {row.layer} over {row.varieties} varieties "
            f"(p = {min(1, row.p * len(table)):.2g} after Bonferroni's correction)."
        )
    return sentences


def compare(runs: Mapping[str, Run], out: Run) -> None:
    table = stacked(runs, "distances")
    out.write_table("comparison", table)
    rows = measure_of(table, "cosine_distance").rename(columns={"variety": "contrast"})
    drawing.by_layer_and_depth(out, rows, "value", "Distance from the anchor across models", "Cosine distance")
