"""Figures of groups, and of cues crossed with choices."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from dialoc.behaviour.group_claims import MEASURES, group_findings
from dialoc.results import Estimate, Finding, Run, drawing

_LONGEST_LABEL, _MOST_NUMBERED = 30, 12


def draw_forest(axes: Axes, rows: pd.DataFrame) -> None:
    (measure, control), places = MEASURES[rows["measure"].iloc[0]], np.arange(len(rows))
    kinds = [
        ("value", "", -0.12, drawing.PALETTE[0], "the group"),
        ("control", "control_", 0.12, drawing.GREY, control),
    ]
    for column, prefix, offset, colour, label in kinds:
        axes.hlines(places + offset, rows[f"{prefix}low"], rows[f"{prefix}high"], color=colour)
        faces = [colour if is_tested else "white" for is_tested in rows["tested"]]
        axes.scatter(rows[column], places + offset, 22, faces, edgecolors=colour, label=label, zorder=3)
    drawing.no_effect(axes)
    notes = ["" if is_tested else ", untested" for is_tested in rows["tested"]]
    labels = zip(rows["group"].str[:_LONGEST_LABEL], rows["units"], notes, strict=True)
    axes.set_yticks(places, [f"{group} ({units}{note})" for group, units, note in labels])
    axes.set(ylabel=f"{rows['by'].iloc[0]} (units)", ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlabel(measure.capitalize(), wrap=True)
    axes.legend()


def draw_crossed(axes: Axes, grid: pd.DataFrame) -> None:
    """Shifts, with the cue down and the choice across."""
    values = grid.to_numpy(dtype=float)
    reach = float(np.nanmax(np.abs(values), initial=0)) or 1.0
    image = axes.imshow(values, cmap="RdBu", vmin=-reach, vmax=reach, aspect="auto")
    axes.figure.colorbar(image, ax=axes, label="Shift, in logits")
    for (row, column), value in np.ndenumerate(values) if grid.shape[1] <= _MOST_NUMBERED else ():
        colour = "white" if abs(value) > 0.6 * reach else "black"
        axes.text(column, row, f"{Estimate(value):.2f}", ha="center", va="center", color=colour)
    axes.set_xticks(range(grid.shape[1]), grid.columns.str[:_LONGEST_LABEL], rotation=30, ha="right")
    axes.set_yticks(range(len(grid)), grid.index.str[:_LONGEST_LABEL])
    axes.set(xlabel="The choice", ylabel="The cue")
    axes.grid(False)


def draw_groups(run: Run) -> None:
    if "by_group" not in run.tables or (table := run.table("by_group")).empty:
        return
    height = max(2.9, 0.8 + 0.32 * table["contrast"].value_counts().max())
    for axes, _, rows in drawing.facets(run, "by_group", f"Each group in {run.model_name}", table, height=height):
        draw_forest(axes, rows)
    if "groups" in run.tables:
        title = f"How far a cue of each group moves the choices of each in {run.model_name}"
        for axes, _, rows in drawing.facets(run, "groups", title, run.table("groups"), height=height + 0.6):
            draw_crossed(axes, rows.pivot(index="cue_group", columns="choice_group", values="shift"))


def findings_of_groups(run: Run) -> Iterator[Finding]:
    if "by_group" in run.tables:
        yield from group_findings(run.table("by_group"))
