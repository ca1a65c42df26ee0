"""One self-contained HTML page for any number of runs, ordered by the questions that they answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from dialoc import files
from dialoc.errors import DialocError
from dialoc.registry import analyses
from dialoc.report import GLOSSARY, PROSE, QUESTIONS, markup
from dialoc.report.parts import Part
from dialoc.report.soundness import soundness
from dialoc.results import Run
from dialoc.results.sides import Sides, sides_by_name
from dialoc.results.views import Topic, every_claim

_SIGNATURE = b'<meta name="generator" content="dialoc">'
_PAIRS_A_QUESTION = 2


@dataclass(frozen=True)
class Omission:
    """An analysis that was planned, and has no run."""

    topic: Topic
    reason: str


@dataclass(frozen=True)
class _Data:
    about: Mapping[str, Any]
    sides: Sides

    def pairs(self, question: int) -> list[list[str]]:
        """Each question gets others, for as long as they last."""
        examples = self.about.get("examples", [])
        start = (question - 1) * _PAIRS_A_QUESTION % max(len(examples), 1)
        return examples[start : start + _PAIRS_A_QUESTION]


def _data(runs: Sequence[Run], audited: Mapping[str, Mapping[str, Any]]) -> list[tuple[str, _Data]]:
    """Runs take different parts of one file, so each file is shown by its largest."""
    largest: dict[tuple[str, str], Mapping[str, Any]] = {}
    recorded = [item for run in runs for item in run.datasets.items() if item[0] not in audited]
    for name, about in [*audited.items(), *recorded]:
        key = name, str(about["provenance"].get("sources") or about["sha256"])
        largest[key] = max(largest.get(key, about), about, key=lambda data: data["rows"])
    sides = sides_by_name(
        {name: about.get("languages", about.get("example_languages", ())) for (name, _), about in largest.items()}
    )
    return [(name, _Data(about, sides[name])) for (name, _), about in largest.items()]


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
    order = list(analyses())
    in_order = sorted(parts, key=lambda part: order.index(part.analysis) if part.analysis in order else len(order))
    topics = {part.topic.title: part.topic for part in in_order}
    by_topic = {title: [part for part in parts if part.topic.title == title] for title in topics}
    return {
        "number": number,
        "text": QUESTIONS[number - 1] if number else "Other results",
        "topics": [_topic(topics[title], some) for title, some in by_topic.items() if some],
        "omissions": [omission for omission in omissions if omission.topic.question == number],
        "data": {name for part in parts for name in part.run.datasets},
    }


def check_replaceable(out: Path) -> None:
    if out.is_dir() or (out.exists() and _SIGNATURE not in out.read_bytes()[:1000]):
        raise DialocError(f"{out} exists and is not a dialoc report. Choose another --out.")


def write_report(
    runs: Sequence[Run],
    out: Path,
    *,
    title: str = "dialoc report",
    failures: Mapping[str, str] | None = None,
    latex: Path | None = None,
    omissions: Sequence[Omission] = (),
    audited: Mapping[str, Mapping[str, Any]] | None = None,
    command: str | None = None,
) -> None:
    """`audited` describes whole files, of which the runs took parts. `command` is the one that repeats all of it."""
    check_replaceable(out)
    parts = [Part(number, run) for number, run in enumerate(runs, 1)]
    questions = [_question(number, parts, omissions) for number in [*range(2, len(QUESTIONS) + 1), 0]]
    topics = [topic["about"] for question in questions for topic in question["topics"]]
    single = [run for run in runs if "compared" not in run.record]
    used = {"found", "control", "interval"}  # grows as the page is written, and the glossary comes last
    content = {
        "title": title,
        "first_question": QUESTIONS[0],
        "questions": [each for each in questions if each["number"] or each["topics"]],
        "parts": parts,
        "data": _data(runs, audited or {}),
        "models": {run.record["model"].get("id"): run.record["model"] for run in single},
        "versions": list(dict.fromkeys(tuple(run.record.get("versions", {}).items()) for run in single)),
        "methods": [topic.method for topic in topics if topic.method],
        "papers": [PROSE["papers"][name] for name in dict.fromkeys(topic.paper for topic in topics if topic.paper)],
        "glossary": GLOSSARY,
        "used_terms": used,
        "failures": failures or {},
        "command": command,
    }
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters |= {"prose": partial(markup.prose, used=used), "anchor": markup.anchor}
    templates.globals |= {"marked": markup.marked, "soundness": soundness}
    files.write_bytes(out, templates.get_template("report.html").render(content).encode())
    for part in parts if latex else ():
        for table in [*part.tables.values(), *(part.published or ())[1:]]:
            files.write_bytes(Path(str(latex), f"{table.name}.tex"), table.latex.encode())
