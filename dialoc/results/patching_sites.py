"""Figures and findings of patching at decision points, or of a block's parts."""

from collections.abc import Iterator, Mapping
from functools import partial

import pandas as pd
from matplotlib.axes import Axes

from dialoc.results import drawing
from dialoc.results.findings import Estimate, Finding, finding
from dialoc.results.patching import VARIANTS, mark_thresholds, write_comparison
from dialoc.results.runs import Run
from dialoc.results.views import View, stacked, with_intervals

_EVERY_WORD = "(all)"  # as `dialoc.patching` writes it; importing that would load torch
_WORD_PAIRS_DRAWN = 6
_PARTS = {"resid": "block outputs", "attn": "attention outputs", "mlp": "MLP outputs", "head": "heads"}


def _valued(curves: pd.DataFrame) -> pd.DataFrame:
    return curves.rename(columns={"mean": "value", "transfer": "value"})


def _overall(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["words"] == _EVERY_WORD] if "words" in table else table


def _readable(curves: pd.DataFrame, preferences: pd.DataFrame) -> pd.DataFrame:
    """The curves whose denominator, the gap between the sides, is clearly above 0. The others are ratios of noise."""
    return _valued(curves).merge(preferences.query("gap_low > 0")[["contrast", "words"]])


def _optional(run: Run, name: str) -> pd.DataFrame | None:
    return run.table(name) if name in run.tables else None


def _title(run: Run) -> str:
    place = "decision points" if run.settings["at"] == "decision" else "the last token"
    return f"Patching {_PARTS[run.settings['component']]} at {place}"


def draw_sites(
    axes: Axes, curves: pd.DataFrame, preferences: pd.DataFrame | None = None, null: pd.DataFrame | None = None
) -> None:
    """One contrast: a map of heads, or the curve over layers with those of the commonest words."""
    contrast, overall = curves["contrast"].iloc[0], _overall(_valued(curves))
    axes.set_title(contrast)
    if "head" in curves:
        drawing.heat_map(axes, overall, "head", "layer", "value", "Transfer")
        return
    if preferences is not None:
        by_words = _readable(curves, preferences).query("words != @_EVERY_WORD")
        for words, colour in drawing.colours(by_words["words"].unique()[:_WORD_PAIRS_DRAWN]).items():
            own = by_words[by_words["words"] == words]
            drawing.curve(axes, own, "layer", "value", band=False, color=colour, linewidth=0.9, label=words)
    drawing.curve(axes, overall, "layer", "value", color="black", label="all, with 95% interval")
    if null is not None and contrast in set(null["contrast"]):
        own = _overall(_valued(null[null["contrast"] == contrast]))
        drawing.curve(axes, own, "layer", "value", color=drawing.GREY, linestyle=":", label="null")
    axes.set(xlabel="Patched layer", ylabel="Transfer")


def draw(run: Run) -> None:
    contrasts, heads = run.table("curves").groupby("contrast", sort=False), run.settings["component"] == "head"
    title = f"{_title(run)} in {run.model_name}"
    with drawing.panels(run, "patching", title, contrasts.ngroups, height=4.6 if heads else 4.2) as panels:
        for axes, (_, rows) in zip(panels, contrasts, strict=True):
            draw_sites(axes, rows, _optional(run, "preferences"), _optional(run, "null_curves"))
            if not heads:
                axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=2)


def _strongest(curves: pd.DataFrame, null: pd.DataFrame | None) -> pd.DataFrame:
    """Each contrast's site with the most transfer, and the null's there."""
    curves = _overall(_valued(curves))
    best = curves.loc[curves.groupby("contrast", sort=False)["value"].idxmax()]
    keys = [name for name in ("contrast", "layer", "head") if name in best]
    if null is not None:
        best = best.merge(_overall(_valued(null))[[*keys, "value"]].rename(columns={"value": "null"}), how="left")
    sites = "layer " + best["layer"].astype(str) + (" head " + best["head"].astype(str) if "head" in best else "")
    return best.assign(site=sites)


