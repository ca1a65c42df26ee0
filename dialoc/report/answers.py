"""A run's findings as plain sentences, for the report and the terminal. Each says no more than its finding."""

import math
from dataclasses import dataclass
from typing import Any

from dialoc.registry import analyses
from dialoc.results import Retelling, Run
from dialoc.results.sides import sides_in, titles_in, without_overrides
from dialoc.results.views import every_claim, topic_of


@dataclass(frozen=True)
class Answer:
    claim: str  # empty in a run from before there were tests
    outcome: str
    short: str  # the answer itself
    evidence: str  # the numbers behind it, with their control
    exact: str  # the finding's own sentence
    contrast: str = ""
    value: float = math.nan


def is_older(run: Run) -> bool:
    analysis = analyses().get(run.experiment)
    return bool(analysis) and run.method_version < analysis.method_version  # type: ignore[union-attr]


def _exact(finding: Any, titles: dict[str, str]) -> str:
    if not finding.contrast:
        return without_overrides(finding.sentence)
    names = [finding.contrast] if finding.contrast in titles else finding.contrast.split(" and ")
    subject = " and ".join(titles.get(name, name) for name in names)
    return without_overrides(subject + finding.sentence.removeprefix(finding.contrast))


def first_and_rest(sentences: str) -> tuple[str, str]:
    first, stop, rest = sentences.partition(". ")
    return first + stop.strip(), rest


def answers(run: Run) -> list[Answer]:
    """An untested finding keeps its own sentence, which says why. So does one made by an older method."""
    sides, titles, found = sides_in(run), titles_in(run) | {"validation": "On validation pairs"}, []
    claims = every_claim()
    for _, finding in run.findings().iterrows():
        exact, told = _exact(finding, titles), None
        teller = claims[finding.claim].plainly if finding.claim in claims else None
        if teller and finding.contrast in sides and finding.outcome != "untested" and not is_older(run):
            told = teller(Retelling(run, finding, named := sides[finding.contrast]))
            told = told if not told or named.are_named else (f"{named.title}: {told[0]}", told[1])
        short, evidence = told or first_and_rest(exact)
        found.append(Answer(finding.claim, finding.outcome, short, evidence, exact, finding.contrast, finding.value))
    return found


def is_own(run: Run, answer: Answer) -> bool:
    """Whether it answers the run's question, and is no premise from an earlier one."""
    claim = every_claim().get(answer.claim)
    return claim is not None and claim.question in (0, topic_of(run).question)


def _without_echoes(every: list[Answer]) -> list[Answer]:
    """A variety that costs less is not also said not to cost more."""
    cheaper = {(answer.contrast, "costs more") for answer in every if answer.claim == "costs less"}
    return [answer for answer in every if (answer.contrast, answer.claim) not in cheaper]


def besides(every: list[Answer], shown: list[Answer]) -> list[Answer]:
    """Those that are not shown, and that no summing up has told already."""
    told = {(answer.contrast, answer.claim, answer.value) for answer in shown}
    return [
        each
        for each in _without_echoes(every)
        if each not in shown and (each.contrast, each.claim, each.value) not in told
    ]


def leading(run: Run, every: list[Answer]) -> list[Answer]:
    """Those that a reader needs: not the side checks, nor a premise that holds. A run with no others gives all."""
    every = _without_echoes(every)
    firsts = {(answer.contrast, answer.claim): answer for answer in reversed(every)}
    summed_up = {name for name, claim in every_claim().items() if claim.first_sums_up}
    every = [each for each in every if each.claim not in summed_up or each is firsts[each.contrast, each.claim]]
    main = {name: claim.question for name, claim in every_claim().items() if claim.question is not None}
    telling = [each for each in every if each.claim in main and (is_own(run, each) or each.outcome != "found")]
    telling.sort(key=lambda each: (main[each.claim], list(main).index(each.claim)))
    return [each for each in every if each.claim == "conditions differ"] + telling if telling else every
