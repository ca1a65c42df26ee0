"""Figures and findings of P5."""

from collections.abc import Mapping

import pandas as pd

from dialoc.results import drawing
from dialoc.results.runs import Run
from dialoc.results.views import stacked, with_interval

_FALSE_DISCOVERY_RATE = 0.05


def draw(run: Run) -> None:
    contrasts = run.table("heads").groupby("contrast", sort=False)
    screened = run.settings["method"] == "screen"
    marks = (
        "Dots mark exact values, from held-out pairs; the rest are gradient estimates"
        if screened
        else "All values are exact"
    )
    shown = {"heads": ("delta_margin", "Change in margin")}
    if not screened:
        shown["heads_accuracy"] = ("delta_accuracy", "Change in accuracy")
    for name, (column, label) in shown.items():
        with drawing.panels(
            run, name, f"P5: head ablation in {run.model_name}\n{marks}", contrasts.ngroups, height=4.6
        ) as panels:
            for axes, (contrast, rows) in zip(panels, contrasts, strict=True):
                drawing.heat_map(axes, rows, "head", "layer", column, label)
                if screened:
                    exact = rows[rows["method"] == "exact"]
                    axes.plot(
                        exact["head"], exact["layer"], "o", color="black", markeredgecolor="white", markersize=4.5
                    )
                axes.set_title(contrast)


def _strongest(run: Run) -> pd.DataFrame:
    exact = run.table("heads").query("method == 'exact'")
    counts = exact.assign(tested=1, harmful=(exact["q"] < _FALSE_DISCOVERY_RATE) & (exact["delta_margin"] < 0))
    totals = counts.groupby("contrast", sort=False)[["tested", "harmful"]].sum()
    strongest = exact.loc[exact.groupby("contrast", sort=False)["delta_margin"].idxmin()]
    return (
        strongest.join(totals, on="contrast").merge(run.table("clean")).assign(value=lambda rows: rows["delta_margin"])
    )


def summary(run: Run) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "contrast": row.contrast,
            "strongest head": f"L{row.layer} H{row['head']}",
            "change in margin (95% interval)": with_interval(row),
            "clean margin": row.margin,
            "change in accuracy": row.delta_accuracy,
            "clean accuracy": row.accuracy,
            "significant": f"{row.harmful} of {row.tested}",
        }
        for _, row in _strongest(run).iterrows()
    )


def findings(run: Run) -> list[str]:
    sentences = [
        f"{row.contrast}: of {row.tested} heads ablated exactly on {row.pairs} pairs, {row.harmful} lower the probe's "
        f"margin at a false-discovery rate of 5%. The strongest, layer {row.layer} head {row['head']}, changes it by "
        f"{with_interval(row)} from {row.margin:.2f}, and accuracy by "
        f"{row.delta_accuracy:+.2f} from {row.accuracy:.2f}."
        for _, row in _strongest(run).iterrows()
    ]
    for row in run.table("overlap").itertuples() if "overlap" in run.tables else ():
        sentences.append(
            f"{row.first} and {row.second} share {row.shared} of their top {row.top} heads, where chance gives "
            f"{row.expected:.1f} (p = {row.p:.2g}). Heads that matter for any text count as shared too."
        )
    return sentences


def compare(runs: Mapping[str, Run], out: Run) -> None:
    table = stacked(runs, "heads")
    out.write_table("comparison", table)
    table = table.merge(stacked(runs, "clean")).assign(share=lambda rows: rows["delta_margin"] / rows["margin"].abs())
    strongest = table.groupby(["model", "contrast", "layer", "depth"], sort=False)["share"].min().reset_index()
    drawing.by_layer_and_depth(
        out, strongest, "share", "Each layer's strongest head", "Change in margin / clean margin"
    )
