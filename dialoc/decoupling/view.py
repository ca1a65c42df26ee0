"""Figures 1, 5, 6 and 7 of When Alignment Hurts, and the training curves."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from dialoc.decoupling import dose_view, score_view
from dialoc.decoupling.angles import TO_DOMINANT, with_angles
from dialoc.decoupling.score_claims import arm_findings, with_direction
from dialoc.probes.geometry_claims import MEASURES
from dialoc.report import published
from dialoc.results import Finding, Run, drawing
from dialoc.results.views import topics_beside


def _colours(run: Run) -> dict[str, Any]:
    return drawing.colours([*run.table("scores")["system"], *run.table("steps")["system"]])


def _draw_gains(run: Run) -> None:
    tests, scores = (with_direction(run.table(name)) for name in ("tests", "scores"))
    tests = tests[tests["control"] == "baseline"]
    if tests.empty:
        return
    colour, places = _colours(run), {d: n for n, d in enumerate(tests["direction"].unique())}
    systems = list(tests["system"].unique())
    height, comet = 0.8 / len(systems), "comet" in scores
    size = max(2.2, 0.22 * len(places) * (len(systems) + 1))
    with drawing.panels(run, "gains", "Change from plain fine-tuning", 1 + comet, height=size, sharey=True) as panels:
        for number, system in enumerate(systems):
            rows = tests[tests["system"] == system]
            y = rows["direction"].map(places) - 0.4 + height * (number + 0.5)
            panels[0].barh(y, rows["difference"], height, color=colour[system])
            panels[0].hlines(y, rows["low"], rows["high"], color="black", linewidth=1)
            panels[0].plot(rows["difference"], y, "k.")  # a change of 0 has no bar
            if comet:
                means = scores.pivot_table("comet", "direction", "system").loc[rows["direction"]]
                panels[1].barh(y, means[system] - means["baseline"], height, color=colour[system])
        for axes, label in zip(panels, ("chrF++, with 95% interval over seeds and sentences", "COMET"), strict=False):
            axes.axvline(0, color="black", linewidth=0.8)
            axes.set(xlabel=label, ylim=(len(places) - 0.5, -0.5))
        panels[0].set_yticks(list(places.values()), list(places))
        drawing.legend(panels[0], {system: colour[system] for system in systems})


def _seed_means(table: pd.DataFrame, by: list[str], x: str, value: str) -> list[tuple[Any, pd.DataFrame]]:
    """The mean over seeds, with their range as `low` and `high`."""
    spread = table.dropna(subset=value).groupby([*by, x], sort=False)[value].agg(value="mean", low="min", high="max")
    return [(key, rows.sort_values(x)) for key, rows in spread.reset_index().groupby(by, sort=False)]


def _of_finished(run: Run, name: str) -> pd.DataFrame:
    """A run that diverged would flatten the other curves."""
    table, lost = run.table(name), run.table("doses").query("diverged != ''")["system"] if "doses" in run.tables else []
    return table[~table["system"].isin(lost)]


def _with_seeds(steps: pd.DataFrame) -> dict[Any, str]:
    """Each system's label. A dose that was not chosen has fewer seeds, so its curve is not of the same batches."""
    seeds = steps.groupby("system", sort=False)["seed"].nunique()
    notes = {system: f" ({count} of {seeds.max()} seeds)" for system, count in seeds[seeds < seeds.max()].items()}
    return {system: f"{system}{notes.get(system, '')}" for system in seeds.index}


