"""Figures and tables of translation scores."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from dialoc.decoupling.score_claims import copying_findings, with_direction
from dialoc.results import Finding, Run, View, drawing
from dialoc.results.views import stacked, topics_beside

_SAMPLES = 2  # of each system in each direction


def draw_scores(axes: Axes, scores: pd.DataFrame) -> None:
    scores = with_direction(scores)
    colour = drawing.colours(scores["system"])
    places = {direction: place for place, direction in enumerate(scores["direction"].unique())}
    offsets = np.linspace(-0.3, 0.3, len(colour)) if len(colour) > 1 else [0]
    for offset, (system, rows) in zip(offsets, scores.groupby("system", sort=False), strict=True):
        y = rows["direction"].map(places) + offset
        axes.hlines(y, rows["low"], rows["high"], color=colour[system], alpha=0.45)
        axes.plot(
            rows["chrf"], y, drawing.MARKERS.get(colour[system], "o"), color=colour[system], markersize=4, label=system
        )
    axes.set_yticks(list(places.values()), list(places))
    axes.set(xlabel="chrF++ of each run, with its 95% interval over sentences", ylim=(len(places) - 0.5, -0.5))


def _save_scores(run: Run, scores: pd.DataFrame, name: str, title: str) -> None:
    colour = drawing.colours(scores["system"])
    height = 1.6 + 0.16 * scores.groupby(["source", "target"]).ngroups * (len(colour) + 2)
    with drawing.figure(run, name, title, size=(7, height)) as ((axes,),):
        draw_scores(axes, scores)
        drawing.legend(axes, colour)


def draw(run: Run) -> None:
    _save_scores(run, run.table("scores"), "scores", f"Translation by {run.model_name}")


def summary(run: Run) -> pd.DataFrame:
    scores = with_direction(run.table("scores"))
    measures = {"chrF++": ("chrf", "mean"), "sd over seeds": ("chrf", "std"), "target rate": ("target_rate", "mean")}
    measures["of references"] = ("reference_rate", "mean")
    measures |= {"COMET": ("comet", "mean")} if "comet" in scores else {}
    table = scores.groupby(["direction", "system"], sort=False).agg(**measures).reset_index()
    order = {direction: number for number, direction in enumerate(scores["direction"].unique())}
    return table.sort_values("direction", key=lambda names: names.map(order), kind="stable").dropna(axis=1, how="all")


def findings(run: Run) -> Iterator[Finding]:
    return copying_findings(run.table("tests"))


def samples(run: Run) -> pd.DataFrame:
    outputs = run.table("outputs").query("system != 'copy'")
    first = outputs.groupby(["source", "target", "system"], sort=False).head(_SAMPLES)
    return first.sort_values(["source", "target", "pair_id"])[["system", "text", "output", "reference"]]


def _parts_used(run: Run) -> str:
    wording = "{train:,} for training, {validation:,} for validation and {test:,} for the test"
    if run.settings.get("evaluate_on") == "validation":
        wording = "{train:,} for training, and {validation:,} for both validation and the scores"
    return wording.format(**run.record["pairs"])


def compare(runs: Mapping[str, Run], out: Run) -> None:
    scores = stacked(runs, "scores")
    out.write_table("comparison", scores)
    labelled = scores.assign(system=(scores["model"] + ": " + scores["system"]).where(scores["arm"] != "copy", "copy"))
    _save_scores(out, labelled, "comparison", "Translation across models")


VIEW = View(
    topic=topics_beside(__file__)["evaluate"],
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    samples=samples,
    used=_parts_used,
)
