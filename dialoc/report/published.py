"""The papers' own figures, beside those of a run that measured the same thing."""

import tomllib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from dialoc.contrasts.varieties import variety
from dialoc.protocols import PAPER, protocol_of
from dialoc.report import WORKS
from dialoc.results import Run

_PAPERS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
_DIA_LOC, _ALIGNMENT = _PAPERS["dia-loc"], _PAPERS["alignment"]
_TITLES = {work["paper"]: work["title"] for work in WORKS.values() if "paper" in work}
_PAPER_CODES = {"bm": "nob", "nb": "nob", "nn": "nno", "en": "eng"}
_QWEN = "Qwen 2.5 1.5B"
Row = tuple[str, str, str, str]  # the measure, this run's value, the published one, and its model


def _beside(paper: str) -> Callable[[Callable[[Run], Iterator[Row]]], Callable[[Run], Any]]:
    """Turns rows into what a view gives the report: the paper's title and a table, if anything is comparable."""

    def tabulate(rows_of: Callable[[Run], Iterator[Row]], run: Run) -> tuple[str, pd.DataFrame] | None:
        table = pd.DataFrame(rows_of(run), columns=["measure", "this run", "published", "published model"])
        return (_TITLES[paper], table) if len(table) else None

    return lambda rows_of: partial(tabulate, rows_of)


def _paper_contrasts(run: Run) -> dict[str, str]:
    """The run's contrasts that have the languages of D1, D2 or D3."""
    kinds = {
        name: " ".join(_PAPER_CODES.get(code, variety(code).code) for code in data.get("languages", ()))
        for name, data in run.record["data"].items()
    }
    return {name: _DIA_LOC["contrasts"][kind] for name, kind in kinds.items() if kind in _DIA_LOC["contrasts"]}


@_beside("dia-loc")
def patching(run: Run) -> Iterator[Row]:
    if run.settings["reverse"]:
        return
    commits = run.table("commit_layers").set_index(["contrast", "threshold"])
    for name, theirs in _paper_contrasts(run).items():
        for model, values in _DIA_LOC["patching"].items():
            for threshold, layer in zip((0.5, 0.9), values[theirs], strict=True):
                row = commits.loc[name, threshold]
                published = f"layer {layer}, depth {layer / (values['layers'] - 1):.2f}"
                measured = f"layer {row.layer:.0f}, depth {row.depth:.2f}"
                yield f"{name} ({theirs}), {threshold:.0%}", measured, published, model


@_beside("dia-loc")
def probes(run: Run) -> Iterator[Row]:
    if protocol_of(run.settings["protocol"]) is not PAPER:
        return
    for (name, metric), values in run.table("probes").groupby(["contrast", "metric"], sort=False)["value"]:
        theirs = _paper_contrasts(run).get(name)
        if published := _DIA_LOC["probes"].get(metric, {}).get(theirs):
            measured = f"{values.min():.2f} to {values.max():.2f}"
            yield f"{name} ({theirs}), {metric} over layers", measured, published, _QWEN


@_beside("dia-loc")
def heads(run: Run) -> Iterator[Row]:
    if protocol_of(run.settings["protocol"]) is not PAPER or run.settings["ablation"] != PAPER.ablation:
        return
    drops = run.table("heads").groupby("contrast")["delta_accuracy"].min()
    clean = run.table("clean").set_index("contrast")["accuracy"]
    for name, theirs in _paper_contrasts(run).items():
        if published := _DIA_LOC["heads"].get(theirs):
            yield f"{name} ({theirs}), clean accuracy", f"{clean[name]:.3f}", str(published["clean_accuracy"]), _QWEN
            yield f"{name} ({theirs}), largest drop", f"{drops[name]:.3f}", str(published["largest_drop"]), _QWEN


@_beside("dia-loc")
def sae(run: Run) -> Iterator[Row]:
    if (run.settings["architecture"], run.settings["top"], run.settings["sae"]) != ("relu", 100, None):
        return
    theirs = _paper_contrasts(run)
    for row in run.table("overlap").itertuples():
        if published := _DIA_LOC["sae"].get(" ".join(sorted(theirs.get(name, "") for name in (row.first, row.second)))):
            yield f"{row.first} and {row.second}, overlap", f"{row.iou:.3f}", str(published), _QWEN


@_beside("alignment")
def decoupling(run: Run) -> Iterator[Row]:
    names = run.record["names"]
    scores = run.table("scores").groupby(["source", "target", "system"], sort=False)["chrf"]
    for (source, target, system), chrf in scores:
        direction = f"{names[source]} → {names[target]}"
        if system in ("baseline", "online") and (published := _ALIGNMENT["decoupling"].get(direction)):
            theirs = str(published[system == "online"])
            yield f"{direction}, {system} chrF++", f"{chrf.mean():.1f}", theirs, "Gemma 3 1B"
