"""Figures and findings of translation scores."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from dialoc.results import drawing
from dialoc.results.explanations import TOPICS
from dialoc.results.findings import Estimate, Finding, finding, is_clear, p_text, too_few
from dialoc.results.model_differences import by_intervals
from dialoc.results.runs import Run
from dialoc.results.views import View, stacked
from dialoc.stats import FEWEST_UNITS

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


def against_copying(direction: str, tests: pd.DataFrame, system: str, name: str) -> Iterator[Finding]:
    """One two-sided test decides both claims. The second is made only of a system that scores lower."""
    row = tests[(tests["system"] == system) & (tests["control"] == "copy")].iloc[0]
    lead = Estimate.of(row, "difference")
    differs = None if row["units"] < FEWEST_UNITS else is_clear(row["p_holm"], lead, 0)
    details: dict[str, Any] = {"name": name, "p": p_text(row["p_holm"]), "too_few": too_few(row["units"])}
    details["control"] = ("copying the source", 0)
    if differs is None:
        wording = "{name} is untested against copying the source: among the test pairs, {too_few}. The difference is "
        yield finding(direction, "beats copying", wording + "{estimate:.1f} chrF++.", lead, **details)
        return
    beats = differs and lead.value > 0
    wording = f"{{name}} {'beats' if beats else 'does not beat'} copying the source: a difference of "
    yield finding(direction, "beats copying", wording + "{estimate:.1f} chrF++.", lead, found=beats, **details)
    if lead.value < 0:
        wording = f"{{name}} is {'below' if differs else 'within noise of'} copying ({{p}} after Holm's correction)."
        yield finding(direction, "below copying", wording, lead, found=differs, **details)


def tests_by_direction(run: Run) -> list[tuple[str, pd.DataFrame]]:
    return list(with_direction(run.table("tests")).groupby("direction", sort=False))


def copying_findings(tests: pd.DataFrame) -> Iterator[Finding]:
    for direction, own in with_direction(tests).groupby("direction", sort=False):
        yield from against_copying(direction, own, "model", "the model")


def score_findings(scores: pd.DataFrame) -> Iterator[Finding]:
    wording = "untested, as there is no other system to set beside it. chrF++ is {estimate:.1f}."
    for _, row in with_direction(scores).iterrows():
        yield finding(row.direction, "beats copying", wording, Estimate.of(row, "chrf"))


def findings(run: Run) -> Iterator[Finding]:
    return copying_findings(run.table("tests"))


def samples(run: Run) -> pd.DataFrame:
    outputs = run.table("outputs").query("system != 'copy'")
    first = outputs.groupby(["source", "target", "system"], sort=False).head(_SAMPLES)
    return first.sort_values(["source", "target", "pair_id"])[["system", "text", "output", "reference"]]


def compare(runs: Mapping[str, Run], out: Run) -> None:
    scores = stacked(runs, "scores")
    out.write_table("comparison", scores)
    labelled = scores.assign(system=(scores["model"] + ": " + scores["system"]).where(scores["arm"] != "copy", "copy"))
    _save_scores(out, labelled, "comparison", "Translation across models")


VIEW = View(
    topic=TOPICS["evaluate"],
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    differences=partial(by_intervals, measures={"beats copying": "chrF++ over copying"}),
    details=("tests",),
    samples=samples,
)