def summary(run: Run) -> pd.DataFrame:
    if "preferences" not in run.tables:
        best = _strongest(run.table("curves"), _optional(run, "null_curves"))
        table = best[["contrast", "site", *(["null"] if "null" in best else [])]]
        return table.assign(**{"transfer (95% interval)": with_intervals(best, "value")})
    shares = run.table("preferences")
    table = shares[["contrast", "words", "points"]].assign(
        **{"m_b > m_a (95% interval)": with_intervals(shares, "share"), "mean gap": shares["gap"]}
    )
    if run.settings["component"] == "resid":
        reached = _readable(run.table("curves"), shares).query("value >= 0.5")
        halves = reached.groupby(["contrast", "words"])["layer"].min()
        table = table.join(halves.astype("Int64").rename("50% layer"), on=["contrast", "words"])
    return table


def site_findings(curves: pd.DataFrame, null: pd.DataFrame | None = None) -> Iterator[Finding]:
    for _, row in _strongest(curves, null).iterrows():
        wording = "of all that were patched, {site} transfers most: {estimate:.2f}"
        if pd.notna(row.get("null")):
            wording += ", against {control_value:.2f} from an unrelated sentence"
        wording += ". The interval does not allow for its having been picked, so this is untested."
        control = ("unrelated sentence", row.get("null"))
        yield finding(row.contrast, "site transfers", wording, Estimate.of(row), control=control, site=row.site)


def _fits_context(row: pd.Series, passed_over: int) -> Finding:
    clear = row.low > 0.5 and row.gap_low > 0
    wording = (
        "the context favours its own side's form in a share of {estimate:.2f} of {points} decision points, where one "
        "half is chance, and by {gap:.2f} logits on average; {passed_over} other differing words give no point. "
    )
    if clear:
        wording += "A word can fit its own sentence without the model knowing the variety."
    else:
        wording += "That is no clear preference, so do not read the curve."
    details = {"points": row.points, "gap": Estimate.of(row, "gap"), "passed_over": passed_over}
    share = Estimate.of(row, "share")
    return finding(row.contrast, "fits context", wording, share, found=clear, control=("chance", 0.5), **details)


def _halfway(commit: pd.Series, null: pd.DataFrame | None) -> Finding:
    wording, there = "half of that preference transfers at layer {estimate:layer}. ", Estimate()
    if null is not None and commit.contrast in set(null["contrast"]) and pd.notna(commit.layer):
        there = Estimate.of(
            _overall(null).set_index(["contrast", "layer"]).loc[commit.contrast, commit.layer], "transfer"
        )
        wording += "An unrelated sentence transfers {there:.2f} there. The difference is not tested."
    else:
        wording += "There is no null to set beside it, so this is untested."
    control, layer = ("transfer from an unrelated sentence", there.value), Estimate.of(commit, "layer")
    return finding(commit.contrast, "commits apart from null", wording, layer, control=control, there=there)


def decision_findings(
    curves: pd.DataFrame,
    preferences: pd.DataFrame,
    passed_over: Mapping[str, Mapping[str, int]],
    commits: pd.DataFrame | None,
    null: pd.DataFrame | None = None,
) -> Iterator[Finding]:
    for _, row in _overall(preferences).iterrows():
        fits = _fits_context(row, sum(passed_over[row.contrast].values()))
        yield fits
        if fits.outcome != "found":
            continue
        if commits is None:
            yield from site_findings(curves[curves["contrast"] == row.contrast], null)
        else:  # the last layer transfers everything by construction, so the strongest site would say nothing
            yield _halfway(commits[commits["contrast"] == row.contrast].query("threshold == 0.5").iloc[0], null)


def findings(run: Run) -> Iterator[Finding]:
    curves, null = run.table("curves"), _optional(run, "null_curves")
    if "preferences" not in run.tables:
        return site_findings(curves, null)
    commits = _optional(run, "commit_layers")
    return decision_findings(curves, run.table("preferences"), run.record["passed_over"], commits, null)


def compare(runs: Mapping[str, Run], out: Run) -> None:
    curves, title = _overall(_valued(stacked(runs, "curves"))), f"{_title(next(iter(runs.values())))} across models"
    if all("commit_layers" in run.tables for run in runs.values()):
        write_comparison(runs, out, curves)
        finish = partial(mark_thresholds, lowest=curves["value"].min())
        drawing.by_layer_and_depth(out, curves, "value", title, "Transfer, with 95% interval", finish)
    else:
        out.write_table("comparison", curves)
        best = curves.loc[curves.groupby(["model", "contrast", "layer"], sort=False)["value"].idxmax()]
        drawing.by_layer_and_depth(out, best, "value", title, "The most transfer in the layer")


VIEW = View(findings=findings, draw=draw, summary=summary, compare=compare, variants=VARIANTS)
