"""Figures and tables of patching at cues or decision points, or of a block's parts."""

from collections.abc import Iterable, Mapping
from functools import partial

import pandas as pd
from matplotlib.axes import Axes

from dialoc.causal.claims import answers_differ
from dialoc.cues.claims import EVERY_WORD, cue_verdict, follows_cue
from dialoc.patching.claims import (
    CUE_ADVICE,
    fits_context,
    overall_of,
    site_findings,
    strongest_sites,
    valued,
    with_premise,
)
from dialoc.patching.depths import by_depth
from dialoc.patching.layer_view import NULL, TRANSFER, VARIANTS, mark_thresholds, write_comparison
from dialoc.results import Finding, Run, View, drawing
from dialoc.results.frames import rows_of
from dialoc.results.views import by_claims, stacked, topics_beside, with_intervals

_PLACES = {"last": "the last token", "decision": "decision points", "cue": "cued choices", "answer": "answers"}
_PREMISES = {"decision": fits_context.name, "cue": follows_cue.name, "answer": answers_differ.name}
_WORD_PAIRS_DRAWN = 6
_PARTS = {"resid": "whole layers", "attn": "attention outputs", "mlp": "MLP outputs", "head": "heads"}


def _readable(curves: pd.DataFrame, preferences: pd.DataFrame, either_way: bool) -> pd.DataFrame:
    """The curves whose denominator, the gap between the sides, is clearly not 0. The others are ratios of noise."""
    clear = preferences.query("gap_low > 0 or gap_high < 0" if either_way else "gap_low > 0")
    return valued(curves).merge(clear[["contrast", "words"]])


def _optional(run: Run, name: str) -> pd.DataFrame | None:
    return run.table(name) if name in run.tables else None


def _at_answers(run: Run) -> bool:
    return run.settings["at"] == "answer"


def _title(run: Run) -> str:
    return f"Patching {_PARTS[run.settings['component']]} at {_PLACES[run.settings['at']]}"


def draw_sites(
    axes: Axes,
    curves: pd.DataFrame,
    preferences: pd.DataFrame | None = None,
    null: pd.DataFrame | None = None,
    *,
    either_way: bool = False,
) -> None:
    """One contrast: a map of heads, or the curve over layers with those of the commonest words."""
    contrast, overall = curves["contrast"].iloc[0], overall_of(valued(curves))
    axes.set_title(contrast)
    if overall["value"].isna().all():
        axes.text(0.5, 0.5, "Nothing to patch", ha="center", transform=axes.transAxes)
        return
    if preferences is not None and _readable(overall, preferences, either_way).empty:
        axes.set_title(f"{contrast}: no clear shift, so this is noise")
    elif preferences is not None and "evened" in preferences:
        follows = cue_verdict(rows_of(preferences, contrast).iloc[0]).found
        axes.set_title(contrast if follows else f"{contrast}: a shift, but not shown to be the variety's")
    if "head" in curves:
        drawing.heat_map(axes, overall, "head", "layer", "value", TRANSFER)
        return
    if preferences is not None:
        readable = _readable(curves, preferences, either_way)
        by_words = readable[readable["words"] != EVERY_WORD]
        for words, colour in drawing.colours(by_words["words"].unique()[:_WORD_PAIRS_DRAWN]).items():
            of_words = by_words[by_words["words"] == words]
            drawing.curve(axes, of_words, "layer", "value", band=False, color=colour, linewidth=0.9, label=words)
    colour = "black" if axes.lines else drawing.PALETTE[0]
    drawing.curve(axes, overall, "layer", "value", color=colour, label="all cases, with 95% interval")
    if null is not None and contrast in set(null["contrast"]):
        of_null = overall_of(valued(rows_of(null, contrast)))
        drawing.curve(axes, of_null, "layer", "value", color=drawing.GREY, linestyle=":", label=NULL)
    elif "null" in overall and overall["null"].notna().any():
        drawing.curve(axes, overall, "layer", "null", band=False, color=drawing.GREY, linestyle=":", label=NULL)
    axes.set(xlabel="Patched layer", ylabel=TRANSFER)


def draw(run: Run) -> None:
    title, height = f"{_title(run)} in {run.model_name}", 4.6 if run.settings["component"] == "head" else 4.2
    preferences, null = _optional(run, "preferences"), _optional(run, "null_curves")
    for axes, _, rows in drawing.facets(run, "patching", title, run.table("curves"), height=height):
        draw_sites(axes, rows, preferences, null, either_way=_at_answers(run))
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=2)


def summary(run: Run) -> pd.DataFrame:
    if "preferences" not in run.tables:
        best = strongest_sites(run.table("curves"))
        if "null" not in best and "null_curves" in run.tables:  # an older method keeps it only in a table of its own
            nulls = run.table("null_curves").rename(columns={"mean": "null"})
            best = best.merge(nulls.filter(["contrast", "layer", "head", "null"]), how="left")
        table = best[["contrast", "site", *(["null"] if "null" in best else [])]]
        return table.assign(**{"transfer (95% interval)": with_intervals(best, "value")})
    shares = run.table("preferences")
    table = shares[["contrast", "words", "points"]].assign(
        **{"share that moves toward the second variety": with_intervals(shares, "share"), "mean gap": shares["gap"]}
    )
    if run.settings["component"] == "resid":
        reached = _readable(run.table("curves"), shares, _at_answers(run)).query("value >= 0.5")
        halves = reached.groupby(["contrast", "words"])["layer"].min()
        table = table.join(halves.astype("Int64").rename("50% layer"), on=["contrast", "words"])
    return table


def _premise(run: Run, row: pd.Series) -> Finding:
    if _at_answers(run):
        return answers_differ(row)
    if run.settings["at"] == "cue":
        return follows_cue(row, run.record["names"][row.contrast], run.record["passed_over"][row.contrast], CUE_ADVICE)
    return fits_context(row, run.record["passed_over"][row.contrast])


def findings(run: Run) -> list[Finding]:
    curves, layers = run.table("curves"), _optional(run, "commit_layers")
    if run.settings["at"] == "last":
        return site_findings(curves)
    premises = [_premise(run, row) for _, row in overall_of(run.table("preferences")).iterrows()]
    return [found for premise in premises for found in with_premise(premise, curves, layers)]


def compare(runs: Mapping[str, Run], out: Run) -> None:
    curves, title = overall_of(valued(stacked(runs, "curves"))), f"{_title(next(iter(runs.values())))} across models"
    if all("commit_layers" in run.tables for run in runs.values()):
        write_comparison(runs, out, curves)
        finish = partial(mark_thresholds, lowest=curves["value"].fillna(0).min())
        drawing.by_layer_and_depth(out, curves, "value", title, TRANSFER, finish, control="null")
    else:
        out.write_table("comparison", curves)
        by_layer = curves.dropna(subset="value").groupby(["model", "contrast", "layer"], sort=False)
        best = curves.loc[by_layer["value"].idxmax()]
        drawing.by_layer_and_depth(
            out, best, "value", title, "The most that one patch in the layer brings over", control="null"
        )


def differences(runs: Mapping[str, Run]) -> Iterable[Finding]:
    settings = next(iter(runs.values())).settings
    return by_depth(runs, _PREMISES[settings["at"]]) if settings["component"] == "resid" else by_claims(runs)


VIEW = View(
    topic=lambda settings: topics_beside(__file__)[
        "patching-cue" if (settings["at"], settings["component"]) == ("cue", "resid") else "patching-sites"
    ],
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    differences=differences,
    variants=VARIANTS,
)
