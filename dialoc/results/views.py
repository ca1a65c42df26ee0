"""How a kind of run is presented."""

import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd

from dialoc.registry import analyses
from dialoc.results.claims import CLAIMS, Claim
from dialoc.results.findings import Finding
from dialoc.results.model_differences import by_intervals
from dialoc.results.runs import Run
from dialoc.stats import Estimate


@dataclass(frozen=True, kw_only=True)
class Caption:
    """What the report says of a figure."""

    text: str  # what to see in it
    alt: str = ""  # how it looks, for those who cannot see it
    tables: Sequence[str] = ()  # its numbers are in the first of these that the run has...
    rows: str = ""  # ...in the rows that meet this query
    folded: bool = False
    wordless: bool = False  # whether it shows no text of the data, apart from any in its table


@dataclass(frozen=True, kw_only=True)
class Topic:
    """One kind of run, as a reader meets it."""

    title: str
    question: int = 0  # of the report's five, counted from 1; or 0 for none of them
    what: str = ""  # what was done, in plain words
    method: str = ""  # a sentence for a methods section
    # Each has a `text` that stands for `method`, `when` a setting is `equal` to a value, or else is set at all.
    other_methods: Sequence[Mapping[str, Any]] = ()
    paper: str = ""  # to cite for it
    figures: Mapping[str, Caption] = field(default_factory=dict)  # by the figure's name
    cover: Sequence[str] = ()  # figures that a newcomer can read at a glance. The summary shows the first there is
    # By a table's name: its `title`, and the headings of the columns to show. A heading may end in ", in %".
    tables: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    next: str = ""  # the command to run after it...
    next_needs: str = ""  # ...on the contrasts for which this claim was found...
    otherwise: str = ""  # ...or this one, if there are none

    def method_with(self, settings: Mapping[str, Any]) -> str:
        for other in self.other_methods:
            value = settings.get(other["when"])
            if value == other["equal"] if "equal" in other else value:
                return other["text"]
        return self.method


def topics_beside(module_file: str) -> dict[str, Topic]:
    """From the `topics.toml` of an analysis's package. A topic takes the tables of one that it is `like`."""
    by_name = tomllib.loads(Path(module_file).with_name("topics.toml").read_text(encoding="utf-8"))
    for about in by_name.values():
        about["figures"] = {name: Caption(**caption) for name, caption in about["figures"].items()}
        about["tables"] = by_name.get(about.pop("like", ""), {}).get("tables", {}) | about.get("tables", {})
    return {name: Topic(**about) for name, about in by_name.items()}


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


def by_claims(runs: Mapping[str, Run]) -> Iterable[Finding]:
    """Models are compared by the claims that allow it, but not by the premises of an earlier question."""
    asked = topic_of(next(iter(runs.values()))).question
    claims = [claim for claim in every_claim().values() if claim.compared and (claim.question or asked) >= asked]
    return by_intervals(runs, {claim.name: claim.compared for claim in claims})


@dataclass(frozen=True, kw_only=True)
class View:
    """All of it works from a run's tables alone."""

    findings: Callable[[Run], Iterable[Finding]] = lambda run: ()
    draw: Callable[[Run], None] = lambda run: None  # saves the figures
    summary: Callable[[Run], pd.DataFrame] = lambda run: run.findings().drop(columns="sentence")  # the main numbers
    # For runs by their labels: writes the table `comparison` and figures; and `summary`, if not the runs' own.
    compare: Callable[[Mapping[str, Run], Run], None] = lambda runs, out: out.write_table(
        "comparison", stacked(runs, "findings")
    )
    # Settings that make another kind of run, which cannot be compared with this one; and their usual values.
    variants: Mapping[str, str | bool] = field(default_factory=dict)
    # The findings of a comparison. `model_differences` has the tests.
    differences: Callable[[Mapping[str, Run]], Iterable[Finding]] = by_claims
    pools: bool = False  # whether its numbers rest on means over a sentence's tokens

    # The rest is for the report.
    topic: Topic | Callable[[Mapping[str, Any]], Topic] | None = None  # its question and captions; may go by settings
    title: str = ""  # by default the analysis's name
    used: Callable[[Run], str] = lambda run: ""  # what it used of the rows that it took, if not all alike
    samples: Callable[[Run], pd.DataFrame | None] = lambda run: None
    features: Callable[[Run], list[dict[str, Any]]] = lambda run: []
    features_title: str = "Features"
    published: Callable[[Run], tuple[str, pd.DataFrame] | None] = lambda run: None  # a paper's title and figures


def view_for(experiment: str, settings: Mapping[str, Any]) -> View:
    """A comparison, or a run of an analysis that is not registered, gets the plain view."""
    analysis = analyses().get(experiment)
    if analysis is None:
        return View()
    return import_module(analysis.view(settings) if callable(analysis.view) else analysis.view).VIEW


def every_claim() -> dict[str, Claim]:
    """By name. A claim is declared when a view imports its module."""
    for name, analysis in analyses().items():
        view_for(name, {field.name: field.default for field in fields(analysis.settings)})
    return CLAIMS


def view_of(run: Run) -> View:
    return view_for(run.experiment, run.settings)


def topic_for(experiment: str, settings: Mapping[str, Any]) -> Topic:
    topic = view_for(experiment, settings).topic
    return (topic(settings) if callable(topic) else topic) or Topic(title=experiment.capitalize())


def topic_of(run: Run) -> Topic:
    """A comparison has the topic of its runs. An older one did not record which kind of run they were."""
    if "compared" not in run.record:
        return topic_for(run.experiment, run.settings)
    analysis = analyses().get(run.record["compared"])
    usual = vars(analysis.settings()) if analysis else {}
    return topic_for(run.record["compared"], usual | run.record.get("variant", {}))


def with_intervals(table: pd.DataFrame, column: str, spec: str = ".2f") -> list[str]:
    """A column as text, each value with its interval."""
    return [format(Estimate.of(row, column), spec) for _, row in table.iterrows()]


def measure_of(rows: pd.DataFrame, measure: str) -> pd.DataFrame:
    """A table in which `measure` and its bounds are called `value`, `low` and `high`."""
    return rows.rename(columns={measure: "value", f"{measure}_low": "low", f"{measure}_high": "high"})


def variant_of(run: Run) -> dict[str, str]:
    """The settings that make its kind of run. A switch that is on stands as its name."""
    values = {name: run.settings.get(name, usual) for name, usual in view_of(run).variants.items()}
    return {name: name if value is True else value for name, value in values.items() if value}
