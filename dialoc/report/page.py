"""One self-contained HTML page for any number of runs, ordered by the questions that they answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from dialoc import files
from dialoc.errors import DialocError
from dialoc.registry import analyses
from dialoc.report import GLOSSARY, QUESTIONS, main_results, markup, quotes, summary
from dialoc.report.citing import Sources, source_of
from dialoc.report.parts import Data, Part
from dialoc.report.soundness import soundness
from dialoc.results import Run, cells
from dialoc.results.sides import sides_by_name
from dialoc.results.views import Topic, every_claim

_SIGNATURE = b'<meta name="generator" content="dialoc">'


@dataclass(frozen=True)
class StudyFile:
    path: Path
    text: str
    command: str  # that runs it as it was run


@dataclass(frozen=True)
class Omission:
    """An analysis that was planned, and has no run."""

    topic: Topic
    reason: str


def _data(runs: Sequence[Run], audited: Mapping[str, Mapping[str, Any]], quoting: bool) -> list[Data]:
    """Runs take different parts of one file, so each file is shown by its largest."""
    largest: dict[tuple[str, str], Mapping[str, Any]] = {}
    recorded = [item for run in runs for item in run.datasets.items() if item[0] not in audited]
    for name, about in [*audited.items(), *recorded]:
        key = name, str(about["provenance"].get("sources") or about["sha256"])
        about = about if quoting else {**about, "examples": [], "audit": quotes.audit_without(about["audit"])}
        largest[key] = max(largest.get(key, about), about, key=lambda data: data["rows"])
    languages = {
        name: about.get("languages", about.get("example_languages", ())) for (name, _), about in largest.items()
    }
    sides = sides_by_name(languages)
    return [
        Data(name, about, sides[name], markup.language_tags(languages[name])) for (name, _), about in largest.items()
    ]


def _topic(topic: Topic, parts: Sequence[Part]) -> dict[str, Any]:
    shown, declared = dict.fromkeys(answer.claim for part in parts for answer in part.shown), every_claim()
    claims = [declared[name] for name in shown if name in declared]
    return {
        "about": topic,
        "parts": parts,
        "controls": list(dict.fromkeys(claim.control for claim in claims if claim.control)),
        "limits": [claim.limit for claim in claims if claim.limit],
    }


def _question(number: int, parts: Sequence[Part], omissions: Sequence[Omission]) -> dict[str, Any]:
    parts = [part for part in parts if part.topic.question == number]
    parts.sort(key=lambda part: part.is_comparison)
    order = list(analyses())
    in_order = sorted(parts, key=lambda part: order.index(part.analysis) if part.analysis in order else len(order))
    topics = {part.topic.title: part.topic for part in in_order}
    by_topic = {title: [part for part in parts if part.topic.title == title] for title in topics}
    left_out = [omission for omission in omissions if omission.topic.question == number]
    return {
        "number": number,
        "text": QUESTIONS[number - 1] if number else "Other results",
        "topics": [_topic(topics[title], some) for title, some in by_topic.items() if some],
        "omissions": left_out,
        "data": {name for part in parts for name in part.run.datasets},
        "answer": summary.answer(parts, [omission.reason for omission in left_out]),
    }


def check_replaceable(out: Path) -> None:
    if out.is_dir() or (out.exists() and _SIGNATURE not in out.read_bytes()[:1000]):
        raise DialocError(f"{out} exists and is not a dialoc report. Choose another --out.")


def _rendered(content: Mapping[str, Any]) -> str:
    loader, links = jinja2.FileSystemLoader(Path(__file__).parent), markup.Links()
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.undefined = jinja2.StrictUndefined  # or a fault in a table would leave it out in silence
    templates.filters |= {"prose": links.prose, "anchor": markup.anchor}
    templates.globals |= {"marked": markup.marked, "soundness": soundness, "source_of": source_of, "links": links}
    return templates.get_template("report.html").render(content)


def write_report(
    runs: Sequence[Run],
    out: Path,
    *,
    title: str = "dialoc report",
    failures: Mapping[str, str] | None = None,
    latex: Path | None = None,
    omissions: Sequence[Omission] = (),
    audited: Mapping[str, Mapping[str, Any]] | None = None,
    study: StudyFile | None = None,
    quoting: bool = True,
) -> None:
    """`audited` describes whole files, of which the runs took parts. Without `quoting`, the user's text is left out."""
    check_replaceable(out)
    parts = [Part(number, run, runs, quoting) for number, run in enumerate(runs, 1)]
    questions = [_question(number, parts, omissions) for number in [*range(2, len(QUESTIONS) + 1), 0]]
    in_order = [part for question in questions for topic in question["topics"] for part in topic["parts"]]
    data, results = _data(runs, audited or {}, quoting), main_results.tidy(in_order)
    exports = {}
    if len(results):
        exports = {"tex": main_results.as_latex(results), "csv": main_results.as_csv(results)}
    content = {
        "title": title,
        "first_question": QUESTIONS[0],
        "first_answer": summary.about_the_data(data),
        "questions": [each for each in questions if each["number"] or each["topics"]],
        "cover": summary.cover(in_order),
        "results": len(results) and main_results.as_table(results),
        "results_legend": main_results.LEGEND,
        "exports": exports,
        "parts": parts,
        "data": data,
        "sources": Sources(in_order, data),
        "glossary": GLOSSARY,
        "failures": {name: reason * quoting for name, reason in (failures or {}).items()},
        "study": study if quoting else None,
        "quoting": quoting,
    }
    files.write_bytes(out, _rendered(content).encode())
    if latex:
        for table in [table for part in parts for table in part.every_table]:
            files.write_bytes(latex / f"{table.name}.tex", cells.latex(table.frame).encode())
        for suffix, export in exports.items():
            files.write_bytes(latex / f"{main_results.NAME}.{suffix}", export.encode())
