"""Figures and findings of translation scores."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from dialoc.results import drawing
from dialoc.results.runs import Run
from dialoc.results.views import stacked, with_interval

SIGNIFICANT = 0.05


def with_direction(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(direction=table["source"] + " → " + table["target"])


def draw_scores(run: Run, scores: pd.DataFrame, name: str, title: str) -> None:
    scores = with_direction(scores)
    colour, places = drawing.colours(scores["system"]), {d: n for n, d in enumerate(scores["direction"].unique())}
    with drawing.figure(run, name, title, size=(7, 1.6 + 0.16 * len(places) * (len(colour) + 2))) as ((axes,),):
        for offset, (system, rows) in zip(
            np.linspace(-0.3, 0.3, len(colour)), scores.groupby("system", sort=False), strict=True
        ):
            y = rows["direction"].map(places) + offset
            axes.hlines(y, rows["low"], rows["high"], color=colour[system], alpha=0.45)
            axes.plot(rows["chrf"], y, "o", color=colour[system], markersize=4)
        axes.set_yticks(list(places.values()), list(places))
        axes.set(xlabel="chrF++ of each run, with its 95% interval over sentences", ylim=(len(places) - 0.5, -0.5))
        drawing.legend(axes, colour)


def draw(run: Run) -> None:
    draw_scores(run, run.table("scores"), "scores", f"Translation by {run.model_name}")


def summary(run: Run) -> pd.DataFrame:
    scores = with_direction(run.table("scores"))
    measures = {"chrF++": ("chrf", "mean"), "sd over seeds": ("chrf", "std"), "target rate": ("target_rate", "mean")}
    measures["of references"] = ("reference_rate", "mean")
    measures |= {"COMET": ("comet", "mean")} if "comet" in scores else {}
    table = scores.groupby(["direction", "system"], sort=False).agg(**measures).reset_index()
    order = {direction: number for number, direction in enumerate(scores["direction"].unique())}
    return table.sort_values("direction", key=lambda names: names.map(order), kind="stable").dropna(axis=1, how="all")


def against_copying(tests: pd.DataFrame, system: str) -> str:
    row = tests[(tests["system"] == system) & (tests["control"] == "copy")].iloc[0]
    verdict = "is below" if row["value"] < 0 else "beats" if row["p_holm"] < SIGNIFICANT else "is within noise of"
    return f"{system} {verdict} copying the source: a difference of {with_interval(row, 1)} chrF++."


def tests_by_direction(run: Run) -> list[tuple[str, pd.DataFrame]]:
    return list(
        with_direction(run.table("tests")).rename(columns={"difference": "value"}).groupby("direction", sort=False)
    )


def findings(run: Run) -> list[str]:
    return [f"{direction}: the {against_copying(tests, 'model')}" for direction, tests in tests_by_direction(run)]


def compare(runs: Mapping[str, Run], out: Run) -> None:
    scores = stacked(runs, "scores")
    out.write_table("comparison", scores)
    labelled = scores.assign(system=(scores["model"] + ": " + scores["system"]).where(scores["arm"] != "copy", "copy"))
    draw_scores(out, labelled, "comparison", "Translation across models")
