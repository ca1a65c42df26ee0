"""The first screen: one line for each question, in everyday words, and one picture."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from dialoc.report.figures import Figure
from dialoc.report.parts import Data, Part
from dialoc.report.soundness import CLEAN, DOUBTFUL, doubts, soundness
from dialoc.results import Claim, Retelling

_MIXED = "in part"
_MOST_NAMED = 3
_OUTCOMES = {"found": "found", "not found": "not shown", "untested": "untested"}


class Line(NamedTuple):
    outcome: str
    text: str


def _opening(text: str, *names: str) -> str:
    """As a sentence begins. A name keeps its small letter."""
    return text if text.startswith(names) else text[:1].upper() + text[1:]


def about_the_data(data: Sequence[Data]) -> Line:
    checked = [each for each in data if "checks" in each.about]
    if not checked:
        return Line("", "The notes on the data are below." if data else "These runs record no data.")
    doubted = sum(soundness(each.about, each.sides).outcome != CLEAN for each in checked)
    usable, rows = (sum(each.about["checks"][count] for each in checked) for count in ("usable", "rows"))
    if len(checked) > 1 and doubted:
        return Line(DOUBTFUL, f"The checks leave doubts about {doubted} of the {len(checked)} sets of pairs.")
    which = "taken" if all(each.about.get("taken") for each in checked) else "checked"
    text = f"{usable:,} of the {rows:,} pairs that were {which} can be used"
    if len(checked) < len(data):
        return Line(DOUBTFUL, f"{text}. For the other data, read the notes below.")
    return Line(DOUBTFUL, f"{text}, but {doubts(checked[0].about)[0]}.") if doubted else Line(CLEAN, f"{text}.")


def _by_case(told: Sequence[Retelling]) -> str:
    """Which were found: by name if they are few, and one name tells each from the others."""
    by_model = [f"in {each.run.model_name}" for each in told]
    by_variety = [f"for {each.sides.b if each.sides.are_named else each.sides.title}" for each in told]
    outcomes = [_OUTCOMES[each.finding.outcome] for each in told]
    for names, others in ((by_model, by_variety), (by_variety, by_model)):
        if len(set(names)) == len(told) <= _MOST_NAMED and len(set(others)) == 1:
            cases = list(zip(names, outcomes, strict=True))
            groups = {outcome: [name for name, its in cases if its == outcome] for outcome in _OUTCOMES.values()}
            return "; ".join(f"{outcome} {' and '.join(group)}" for outcome, group in groups.items() if group)
    counts = Counter(outcomes)
    untested = f", with {counts['untested']} untested" * bool(counts["untested"])
    return f"found in {counts['found']} of {len(told)} cases{untested}"


def _about(claim: Claim, told: Sequence[Retelling]) -> Line:
    models, varieties = {each.run.model_name for each in told}, {each.sides[:3] for each in told}
    model = told[0].run.model_name if len(models) == 1 else "the model"
    clause = claim.brief.format(model=model, b=told[0].sides.b if len(varieties) == 1 else "a variety")
    outcomes = {each.finding.outcome for each in told}
    outcome = outcomes.pop() if len(outcomes) == 1 else _MIXED if "found" in outcomes else "not found"
    if outcome == "untested":
        return Line(outcome, f"It is untested whether {clause}.")
    if outcome == "not found":
        return Line(outcome, f"It is not shown that {clause}.")
    if len(told) > 1:
        return Line(outcome, f"{_opening(clause, *models)}: {_by_case(told)}.")
    numbers = f": {claim.in_numbers(told[0])}" if claim.in_numbers else ""
    return Line(outcome, f"{_opening(clause, *models)}{numbers}.")


def _are_alike(claim: Claim, first: Retelling, other: Retelling) -> bool:
    """Heads and neurons, or two places to patch at, are not two cases of one thing."""
    names = {measure.name for measure in map(claim.measure_in, (first, other)) if measure}
    return len(names) < 2 and first.run.settings.get("at") == other.run.settings.get("at")


def answer(parts: Sequence[Part], reasons: Sequence[str]) -> Line:
    """From the parts that ask one question, and why others were left out.

    It is about the tested claim of lowest rank, whether or not another was found.
    """
    forward = [part for part in parts if not part.run.settings.get("reverse")]  # in reverse, the sides change roles
    results = [(claim, told) for part in forward for claim, told in part.results if claim.brief]
    if results:
        lead, first = min(results, key=lambda result: (result[1].finding.outcome == "untested", result[0].rank))
        cases = [told for claim, told in results if claim is lead and _are_alike(lead, first, told)]
        outcome, text = _about(lead, cases)
        beside = next(part.results for part in forward if part.run is first.run) if len(cases) == 1 else []
        asides = [claim.aside(told) for claim, told in beside if claim.aside and told.found]
        return Line(outcome, " ".join([text, *asides]))
    if parts:
        return Line("", "See the findings below, which have no short form.")
    return Line("untested", _opening(reasons[0]) if reasons else "None of these runs asks this.")


def cover(parts: Sequence[Part]) -> Figure | None:
    """From the first topic that has a simple figure."""
    for topic in (part.topic for part in parts):
        figures = [figure for part in parts if part.topic == topic for figure in part.figures]
        if simple := [figure for name in topic.cover for figure in figures if figure.name == name]:
            return simple[0]
    return next((figure for part in parts for figure in part.figures), None)
