"""Figures and tables of a last-token patching run."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from dialoc.patching.depths import by_depth
from dialoc.patching.layer_claims import commit_findings, commits_in_order
from dialoc.report import published
from dialoc.results import Finding, Run, View, drawing
from dialoc.results.frames import beginning_with
from dialoc.results.views import stacked, topics_beside, with_intervals
from dialoc.stats import FEWEST_UNITS

VARIANTS: dict[str, str | bool] = {"at": "last", "component": "resid", "positions": False}
_CURVES = {"mean": "Mean, with 95% interval", "median": "Median", "pooled": "Pooled over pairs"}
NULL = "control: an unrelated sentence"
TRANSFER = "Share of the difference brought over"


def mark_thresholds(axes: Axes, lowest: float) -> None:
    for threshold in (0.5, 0.9):
        axes.axhline(threshold, color=drawing.GREY, linewidth=0.6, zorder=1)
    axes.set_ylim(min(lowest, 0) - 0.05, 1.04)


def draw_transfer(
    axes: Axes, curves: pd.DataFrame, column: str = "mean", colour: Mapping[str, Any] | None = None, **style: Any
) -> None:
    """A line for each contrast. A dot marks where its mean first reaches one half."""
    for name, rows in curves.groupby("contrast", sort=False):
        look = {"band": column == "mean", "color": (colour or {}).get(name), "label": name} | style
        drawn = drawing.curve(axes, rows, "layer", column, **look)
        if look["band"]:
            reached = rows[rows[column] >= 0.5].head(1)
            axes.plot(reached["layer"], reached[column], "o", color=drawn, markersize=10, fillstyle="none")
    axes.set(xlabel="Patched layer", ylabel=TRANSFER)


def draw(run: Run) -> None:
    curves = run.table("curves")
    null = run.table("null_curves") if "null_curves" in run.tables else curves[:0]
    colour = drawing.colours(curves["contrast"])
    with drawing.figure(run, "patching", f"Last-token patching in {run.model_name}", 1, 3, sharey=True) as (panels,):
        for axes, (column, title) in zip(panels, _CURVES.items(), strict=True):
            draw_transfer(axes, curves, column, colour)
            draw_transfer(axes, null, column, colour, band=False, linestyle=":")
            axes.set_title(title)
            axes.label_outer()
        mark_thresholds(panels[0], curves[list(_CURVES)].min(axis=None))
        drawing.legend(panels[0], colour, {NULL: ":"} if len(null) else None)


def _null_layers(commits: pd.DataFrame) -> list[str]:
    """The null's layer with its interval; empty for a contrast that has no null."""
    if "null_layer" not in commits:
        return [""] * len(commits)
    if "null_low" not in commits:  # an older method gave no interval, and a null for every contrast or for none
        return ["never" if pd.isna(layer) else str(layer) for layer in commits["null_layer"]]
    nulls = commits.filter(like="null_").rename(columns=lambda name: name.removeprefix("null_"))
    return pd.Series(with_intervals(nulls, "layer", "layer")).where(nulls["kl_baseline"].notna().array, "").tolist()


def _later_by(commits: pd.DataFrame) -> list[str]:
    """Empty where the difference from the null has no interval to trust."""
    tested = commits["units"].astype(float) >= FEWEST_UNITS
    return pd.Series(with_intervals(commits, "difference", ".0f")).where(tested.array, "").tolist()


def summary(run: Run) -> pd.DataFrame:
    commits = run.table("commit_layers")
    table = commits[["contrast", "threshold"]].assign(
        **{"layer (95% interval)": with_intervals(commits, "layer", "layer")},
        depth=commits["depth"],
        median=commits["median_layer"],
        pooled=commits["pooled_layer"],
    )
    if "null_layer" in commits:
        table["null's layer"] = _null_layers(commits)
    if "difference" in commits:
        table["later by"] = _later_by(commits)
    if "kl_baseline_median" in commits:
        table["median KL"] = commits["kl_baseline_median"]
    return table.assign(**{"baseline KL": commits["kl_baseline"]}, pairs=commits["pairs"])


def findings(run: Run) -> Iterator[Finding]:
    no_null = "no null could be made from its sentences" if run.settings["null"] else "no null was run"
    yield from commit_findings(run.table("commit_layers"), no_null)
    if "order" in run.tables:
        yield commits_in_order(run.table("order"))


def write_comparison(runs: Mapping[str, Run], out: Run, curves: pd.DataFrame) -> None:
    commits = stacked(runs, "commit_layers")
    leading = ["model", "contrast", "threshold", "layer", "depth", "low", "high"]
    out.write_table("curves", curves)
    out.write_table("comparison", beginning_with(commits, leading))

    # The table of DIA-LOC, section 4.7.
    cells, depths = {}, {}
    for label, run in runs.items():
        layers = run.table("commit_layers").set_index(["threshold", "contrast"])
        n_layers = run.record["model"]["n_layers"]
        cells[f"{label} ({n_layers}L)"] = pd.Series(with_intervals(layers, "layer", "layer"), layers.index)
        depths[f"depth, {label}"] = layers["depth"]
    out.write_table("summary", pd.DataFrame(cells | depths).sort_index().reset_index())

    # With the nulls that table would be too wide to read, so the headline has a row for each model.
    layers = {"layer (95% interval)": with_intervals(commits, "layer", "layer"), "depth": commits["depth"]}
    headline = commits[["threshold", "contrast", "model"]].assign(**layers)
    if "null_layer" in commits:
        headline["null's layer"] = [cell for run in runs.values() for cell in _null_layers(run.table("commit_layers"))]
    if "difference" in commits:
        headline["later by"] = _later_by(commits)
    out.set_headline(headline.sort_values(["threshold", "contrast"], kind="stable"))


def compare(runs: Mapping[str, Run], out: Run) -> None:
    """A panel for each model: with the nulls, one panel would hold too many lines to read."""
    curves = stacked(runs, "curves")
    write_comparison(runs, out, curves)
    with_null = {label: run for label, run in runs.items() if "null_curves" in run.tables}
    nulls = stacked(with_null, "null_curves") if with_null else curves[:0]
    if with_null:
        out.write_table("null_curves", nulls)
    colour = drawing.colours(curves["contrast"])
    title = "Last-token patching across models"
    with drawing.panels(out, "comparison", title, len(runs), sharey=True) as panels:
        for axes, (label, run) in zip(panels, runs.items(), strict=True):
            draw_transfer(axes, curves[curves["model"] == label], colour=colour)
            draw_transfer(axes, nulls[nulls["model"] == label], colour=colour, band=False, linestyle=":")
            mark_thresholds(axes, curves["mean"].min())
            drawing.layer_and_depth_axes(axes, run.record["model"]["n_layers"])
            axes.set(title=label, ylabel=TRANSFER)
        drawing.legend(panels[0], colour, {NULL: ":"} if with_null else None)


VIEW = View(
    topic=topics_beside(__file__)["patching"],
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    differences=by_depth,
    variants=VARIANTS,
    published=published.patching,
)
