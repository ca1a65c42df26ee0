"""What the report shows of one run, and of one data set."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from dialoc.registry import analyses
from dialoc.report import quotes
from dialoc.report.answers import Answer, answers, first_and_rest, is_older, leading
from dialoc.report.figures import Figure, narrow_versions
from dialoc.report.markup import language_tags
from dialoc.report.tables import Table, chosen_columns, in_words, naming_columns
from dialoc.results import Claim, Retelling, Run, View, compare
from dialoc.results.sides import Sides, languages_in, sides_in, titles_in
from dialoc.results.views import Caption, Topic, every_claim, topic_of, variant_of, view_of

_MOST_SAMPLE_ROWS, _PAIRS_A_QUESTION = 60, 2


@dataclass(frozen=True)
class Data:
    name: str
    about: Mapping[str, Any]
    sides: Sides
    tags: tuple[str, str]  # its sides' languages

    @property
    def sources(self) -> list[dict[str, Any]]:
        return self.about["provenance"].get("sources") or []

    def pairs(self, question: int) -> list[list[str]]:
        """Each question gets others, for as long as they last."""
        examples = self.about.get("examples", [])
        start = (question - 1) * _PAIRS_A_QUESTION % max(len(examples), 1)
        return examples[start : start + _PAIRS_A_QUESTION]


class Part:
    """`others` are the report's runs. Without `quoting`, nothing that it gives holds the user's text."""

    def __init__(self, number: int, run: Run, others: Sequence[Run], quoting: bool) -> None:
        self.run, self.anchor, self._stem = run, f"run-{number}", f"{number}-{run.experiment}"
        self._others, self.quoting = others, quoting
        self.analysis: str = run.record.get("compared", run.experiment)
        self.is_comparison = "compared" in run.record
        self.view: View = view_of(run)
        self.topic: Topic = topic_of(run)
        self.answers = [answer if quoting else self._without_quotes(answer) for answer in answers(run)]
        self.shown = leading(run, self.answers)
        self.sides = sides_in(run)
        self.tags = {name: language_tags(codes) for name, codes in languages_in(run).items()}

    def _without_quotes(self, answer: Answer) -> Answer:
        """One that is split into its first sentence and the rest may be split inside a quotation."""
        is_split = f"{answer.short} {answer.evidence}".strip() == answer.exact
        texts = [answer.exact] if is_split else [answer.exact, answer.short, answer.evidence]
        texts = [quotes.difference_without(answer.exact)] if answer.claim == "conditions differ" else texts
        exact, *told = (quotes.sentence_without(text, self.run.headline) for text in texts)
        short, evidence = told or first_and_rest(exact)
        return replace(answer, short=short, evidence=evidence, exact=exact)

    @property
    def manner(self) -> list[str]:
        """What changes the meaning of any of its numbers."""
        settings = self.run.settings
        ways = {
            "as a chat": settings.get("chat"),
            "from the first variety into the second": settings.get("reverse"),
            "on validation pairs": settings.get("evaluate_on") == "validation",
            f"{settings.get('protocol')} protocol": settings.get("protocol", "controlled") != "controlled",
        }
        return [way for way, holds in ways.items() if holds]

    @property
    def title(self) -> str:
        kind = f"Comparison of {self.analysis}" if self.is_comparison else self.analysis.capitalize()
        variants = [value for name, value in variant_of(self.run).items() if value != self.view.variants[name]]
        return f"{', '.join([self.view.title or kind, *variants, *self.manner])}: {self.run.model_name}"

    @property
    def language(self) -> str:
        """That of all its texts; or empty, which says that it is not known."""
        languages = {tag.partition("-")[0] for tags in self.tags.values() for tag in tags}
        return languages.pop() if len(languages) == 1 else ""

    @cached_property
    def claims(self) -> list[Claim]:
        return [claim for name, claim in every_claim().items() if any(each.claim == name for each in self.answers)]

    @cached_property
    def results(self) -> list[tuple[Claim, Retelling]]:
        """The findings that answer its own question, if today's method made them."""
        found, titles = [], titles_in(self.run)
        asked = {claim.name: claim for claim in self.claims if claim.question == self.topic.question}
        findings = self.run.findings()
        for is_repeat, (_, row) in zip(findings.duplicated(["contrast", "claim"]), findings.iterrows(), strict=True):
            if row.claim in asked and not (is_repeat and asked[row.claim].first_sums_up):
                sides = self.sides.get(row.contrast) or Sides.of(titles.get(row.contrast, row.contrast))
                found.append((asked[row.claim], Retelling(self.run, row, sides)))
        return found if self.run.experiment in analyses() and not is_older(self.run) else []

    @property
    def data_used(self) -> list[tuple[str, str]]:
        """For each data set, or all alike, its title and which of its rows the run took."""
        within, by_way = self.view.used(self.run), dict[str, list[str]]()
        for name, about in self.run.datasets.items():
            how = about["taken"] or f"all {about['rows']:,} pairs"
            title = self.sides[name].title if name in self.sides else name
            by_way.setdefault(f"{how}, with {within}" if within else how, []).append(title)
        return [("; ".join(titles), how) for how, titles in by_way.items()]

    @property
    def command(self) -> str:
        """With its folder, where a comparison's command looks for it."""
        command = self.run.record.get("command")
        if command and not self.quoting:
            command = quotes.command_without(command, self.run.settings)
        return f"{command} {shlex.join(['--out', str(self.run.path)])}" if command else ""

    @property
    def settings(self) -> dict[str, Any]:
        given = {name: value for name, value in self.run.settings.items() if value not in (None, [], False)}
        return given if self.quoting else quotes.settings_without(given)

    @cached_property
    def features(self) -> list[dict[str, Any]]:
        features = self.view.features(self.run)
        if self.quoting:
            return features
        return [feature | {"tokens": {}, "sentences": []} for feature in features if feature.get("sides")]

    @cached_property
    def _pictures(self) -> dict[str, bytes]:
        return self.run.figures

    @property
    def warnings(self) -> list[str]:
        warnings = [
            text if self.quoting else quotes.sentence_without(text) for text in self.run.record.get("warnings", [])
        ]
        if is_older(self.run):
            warnings.append("This run was made with an older version of the method, and is shown as it was.")
        drawn = [name for name in self.run.record["files"] if name.endswith(".png")]
        lost = [name for name in drawn if Path(name).stem not in self._pictures]
        return warnings + [f"The figure {name} is missing or was changed, and is left out." for name in lost]

    def _table(self, name: str, title: str, frame: pd.DataFrame, headings: Mapping[str, str], file: str = "") -> Table:
        frame = frame if self.quoting else quotes.table_without(frame)
        return Table(f"{self._stem}-{name}", title, in_words(frame, self.run, headings), naming_columns(frame), file)

    def _declared(self, name: str, rows: str = "") -> pd.DataFrame:
        frame = self.run.table(name)
        return chosen_columns(frame.query(rows, engine="python") if rows else frame, self.topic.tables[name])

    def _declared_table(self, name: str, rows: str = "", figure: str = "") -> Table:
        headings, file_name = self.topic.tables[name], f"{name}-{figure}" if rows else name
        return self._table(file_name, headings["title"], self._declared(name, rows), headings, f"{name}.csv")

    def _source(self, caption: Caption) -> str:
        return next((name for name in caption.tables if name in self.run.tables), "")

    def _may_show(self, caption: Caption) -> bool:
        source = self._source(caption)
        return self.quoting or (caption.wordless and not (source and quotes.has_quotes(self._declared(source))))

    @cached_property
    def _captions(self) -> dict[str, Caption]:
        unknown = {name: Caption(text=f"The figure {name} of this run.") for name in sorted(self._pictures)}
        known = {name: caption for name, caption in self.topic.figures.items() if name in self._pictures}
        if self.is_comparison and self.run.method_version < compare.METHOD_VERSION:  # it had other colours
            text = "The models side by side. The legend says which line is which."
            known = {name: replace(caption, text=text, alt=text) for name, caption in known.items()}
        return known | {name: caption for name, caption in unknown.items() if name not in known}

    @cached_property
    def figures(self) -> list[Figure]:
        found, narrow = [], narrow_versions(self.run, self._others)
        for name, caption in self._captions.items():
            if self._may_show(caption):
                source = self._source(caption)
                table = self._declared_table(source, caption.rows, name) if source else None
                alt = caption.alt or f"A chart of {name}."
                png = self._pictures[name]
                found.append(Figure(name, caption.text, alt, png, narrow.get(name), table, caption.folded))
        return found

    @property
    def figures_withheld(self) -> int:
        return len(self._captions) - len(self.figures)

    @cached_property
    def tables(self) -> list[Table]:
        """The main numbers, and the tables that stand under no figure."""
        run = self.run
        has_both = "headline" in run.record and "summary" in run.tables  # as a comparison can
        found = [self._table("headline" if has_both else "summary", "The main numbers", run.headline, {})]
        found += [self._table("summary", "Side by side", run.table("summary"), {})] if has_both else []
        placed = {self._source(self._captions[figure.name]) for figure in self.figures}
        # Where a figure names several tables, the later ones are only for runs that lack the first.
        placed |= {name for each in self._captions.values() for name in each.tables if name != self._source(each)}
        names = [name for name in self.topic.tables if name in run.tables and name not in placed]
        return [table for table in [*found, *map(self._declared_table, names)] if len(table.frame)]

    @cached_property
    def published(self) -> tuple[str, Table] | None:
        found = self.view.published(self.run)
        return found and (found[0], Table(f"{self._stem}-published", "Beside the published figures", found[1]))

    @cached_property
    def samples(self) -> Table | None:
        found = self.view.samples(self.run) if self.quoting else None
        return None if found is None else self._table("samples", "Sample outputs", found[:_MOST_SAMPLE_ROWS], {})

    @property
    def every_table(self) -> list[Table]:
        under_figures = [figure.table for figure in self.figures if figure.table]
        return [*self.tables, *under_figures, *([self.published[1]] if self.published else [])]
