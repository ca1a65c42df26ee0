"""What the report shows of one run."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from dialoc.report.answers import Answer, answers, is_older, is_own, leading
from dialoc.results import Run, View, cells
from dialoc.results.sides import sides_in, titles_in
from dialoc.results.views import Topic, every_claim, topic_of, variant_of, view_of

_MOST_SAMPLE_ROWS = 60


@dataclass(frozen=True)
class Table:
    name: str  # of its LaTeX file
    frame: pd.DataFrame

    @property
    def rows(self) -> list[list[tuple[str, bool]]]:
        return [list(zip(row, cells.numeric_columns(self.frame), strict=True)) for row in cells.text_rows(self.frame)]

    @property
    def head(self) -> list[tuple[str, bool]]:
        return list(zip(self.frame, cells.numeric_columns(self.frame), strict=True))

    @property
    def latex(self) -> str:
        return cells.latex(self.frame)


@dataclass(frozen=True)
class Figure:
    name: str
    caption: str
    data: str  # a PNG, in base 64


class Part:
    def __init__(self, number: int, run: Run) -> None:
        self.run, self.anchor, self._stem = run, f"run-{number}", f"{number}-{run.experiment}"
        self.analysis: str = run.record.get("compared", run.experiment)
        self.view: View = view_of(run)
        self.topic: Topic = topic_of(run)
        self.answers = answers(run)
        self.shown = leading(run, self.answers)
        self.sides = sides_in(run)
        self.features = self.view.features(run)

    @property
    def title(self) -> str:
        run, view = self.run, self.view
        kind = f"Comparison of {run.record['compared']}" if "compared" in run.record else run.experiment.capitalize()
        variants = [value for name, value in variant_of(run).items() if value != view.variants[name]]
        if run.settings.get("chat"):
            variants.append("as a chat")
        if run.settings.get("protocol", "controlled") != "controlled":
            variants.append(f"{run.settings['protocol']} protocol")
        return f"{', '.join([view.title or kind, *variants])}: {run.model_name}"

    @property
    def in_summary(self) -> list[Answer]:
        main = [each for each in self.shown if is_own(self.run, each) and every_claim()[each.claim].in_summary]
        return main or self.shown[:3]

    @property
    def drawn_from(self) -> str:
        """Which pairs the run took, if not all."""
        taken = dict.fromkeys(about["taken"] for about in self.run.datasets.values())
        return f"Measured on {'; and on '.join(filter(None, taken))}." if any(taken) else ""

    @cached_property
    def _pictures(self) -> dict[str, str]:
        return {name: base64.b64encode(png).decode() for name, png in self.run.figures.items()}

    def _captioned(self, captions: Mapping[str, str]) -> list[Figure]:
        return [Figure(name, captions[name], self._pictures[name]) for name in captions if name in self._pictures]

    @property
    def figures(self) -> list[Figure]:
        unknown = self._pictures.keys() - self.topic.figures.keys() - self.topic.more_figures.keys()
        return self._captioned(
            {**self.topic.figures, **{name: f"The figure {name} of this run." for name in sorted(unknown)}}
        )

    @property
    def more_figures(self) -> list[Figure]:
        return self._captioned(self.topic.more_figures)

    @property
    def warnings(self) -> list[str]:
        warnings = list(self.run.record.get("warnings", []))
        if is_older(self.run):
            warnings.append("This run was made with an older version of the method, and is shown as it was.")
        lost = [
            name for name in self.run.record["files"] if name.endswith(".png") and Path(name).stem not in self._pictures
        ]
        return warnings + [f"The figure {name} is missing or was changed, and is left out." for name in lost]

    def _table(self, name: str, frame: pd.DataFrame) -> Table:
        titles = titles_in(self.run)
        named = {column: frame[column].replace(titles) for column in ("contrast", "direction") if column in frame}
        return Table(f"{self._stem}-{name}", frame.assign(**named))

    @cached_property
    def tables(self) -> dict[str, Table]:
        run = self.run
        # A comparison can have a summary table beside its headline.
        has_both = "headline" in run.record and "summary" in run.tables
        found = {"main numbers": self._table("headline" if has_both else "summary", run.headline)}
        details = [name for name in (*self.view.details, *["summary"] * has_both) if name in run.tables]
        return found | {name: self._table(name, run.table(name)) for name in details}

    @cached_property
    def published(self) -> tuple[str, Table] | None:
        found = self.view.published(self.run)
        return found and (found[0], Table(f"{self._stem}-published", found[1]))

    @property
    def samples(self) -> Table | None:
        found = self.view.samples(self.run)
        return None if found is None else self._table("samples", found[:_MOST_SAMPLE_ROWS])

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.run.settings.items() if value not in (None, [], False)}
