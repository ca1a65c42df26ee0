"""What a paper needs of a report: the methods paragraph, and the works to cite."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dialoc.report import WORKS
from dialoc.report.answers import is_older
from dialoc.report.parts import Data, Part
from dialoc.results import cells
from dialoc.results.views import every_claim

_PLACE_FIELDS = {"misc": "howpublished", "inproceedings": "booktitle", "article": "journal"}
_OWN_DATA = "model-written for dialoc"
_STATISTICS = (
    "Pairs that share a sentence or differ in the same words count as one unit of evidence. The permutation test flips "
    "the sign of each unit's difference, between the varieties or from the control, 2,000 times. Tests are at the 5% "
    "level, and are corrected for the layers, components or settings that were searched. Intervals are 95%, over units."
)


@dataclass(frozen=True)
class Work:
    key: str
    author: Sequence[str]  # each as "Family, Given"
    year: int | None
    title: str
    place: str
    kind: str = "misc"
    why: str = ""

    @property
    def _families(self) -> list[str]:
        return [name.partition(",")[0].strip("{}") for name in self.author]

    @property
    def in_short(self) -> str:
        names = self._families
        return f"{' and '.join(names) if len(names) < 3 else f'{names[0]} et al.'}, {self.year}"

    @property
    def authors(self) -> str:
        *first, last = (" ".join(name.strip("{}").split(", ")[::-1]) for name in self.author)
        return f"{', '.join(first)} and {last}" if first else last

    @property
    def bibtex(self) -> str:
        """The title's second braces keep its capitals."""
        authors = " and ".join(self.author).replace("_", r"\_")
        fields = {"author": authors, "title": f"{{{cells.as_latex(self.title)}}}", "year": self.year}
        fields[_PLACE_FIELDS[self.kind]] = cells.as_latex(self.place)
        lines = [f"  {name} = {{{value}}}," for name, value in fields.items() if value]
        return "\n".join([f"@{self.kind}{{{self.key},", *lines, "}"])


def _known(is_wanted: Callable[[Mapping[str, Any]], bool]) -> Work | None:
    for key, about in WORKS.items():
        if is_wanted(about):
            return Work(key, **{name: value for name, value in about.items() if name in Work.__annotations__})
    return None


def _work_for(model: Mapping[str, Any]) -> Work | None:
    """A hub model without a known paper is cited by its page. A hub's revision has 40 digits, and a folder's more."""
    if known := _known(lambda about: model["id"].startswith(tuple(about.get("models", ())))):
        return replace(known, why=f"The model {model['name']}")
    publisher = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+", model["id"])
    if not (publisher and len(model["revision"]) == 40):
        return None
    place = f"Hugging Face, revision {model['revision'][:12]}"
    key, author = re.sub(r"\W", "", model["id"].lower()), [f"{{{publisher[1]}}}"]
    return Work(key, author, None, model["id"], place, why=f"The model {model['name']}")


def _corpus_of(data: Data) -> Work | None:
    names = {source.get("corpus") for source in data.sources}
    work = _known(lambda about: not names.isdisjoint(about.get("corpora", ())))
    return work and replace(work, why=f"The data {data.name}")


def _paper(name: str) -> Work | None:
    return _known(lambda about: about.get("paper") == name)


def _papers(part: Part) -> list[Work]:
    works = map(_paper, [part.topic.paper, *(claim.paper for claim in part.claims)])
    return [replace(work, why=work.why or "Its methods are used") for work in works if work]


def _is_a_starter(data: Data) -> bool:
    return any(source.get("text") == _OWN_DATA for source in data.sources)


def _listed(items: Iterable[str]) -> str:
    *first, last = list(dict.fromkeys(items)) or [""]
    return f"{'; '.join(first)}; and {last}" if first else last


def source_of(data: Data) -> str:
    if corpus := _corpus_of(data):
        return f"{corpus.title.partition(':')[0]} ({corpus.in_short})"
    if _is_a_starter(data):
        return "dialoc's model-written starter sets"
    named = [source.get("file") or source.get("dataset") for source in data.sources]
    return " and ".join(dict.fromkeys(map(str, filter(None, named)))) or data.name


