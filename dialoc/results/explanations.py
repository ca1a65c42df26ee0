"""The fixed prose of a report, from explanations.toml: its questions, topics, claims and glossary."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Topic:
    """One kind of run, as a reader meets it."""

    title: str
    question: int = 0  # of `QUESTIONS`, counted from 1; or 0 for none of them
    what: str = ""  # what was done, in plain words
    method: str = ""  # a sentence for a methods section
    paper: str = ""  # to cite for it
    figures: Mapping[str, str] = field(default_factory=dict)  # captions, by the figure's name
    more_figures: Mapping[str, str] = field(default_factory=dict)  # those that fold away
    next: str = ""  # the command to run after it...
    next_needs: str = ""  # ...on the contrasts for which this claim was found...
    otherwise: str = ""  # ...or this one, if there are none


@dataclass(frozen=True, kw_only=True)
class Claim:
    question: int
    in_summary: bool = False
    control: str = ""
    limit: str = ""  # what one may not conclude


_PROSE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
QUESTIONS: list[str] = _PROSE["questions"]
PAPERS: dict[str, str] = _PROSE["papers"]
GLOSSARY: dict[str, dict[str, str]] = _PROSE["glossary"]
TOPICS = {name: Topic(**own) for name, own in _PROSE["topics"].items()}
CLAIMS = {name: Claim(**own) for name, own in _PROSE["claims"].items()}
