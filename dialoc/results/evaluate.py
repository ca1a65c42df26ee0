"""Figures and findings of translation scores."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from dialoc.results import drawing
from dialoc.results.findings import SIGNIFICANT, Estimate, Finding, finding
from dialoc.results.runs import Run
from dialoc.results.views import View, stacked

_SAMPLES = 2  # of each system in each direction


def with_direction(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(direction=table["source"] + " → " + table["target"])


def draw_scores(axes: Axes, scores: pd.DataFrame) -> None:
    scores = with_direction(scores)
    colour = drawing.colours(scores["system"])
    places = {direction: place for place, direction in enumerate(scores["direction"].unique())}
    offsets = np.linspace(-0.3, 0.3, len(colour)) if len(colour) > 1 else [0]
    for offset, (system, rows) in zip(offsets, scores.groupby("system", sort=False), strict=True):
        y = rows["direction"].map(places) + offset
        axes.hlines(y, rows["low"], rows["high"], color=colour[system], alpha=0.45)
        axes.plot(rows["chrf"], y, "o", color=colour[system], markersize=4, label=system)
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


def against_copying(direction: str, tests: pd.DataFrame, system: str, name: str) -> Finding:
    row = tests[(tests["system"] == system) & (tests["control"] == "copy")].iloc[0]
    differs, lead = row["p_holm"] < SIGNIFICANT, Estimate.of(row, "difference")
    verdict = "is within noise of" if not differs else "beats" if lead.value > 0 else "is below"
    wording = "{name} {verdict} copying the source: a difference of {estimate:.1f} chrF++."
    beats, control = differs and lead.value > 0, ("copying the source", 0)
    return finding(direction, "beats copying", wording, lead, found=beats, control=control, name=name, verdict=verdict)


def tests_by_direction(run: Run) -> list[tuple[str, pd.DataFrame]]:
    return list(with_direction(run.table("tests")).groupby("direction", sort=False))


def score_findings(scores: pd.DataFrame) -> Iterator[Finding]:
    wording = "chrF++ is {estimate:.1f}. Without the score of copying the source beside it, this is untested."
    for _, row in with_direction(scores).iterrows():
        yield finding(row.direction, "beats copying", wording, Estimate.of(row, "chrf"))


def findings(run: Run) -> list[Finding]:
    return [against_copying(direction, tests, "model", "the model") for direction, tests in tests_by_direction(run)]


def samples(run: Run) -> pd.DataFrame:
    outputs = run.table("outputs").query("system != 'copy'")
    first = outputs.groupby(["source", "target", "system"], sort=False).head(_SAMPLES)
    return first.sort_values(["source", "target", "pair_id"])[["system", "text", "output", "reference"]]


def compare(runs: Mapping[str, Run], out: Run) -> None:
    scores = stacked(runs, "scores")
    out.write_table("comparison", scores)
    labelled = scores.assign(system=(scores["model"] + ": " + scores["system"]).where(scores["arm"] != "copy", "copy"))
    _save_scores(out, labelled, "comparison", "Translation across models")


VIEW = View(findings=findings, draw=draw, summary=summary, compare=compare, details=("tests",), samples=samples)
