"""The answer to the first question, from what a run recorded of its data."""

from collections.abc import Mapping
from typing import Any

from dialoc.results.answers import Answer
from dialoc.results.sides import Sides

_HARMLESS = ("are identical on both sides", "are empty on a side")  # no analysis uses such a pair


def soundness(about: Mapping[str, Any], sides: Sides) -> Answer:
    """An audit is no test, so its outcome is only whether it saw something to look at."""
    checks, exact = about.get("checks"), " ".join(about["audit"])
    if checks is None:
        return Answer("audit", "", f"{sides.title}: {about['rows']:,} rows. The audit's notes are below.", "", exact)
    part = "" if checks["rows"] == about["rows"] else "first "
    short = f"{sides.title}: {checks['usable']:,} of the {part}{checks['rows']:,} pairs differ, and so can be used."
    doubts = [f"{count:,} {problem}" for problem, count in checks["problems"].items() if problem not in _HARMLESS]
    if doubts:
        short += f" Of all those pairs, {'; '.join(doubts)}."
    if checks["typography"]:
        short += " Punctuation or single characters alone can give the variety away."
    if not checks["finds_misaligned"]:
        short += " Whether each row holds the same sentence twice could not be checked."
    is_clean = not doubts and not checks["typography"] and checks["finds_misaligned"]
    return Answer("audit", "no problem seen" if is_clean else "worth a look", short, "", exact)
