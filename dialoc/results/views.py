"""Finds the module that presents a kind of run."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any, Protocol

import pandas as pd

from dialoc.errors import check_choice
from dialoc.results.runs import Run

ANALYSES = ("patching", "probes", "heads", "geometry", "sae", "steering", "decoupling", "evaluate")


class View(Protocol):
    """All of it works from the run's tables alone."""

    def draw(self, run: Run) -> None: ...

    def summary(self, run: Run) -> pd.DataFrame:
        """The headline numbers."""

    def findings(self, run: Run) -> list[str]:
        """The result in plain sentences, each with its interval and control."""

    def compare(self, runs: Mapping[str, Run], out: Run) -> None:
        """Writes the table `comparison` and figures, for runs by their labels; and `summary`, if not the runs' own."""


def view_of(run: Run) -> View:
    check_choice("kind of run", run.experiment, [*ANALYSES, "compare"])
    name = run.experiment
    if name == "patching" and (run.settings["at"], run.settings["component"]) != ("last", "resid"):
        name = "patching_map" if run.settings["at"] == "positions" else "patching_sites"
    return import_module(f"dialoc.results.{name}")


def stacked(runs: Mapping[str, Run], name: str) -> pd.DataFrame:
    """One table of all runs, with a `model` column first, and `depth` beside a `layer` that lacks it."""
    frames = []
    for label, run in runs.items():
        frame = run.table(name)
        frame.insert(0, "model", label)
        if "layer" in frame and "depth" not in frame:
            depth = frame["layer"] / max(run.record["model"]["n_layers"] - 1, 1)
            frame.insert(list(frame).index("layer") + 1, "depth", depth)
        frames.append(frame)
    return pd.concat(frames, ignore_index=True)


def layer_with_interval(row: pd.Series) -> str:
    layer, low, high = ("never" if pd.isna(row[key]) else int(row[key]) for key in ("layer", "low", "high"))
    return f"{layer} ({low} to {high})"


def measure_of(rows: Any, measure: str) -> Any:
    """A table or row in which `measure` and its bounds are called `value`, `low` and `high`."""
    names = {measure: "value", f"{measure}_low": "low", f"{measure}_high": "high"}
    return rows.rename(names, axis=rows.ndim - 1)


def with_interval(row: pd.Series, digits: int = 2) -> str:
    value, low, high = (f"{row[key]:z.{digits}f}" for key in ("value", "low", "high"))
    return f"{value} ({low} to {high})"
