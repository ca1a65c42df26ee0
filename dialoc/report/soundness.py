"""The answer to the first question, from what a run recorded of its data."""

from collections.abc import Mapping
from typing import Any

from dialoc.report.answers import Answer
from dialoc.results.sides import Sides

CLEAN, DOUBTFUL = "no problem seen", "check the data"
_HARMLESS = ("are identical on both sides", "are empty on a side")  # no analysis uses such a pair
_CLOSE_WORDING = 0.6  # the share of words in common, below which the pairs are free translations


def _problems(checks: Mapping[str, Any]) -> list[str]:
    return [f"{count:,} {problem}" for problem, count in checks["problems"].items() if problem not in _HARMLESS]


def doubts(about: Mapping[str, Any]) -> list[str]:
    """Each in a few words."""
    checks = about["checks"]
    shortcut = ["script or punctuation can give the variety away"] * checks["typography"]
    return [*shortcut, *_problems(checks), *["mismatched pairs could go unseen"] * (not checks["finds_misaligned"])]


def soundness(about: Mapping[str, Any], sides: Sides) -> Answer:
    """An audit is no test, so its outcome is only whether it saw something to look at."""
    checks, exact = about.get("checks"), " ".join(about["audit"])
    if checks is None:
        return Answer("audit", "", f"{sides.title}: {about['rows']:,} rows. The audit's notes are below.", "", exact)
    part = "" if checks["rows"] == about["rows"] else "first "
    short = f"{sides.title}: {checks['usable']:,} of the {part}{checks['rows']:,} pairs differ, and so can be used."
    if about.get("taken"):
        short += f" They are {about['taken']}."
    if problems := _problems(checks):
        short += f" Of the {checks['rows']:,}, {'; '.join(problems)}."
    if checks["typography"]:
        short += " Script or punctuation alone can give the variety away, and no test here separates those from it."
    if not checks["finds_misaligned"]:
        short += " The check for mismatched translations is unreliable on this data."
    if checks["overlap"] < _CLOSE_WORDING:
        short += f" The sides share only {checks['overlap']:.0%} of their words, so a word that differs need not mark "
        short += "the variety, and a cue's effect is harder to show."
    return Answer("audit", DOUBTFUL if doubts(about) else CLEAN, short, "", exact)