@dataclass(frozen=True)
class Sources:
    parts: Sequence[Part]
    data: Sequence[Data]

    @property
    def models(self) -> list[dict[str, Any]]:
        single = [part.run.record["model"] for part in self.parts if not part.is_comparison]
        return list({(model["id"], model["revision"], model["dtype"]): model for model in single}.values())

    @property
    def versions(self) -> list[Mapping[str, str]]:
        every = [part.run.record["versions"] for part in self.parts if not part.is_comparison]
        return list({tuple(versions.items()): versions for versions in every}.values())

    @property
    def _dialoc(self) -> str:
        return " and ".join(dict.fromkeys(versions["dialoc"] for versions in self.versions))

    @property
    def works(self) -> list[Work]:
        title = "dialoc: Mechanistic interpretability of close language varieties"
        software = Work("dialoc", ["{The dialoc contributors}"], 2026, title, f"Software {self._dialoc}".strip())
        papers = [work for part in self.parts for work in _papers(part)]
        by_key: dict[str, Work] = {}
        for work in filter(None, [software, *papers, *map(_work_for, self.models), *map(_corpus_of, self.data)]):
            earlier = by_key.setdefault(work.key, work)
            if work.why not in earlier.why:
                by_key[work.key] = replace(earlier, why=f"{earlier.why}. {work.why}")
        return list(by_key.values())

    @property
    def uncited(self) -> list[str]:
        """What only the user can give a reference for."""
        models = [f"the model {model['name']}" for model in self.models if not _work_for(model)]
        unknown = [data for data in self.data if not (_corpus_of(data) or _is_a_starter(data))]
        return list(dict.fromkeys([*models, *(f"the data in {source_of(data)}" for data in unknown)]))

    def _taken(self, parts: Sequence[Part]) -> str:
        is_one = len(self.data) == 1
        return _listed(how if is_one else f"{how} ({title})" for part in parts for title, how in part.data_used)

    @property
    def methods(self) -> str:
        models = _listed(map(_model_in_words, self.models))
        data = _listed(f"{data.sides.title}, from {source_of(data)}" for data in self.data)
        sentences = [f"Using dialoc {self._dialoc}, we studied {models}. The data was parallel sentences: {data}."]
        sentences *= bool(self.models)
        current = [part for part in self.parts if not (is_older(part.run) or part.is_comparison)]
        by_method: dict[str, list[Part]] = {}
        for part in current:
            by_method.setdefault(part.topic.method_with(part.run.settings), []).append(part)
        by_method.pop("", None)
        cited, earlier = set[str](), ""
        for method, parts in by_method.items():
            papers = sorted({work.in_short for work in _papers(parts[0])} - cited)
            sentences += [method, *(f"That builds on earlier work ({paper})." for paper in papers)]
            if taken := self._taken(parts):
                sentences.append("It took as many pairs, chosen alike." if taken == earlier else f"It took {taken}.")
            if all(told.finding.outcome == "untested" for part in parts for _, told in part.results):
                sentences.append("No test could be made there.")
            cited, earlier = cited.union(papers), taken
        tested = {each.claim for part in self.parts for each in part.answers if each.outcome != "untested"}
        sentences += [claim.method for name, claim in every_claim().items() if claim.method and name in tested]
        sentences += [_STATISTICS] * bool(current)
        if older := sorted({part.analysis for part in self.parts if is_older(part.run)}):
            sentences.append(
                f"[An older version of the method made runs of {', '.join(older)}. Describe those yourself.]"
            )
        return " ".join(sentences)


def _model_in_words(model: Mapping[str, Any]) -> str:
    work = _work_for(model)
    details = [*([work.in_short] if work and work.year else []), f"revision {model['revision'][:12]}"]
    return f"{model['id'] if work else model['name']} ({'; '.join(details)}) in {model['dtype']}"
