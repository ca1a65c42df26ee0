"""The claims of P5."""

from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

from dialoc.results import Estimate, Finding, claim, verdict
from dialoc.results.findings import ONLY_APART, is_clear, p_text, too_few
from dialoc.stats import SIGNIFICANT


def strongest_heads(heads: pd.DataFrame, clean: pd.DataFrame) -> pd.DataFrame:
    """Each contrast's most harmful head: among those that pass the test, if any do."""
    exact = heads.query("method == 'exact'")
    p = exact["p"] if "p" in exact else exact["q"].where(exact["delta_margin"] < 0)  # an older method has only q
    exact = exact.assign(tested=1, harmful=p < SIGNIFICANT)
    totals = exact.groupby("contrast", sort=False)[["tested", "harmful"]].sum()
    ranked = exact.sort_values(["harmful", "delta_margin"], ascending=[False, True]).drop(columns=list(totals))
    return clean.merge(ranked.drop_duplicates("contrast").join(totals, on="contrast"))


@claim(
    "heads matter",
    question=3,
    control="The same probe with no head switched off.",
    limit="That the model knows a variety, or that those heads carry more than the differing words themselves.",
    brief="single parts of {model} help to tell the two varieties apart",
    rank=2,
)
def heads_matter(row: pd.Series) -> Finding:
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
    return verdict(row.contrast, wording, change, found, control=control, row=row, **details)


def head_findings(heads: pd.DataFrame, clean: pd.DataFrame) -> Iterator[Finding]:
    return (heads_matter(row) for _, row in strongest_heads(heads, clean).iterrows())


@heads_matter.also
def metric_heads_matter(heads: pd.DataFrame, premise: Finding) -> Finding:
    """`premise` is whether the metric differs between the sides at all."""
    if premise.outcome != "found":
        wording = "whether heads matter is untested, as the metric was not shown to differ between the sides."
        return verdict(premise.contrast, wording, Estimate(), None)
    matters = [is_clear(row.p, Estimate.of(row, "delta_shift"), 0) for _, row in heads.iterrows()]
    ranked = heads.assign(matters=matters, loss=-premise.value * heads["delta_shift"])
    row, count = ranked.sort_values(["matters", "loss"]).iloc[-1], int(ranked["matters"].sum())
    wording = (
        "of {tested} heads, ablating {count} lessens the shift between the sides, after correction for all of them. "
        "Layer {row[layer]} head {row[head]} changes it by {estimate:.3g} from {shift:.3g}."
    )
    details = {"tested": len(heads), "count": count, "row": row, "shift": premise.value, "control": ("no ablation", 0)}
    change = Estimate.of(row, "delta_shift")
    return verdict(premise.contrast, wording, change, count > 0, **details)


@claim("heads shared")
def heads_shared(row: Any, comparisons: int, with_heads: set[str]) -> Finding:
    counts = "{value:.0f} of their top {top} heads, where chance gives {control_value:.1f}"
    p, found = min(1, row.p * comparisons), None
    wording = f"untested, as heads were not shown to matter for both. They share {counts}."
    if {row.first, row.second} <= with_heads:
        found = p < SIGNIFICANT
        wording = f"they share {'' if found else 'not clearly '}more heads than by chance: {counts} "
        wording += "({p} after Bonferroni's correction). Heads that matter for any text count as shared too."
    details = {"control": ("chance", row.expected), "top": row.top, "p": p_text(p)}
    return verdict(f"{row.first} and {row.second}", wording, Estimate(row.shared), found, **details)


def overlap_findings(overlap: pd.DataFrame, earlier: Iterable[Finding]) -> list[Finding]:
    with_heads = {found.contrast for found in earlier if found.outcome == "found"}
    return [heads_shared(row, len(overlap), with_heads) for row in overlap.itertuples()]
