"""Figures and tables of P5."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes

from dialoc.probes.head_claims import head_findings, overlap_findings, strongest_heads
from dialoc.report import published
from dialoc.results import Estimate, Finding, Run, View, drawing
from dialoc.results.views import stacked, topics_beside

_CHANGES = {"delta_margin": "Change in the probe's margin", "delta_accuracy": "Change in accuracy"}


def draw_heads(axes: Axes, rows: pd.DataFrame, column: str = "delta_margin") -> None:
    """One contrast's map. Where some values are estimates, dots mark the exact ones."""
    drawing.heat_map(axes, rows, "head", "layer", column, _CHANGES[column])
    if "attribution" in rows:
        exact = rows[rows["method"] == "exact"]
        axes.plot(exact["head"], exact["layer"], "o", color="black", markeredgecolor="white", markersize=4.5)
    axes.set_title(rows["contrast"].iloc[0])


def draw(run: Run) -> None:
    shown, marks = {"heads": "delta_margin", "heads_accuracy": "delta_accuracy"}, "All values are exact"
    if run.settings["method"] == "screen":
        del shown["heads_accuracy"]
        marks = "Dots mark exact values, from held-out pairs; the rest are gradient estimates"
    title = f"Switching off single heads (P5) in {run.model_name}\n{marks}"
    for name, column in shown.items():
        for axes, _, rows in drawing.facets(run, name, title, run.table("heads"), height=4.6):
            draw_heads(axes, rows, column)


def summary(run: Run) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "contrast": row.contrast,
            "strongest head": f"L{row.layer} H{row['head']}",
            "change in margin (95% interval)": f"{Estimate.of(row, 'delta_margin'):.2f}",
            "clean margin": row.margin,
            "change in accuracy": row.delta_accuracy,
            "clean accuracy": row.accuracy,
            "significant": f"{row.harmful} of {row.tested}",
        }
        for _, row in strongest_heads(run.table("heads"), run.table("clean")).iterrows()
    )


def findings(run: Run) -> list[Finding]:
    matter = list(head_findings(run.table("heads"), run.table("clean")))
    return [*matter, *overlap_findings(run.table("overlap"), matter)] if "overlap" in run.tables else matter


def compare(runs: Mapping[str, Run], out: Run) -> None:
    table = stacked(runs, "heads")
    out.write_table("comparison", table)
    table = table.merge(stacked(runs, "clean")).assign(share=lambda rows: rows["delta_margin"] / rows["margin"].abs())
    strongest = table.groupby(["model", "contrast", "layer", "depth"], sort=False)["share"].min().reset_index()
    drawing.by_layer_and_depth(
        out, strongest, "share", "Each layer's strongest head", "Change in margin / clean margin"
    )


VIEW = View(
    topic=topics_beside(__file__)["heads"],
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    pools=True,
    published=published.heads,
)
