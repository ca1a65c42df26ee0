"""Figures and findings of P5."""

from collections.abc import Iterable, Iterator, Mapping

import pandas as pd
from matplotlib.axes import Axes

from dialoc.results import drawing, published
from dialoc.results.explanations import TOPICS
from dialoc.results.findings import ONLY_APART, SIGNIFICANT, Estimate, Finding, finding, is_clear, p_text, too_few
from dialoc.results.runs import Run
from dialoc.results.views import View, stacked

_CHANGES = {"delta_margin": "Change in the probe's margin", "delta_accuracy": "Change in accuracy"}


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
    title = f"Switching off single heads (P5) in {run.model_name}\n{marks}"
    for name, column in shown.items():
        with drawing.panels(run, name, title, contrasts.ngroups, height=4.6) as panels:
            for axes, (_, rows) in zip(panels, contrasts, strict=True):
                draw_heads(axes, rows, column)


def _strongest(heads: pd.DataFrame, clean: pd.DataFrame) -> pd.DataFrame:
    """Each contrast's most harmful head: among those that pass the test, if any do."""
    exact = heads.query("method == 'exact'")
    p = exact["p"] if "p" in exact else exact["q"].where(exact["delta_margin"] < 0)  # older runs have only q
    exact = exact.assign(tested=1, harmful=p < SIGNIFICANT)
    totals = exact.groupby("contrast", sort=False)[["tested", "harmful"]].sum()
    ranked = exact.sort_values(["harmful", "delta_margin"], ascending=[False, True]).drop(columns=list(totals))
    return clean.merge(ranked.drop_duplicates("contrast").join(totals, on="contrast"))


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


def _heads_matter(row: pd.Series) -> Finding:
    change, found = Estimate.of(row, "delta_margin"), None
    if pd.isna(row.margin_p):
        wording = "whether heads matter is untested: among the held-out pairs, {too_few}."
    elif row.margin_p >= SIGNIFICANT:
        wording = (
            "whether heads matter is untested, as the probe does not tell the sides apart on held-out pairs ({p})."
        )
    else:
        found = row.harmful > 0 and change.high < 0
        wording = "of {row[tested]} heads ablated exactly, {row[harmful]} lower the probe's margin on held-out pairs, "
        wording += "after correction for all of them."
        wording += f" {ONLY_APART}" if found else " The clearest one's interval holds 0." if row.harmful else ""
    wording += (
        " On {row[pairs]} pairs, layer {row[layer]} head {row[head]} changes the margin by {estimate:.2f} from "
        "{row[margin]:.2f}, and accuracy by {row[delta_accuracy]:+.2f} from {row[accuracy]:.2f}."
    )
    details = {"p": p_text(row.margin_p), "too_few": too_few(row.units)}
    control = ("no ablation", 0)
    return finding(row.contrast, "heads matter", wording, change, found=found, control=control, row=row, **details)


def head_findings(heads: pd.DataFrame, clean: pd.DataFrame) -> Iterator[Finding]:
    return (_heads_matter(row) for _, row in _strongest(heads, clean).iterrows())


def metric_finding(heads: pd.DataFrame, premise: Finding) -> Finding:
    """`premise` is whether the metric differs between the sides at all."""
    if premise.outcome != "found":
        wording = "whether heads matter is untested, as the metric was not shown to differ between the sides."
        return finding(premise.contrast, "heads matter", wording, Estimate())
    matters = [is_clear(row.p, Estimate.of(row, "delta_shift"), 0) for _, row in heads.iterrows()]
    ranked = heads.assign(matters=matters, loss=-premise.value * heads["delta_shift"])
    row, count = ranked.sort_values(["matters", "loss"]).iloc[-1], int(ranked["matters"].sum())
    wording = (
        "of {tested} heads, ablating {count} lessens the shift between the sides, after correction for all of them. "
        "Layer {row[layer]} head {row[head]} changes it by {estimate:.3g} from {shift:.3g}."
    )
    details = {"tested": len(heads), "count": count, "row": row, "shift": premise.value, "control": ("no ablation", 0)}
    change = Estimate.of(row, "delta_shift")
    return finding(premise.contrast, "heads matter", wording, change, found=count > 0, **details)


def overlap_findings(overlap: pd.DataFrame, earlier: Iterable[Finding]) -> Iterator[Finding]:
    with_heads = {own.contrast for own in earlier if own.outcome == "found"}
    counts = "{value:.0f} of their top {top} heads, where chance gives {control_value:.1f}"
    for row in overlap.itertuples():
        p, found = min(1, row.p * len(overlap)), None
        wording = f"untested, as heads were not shown to matter for both. They share {counts}."
        if {row.first, row.second} <= with_heads:
            found = p < SIGNIFICANT
            wording = f"they share {'' if found else 'not clearly '}more heads than by chance: {counts} "
            wording += "({p} after Bonferroni's correction). "
            wording += "Heads that matter for any text count as shared too."
        both, shared, chance = f"{row.first} and {row.second}", Estimate(row.shared), ("chance", row.expected)
        yield finding(both, "heads shared", wording, shared, found=found, control=chance, top=row.top, p=p_text(p))


def findings(run: Run) -> list[Finding]:
    own = list(head_findings(run.table("heads"), run.table("clean")))
    return [*own, *overlap_findings(run.table("overlap"), own)] if "overlap" in run.tables else own


def compare(runs: Mapping[str, Run], out: Run) -> None:
    table = stacked(runs, "heads")
    out.write_table("comparison", table)
    table = table.merge(stacked(runs, "clean")).assign(share=lambda rows: rows["delta_margin"] / rows["margin"].abs())
    strongest = table.groupby(["model", "contrast", "layer", "depth"], sort=False)["share"].min().reset_index()
    drawing.by_layer_and_depth(
        out, strongest, "share", "Each layer's strongest head", "Change in margin / clean margin"
    )


VIEW = View(
    topic=TOPICS["heads"],
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    pools=True,
    details=("overlap",),
    published=published.heads,
)