def _draw_training(run: Run) -> None:
    shown = [
        ("steps", "lm_loss", "Language-model loss"),
        ("steps", "penalty", "Penalty, before lambda"),
        ("steps", "first_token_share", "First token's share of the projection"),
        ("validation", "validation_loss", "Validation loss"),
        ("refreshes", "drift_from_start", "Probe's drift from the start (degrees)"),
        ("refreshes", "probe_accuracy", "Probe's held-out accuracy"),
    ]
    steps = _of_finished(run, "steps")
    if "gradient_share" in steps and (steps["gradient_share"] > 0).any():
        shown[2] = ("steps", "gradient_share", "Penalty's share of the gradient")
    systems, colour = list(steps["system"].unique()), _colours(run)
    with drawing.panels(run, "training", "Training: the mean and range over seeds", len(shown), sharex=True) as panels:
        for axes, (table, column, title) in zip(panels, shown, strict=True):
            for (system,), rows in _seed_means(_of_finished(run, table), ["system"], "step", column):
                # Each line is thinner than those beneath it, so that arms that coincide all stay visible.
                above = len(systems) - 1 - systems.index(system)
                width = 0.8 + above * min(1.3, 5 / len(systems))
                shape = drawing.MARKERS.get(colour[system], "o") if len(rows) < 15 else ""
                marker = {"marker": shape, "markersize": 2 + 1.8 * width, "markeredgewidth": 0}
                style = {"color": colour[system], "linewidth": width, "zorder": 3 - above / len(systems), **marker}
                drawing.curve(axes, rows, "step", "value", **style)
            axes.set(title=title, xlabel="Step")
            if column == "gradient_share":
                axes.set_yscale("log")
                drawing.plain_log_ticks(axes.yaxis)
        drawing.legend(panels[0], {label: colour[system] for system, label in _with_seeds(steps).items()})


def _draw_tracking(run: Run) -> None:
    tracking = with_angles(_of_finished(run, "tracking"), run.table("refreshes"))
    colour, dash = drawing.colours(tracking["variety"]), drawing.dashes(tracking["system"])
    angled = (tracking["angle_to"] == TO_DOMINANT).all()
    figures = {
        "codelength": {"codelength": "Codelength (bits)", "projection": "Projection on the probe's direction"},
        "angles": {"angle": f"Angle to {run.record['dominant']} (degrees)", "chrf": "Validation chrF++"},
    }
    if not angled:
        figures["angles"]["angle"] = "Angle to the first probe (degrees)"
    for name, columns in figures.items():
        with drawing.panels(run, name, "Through training: the mean over seeds", 2, height=3.2) as panels:
            for axes, (column, label) in zip(panels, columns.items(), strict=True):
                shown = tracking
                if column == "codelength" and not angled:
                    shown = tracking[tracking["variety"] == run.record["dominant"]]
                for (system, variety), rows in _seed_means(shown, ["system", "variety"], "step", column):
                    style = {"color": colour[variety], "linestyle": dash[system], "marker": "."}
                    drawing.curve(axes, rows, "step", "value", band=False, **style)
                axes.set(xlabel="Step", ylabel=label)
            drawing.legend(panels[0], colour, dash)


def _draw_distances(run: Run) -> None:
    distances = run.table("distances")
    systems, colour = list(distances["system"].unique()), drawing.colours(distances["variety"])
    title = f"Distance from {run.record['dominant']}, before and after fine-tuning"
    size = (max(6, 2.7 * len(systems)), 5.6)
    with drawing.figure(run, "distances", title, 2, len(systems), sharey="row", sharex=True, size=size) as grid:
        for panels, (measure, label) in zip(grid, MEASURES.items(), strict=True):
            for (system, variety), rows in _seed_means(distances, ["system", "variety"], "layer", measure):
                drawing.curve(panels[systems.index(system)], rows, "layer", "value", color=colour[variety])
            for (system,), rows in _seed_means(distances, ["system"], "layer", f"{measure}_mismatched"):
                drawing.curve(
                    panels[systems.index(system)], rows, "layer", "value", band=False, color=drawing.GREY, linestyle=":"
                )
            panels[0].set_ylabel(label)
        for top, bottom, system in zip(*grid, systems, strict=True):
            top.set_title(system)
            bottom.set_xlabel("Layer")
        drawing.legend(grid[0, 0], colour, {"mismatched sentences": ":"})


def draw(run: Run) -> None:
    score_view.draw(run)
    _draw_gains(run)
    _draw_training(run)
    if "doses" in run.tables:
        dose_view.draw(run)
    if "tracking" in run.tables:
        _draw_tracking(run)
    if "distances" in run.tables:
        _draw_distances(run)


def findings(run: Run) -> Iterator[Finding]:
    names = ("tests", "steps", "doses", "acting", "untrained")
    return arm_findings({name: run.table(name) for name in names if name in run.tables})


VIEW = replace(
    score_view.VIEW,
    topic=topics_beside(__file__)["decoupling"],
    findings=findings,
    draw=draw,
    published=published.decoupling,
)
