"""Figures and findings of P5."""

from collections.abc import Iterator, Mapping

import pandas as pd
from matplotlib.axes import Axes

from dialoc.results import drawing, published
from dialoc.results.findings import SIGNIFICANT, Estimate, Finding, finding
from dialoc.results.runs import Run
from dialoc.results.views import View, stacked

_CHANGES = {"delta_margin": "Change in margin", "delta_accuracy": "Change in accuracy"}


def draw_heads(axes: Axes, rows: pd.DataFrame, column: str = "delta_margin") -> None:
    """One contrast's map. Where some values are estimates, dots mark the exact ones."""
    drawing.heat_map(axes, rows, "head", "layer", column, _CHANGES[column])
    if "attribution" in rows:
        exact = rows[rows["method"] == "exact"]
        axes.plot(exact["head"], exact["layer"], "o", color="black", markeredgecolor="white", markersize=4.5)
    axes.set_title(rows["contrast"].iloc[0])


def draw(run: Run) -> None:
    contrasts = run.table("heads").groupby("contrast", sort=False)
    shown, marks = {"heads": "delta_margin", "heads_accuracy": "delta_accuracy"}, "All values are exact"
    if run.settings["method"] == "screen":
        del shown["heads_accuracy"]
        marks = "Dots mark exact values, from held-out pairs; the rest are gradient estimates"
    title = f"P5: head ablation in {run.model_name}\n{marks}"
    for name, column in shown.items():
        with drawing.panels(run, name, title, contrasts.ngroups, height=4.6) as panels:
            for axes, (_, rows) in zip(panels, contrasts, strict=True):
                draw_heads(axes, rows, column)


def _strongest(heads: pd.DataFrame, clean: pd.DataFrame) -> pd.DataFrame:
    exact = heads.query("method == 'exact'")
    counts = exact.assign(tested=1, harmful=(exact["q"] < SIGNIFICANT) & (exact["delta_margin"] < 0))
    totals = counts.groupby("contrast", sort=False)[["tested", "harmful"]].sum()
    strongest = exact.loc[exact.groupby("contrast", sort=False)["delta_margin"].idxmin()]
    return strongest.join(totals, on="contrast").merge(clean)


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
        for _, row in _strongest(run.table("heads"), run.table("clean")).iterrows()
    )


def head_findings(heads: pd.DataFrame, clean: pd.DataFrame) -> Iterator[Finding]:
    wording = (
        "of {row[tested]} heads ablated exactly on {row[pairs]} pairs, {row[harmful]} lower the probe's margin at a "
        "false-discovery rate of 5%. The strongest, layer {row[layer]} head {row[head]}, changes it by {estimate:.2f} "
        "from {row[margin]:.2f}, and accuracy by {row[delta_accuracy]:+.2f} from {row[accuracy]:.2f}."
    )
    for _, row in _strongest(heads, clean).iterrows():
        change, found = Estimate.of(row, "delta_margin"), row.harmful > 0
        yield finding(row.contrast, "heads matter", wording, change, found=found, control=("no ablation", 0), row=row)


def findings(run: Run) -> Iterator[Finding]:
    yield from head_findings(run.table("heads"), run.table("clean"))
    wording = (
        "they share {value:.0f} of their top {top} heads, where chance gives {control_value:.1f} (p = {p:.2g} after "
        "Bonferroni's correction). Heads that matter for any text count as shared too."
    )
    overlaps = list(run.table("overlap").itertuples()) if "overlap" in run.tables else []
    for row in overlaps:
        both, p = f"{row.first} and {row.second}", min(1, row.p * len(overlaps))
        shared, chance = Estimate(row.shared), ("chance", row.expected)
        yield finding(both, "heads shared", wording, shared, found=p < SIGNIFICANT, control=chance, top=row.top, p=p)


def compare(runs: Mapping[str, Run], out: Run) -> None:
    table = stacked(runs, "heads")
    out.write_table("comparison", table)
    table = table.merge(stacked(runs, "clean")).assign(share=lambda rows: rows["delta_margin"] / rows["margin"].abs())
    strongest = table.groupby(["model", "contrast", "layer", "depth"], sort=False)["share"].min().reset_index()
    drawing.by_layer_and_depth(
        out, strongest, "share", "Each layer's strongest head", "Change in margin / clean margin"
    )


VIEW = View(
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    pools=True,
    details=("overlap",),
    published=published.heads,
)
