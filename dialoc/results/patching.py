"""Figures and findings of a last-token patching run."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes

from dialoc.results import drawing
from dialoc.results.runs import Run
from dialoc.results.views import layer_with_interval, stacked

_CURVES = {"mean": "Mean, with 95% interval", "median": "Median", "pooled": "Pooled over pairs"}


def mark_thresholds(axes: Axes, lowest: float) -> None:
    for threshold in (0.5, 0.9):
        axes.axhline(threshold, color=drawing.GREY, linewidth=0.6, zorder=1)
    axes.set_ylim(min(lowest, 0) - 0.05, 1.04)


def draw(run: Run) -> None:
    curves = run.table("curves")
    null = run.table("null_curves") if "null_curves" in run.tables else curves[:0]
    colour = drawing.colours(curves["contrast"])
    title = f"Last-token patching in {run.model_name}"
    with drawing.figure(run, "patching", title, 1, 3, sharey=True) as grid:
        for axes, (column, label) in zip(grid[0], _CURVES.items(), strict=True):
            for name, rows in curves.groupby("contrast", sort=False):
                drawing.curve(axes, rows, "layer", column, band=column == "mean", color=colour[name])
            for name, rows in null.groupby("contrast", sort=False):
                drawing.curve(axes, rows, "layer", column, band=False, color=colour[name], linestyle=":")
            axes.set(title=label, xlabel="Patched layer")
        mark_thresholds(grid[0, 0], curves[list(_CURVES)].min(axis=None))
        grid[0, 0].set_ylabel("Transfer")
        for row in run.table("commit_layers").query("threshold == 0.5").dropna(subset="layer").itertuples():
            reached = curves[(curves["contrast"] == row.contrast) & (curves["layer"] == row.layer)]
            grid[0, 0].plot(reached["layer"], reached["mean"], "o", color=colour[row.contrast], markersize=5)
        drawing.legend(grid[0, 0], colour, {"null: another sentence": ":"} if len(null) else None)


def summary(run: Run) -> pd.DataFrame:
    commits = run.table("commit_layers")
    table = commits[["contrast", "threshold"]].assign(
        **{"layer (95% interval)": commits.apply(layer_with_interval, axis=1)},
        depth=commits["depth"],
        median=commits["median_layer"],
        pooled=commits["pooled_layer"],
    )
    if "null_layer" in commits:
        table["null"] = commits["null_layer"]
    return table.assign(**{"baseline KL": commits["kl_baseline"]}, pairs=commits["pairs"])


def findings(run: Run) -> list[str]:
    sentences = []
    for _, row in run.table("commit_layers").query("threshold == 0.5").iterrows():
        null = (
            f"; an unrelated sentence gets there at layer {row.null_layer}" if pd.notna(row.get("null_layer")) else ""
        )
        sentences.append(
            f"{row.contrast}: half of the prediction transfers at layer {layer_with_interval(row)}, "
            f"from a baseline KL of {row.kl_baseline:.2g} nats{null}."
        )
    if "order" in run.tables:
        order = run.table("order").iloc[0]
        sentences.append(
            f"The order at 50% is {order['order']}. It holds strictly in {order['share']:.0%} of resamples."
        )
    if "null_curves" not in run.tables:
        sentences.append("Any two sentences reach full transfer by the last layer; --null draws that control.")
    return sentences


def compare_curves(runs: Mapping[str, Run], out: Run, title: str, curves: pd.DataFrame, value: str) -> None:
    commits = stacked(runs, "commit_layers")
    leading = ["model", "contrast", "threshold", "layer", "depth", "low", "high"]
    out.write_table("curves", curves)
    out.write_table("comparison", commits[leading + [name for name in commits if name not in leading]])

    # The table of DIA-LOC, section 4.7.
    commits["cell"] = commits.apply(layer_with_interval, axis=1)
    wide = commits.pivot(index=["threshold", "contrast"], columns="model", values=["cell", "depth"])
    columns = {f"{label} ({run.record['model']['n_layers']}L)": wide["cell", label] for label, run in runs.items()}
    columns |= {f"depth, {label}": wide["depth", label].astype(float) for label in runs}
    out.write_table("summary", pd.DataFrame(columns).reset_index())

    lowest = curves[value].min()
    label = "Transfer, with 95% interval"
    drawing.by_layer_and_depth(out, curves, value, title, label, lambda axes: mark_thresholds(axes, lowest))


def compare(runs: Mapping[str, Run], out: Run) -> None:
    compare_curves(runs, out, "Last-token patching across models", stacked(runs, "curves"), "mean")
