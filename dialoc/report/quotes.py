"""Leaving the user's text out of a report. A cell stays only if it is known to be a number, a name or our own word."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

import pandas as pd

HIDDEN = "[text]"
_WORDED_SETTINGS = {"template", "choices", "answers", "pattern", "instruction", "system", "reply"}
_NAMES = {
    *("model", "contrast", "variety", "component", "span", "method", "direction", "remedy", "layers", "system"),
    *("source", "target", "template", "group", "cue_group", "choice_group", "cue_variety", "choice_variety", "cue"),
    *("side", "toward", "prefers", "metric", "measure", "labels", "first", "second", "fitted_on", "control", "order"),
    *("angle_to", "site", "strongest head", "result", "counter passes", "holds for, in tokens", "size", "outcome"),
    *("pair_id", "claim", "this run", "published", "published model"),
}
_QUOTED = {"words", "word", "choice", "token", "label", "costliest words", "fires", "promotes"}
_NUMBERS = re.compile(r"(?:[-+\d.,%() ]|e[-+]|to|of|never|none|nan)*")
_NOT_QUOTES = {"", "(all)"}
# A sentence quotes the data as Python would, or in curly quotes.
_AS_IN_PYTHON = r"""(?<![\w'"])(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_QUOTATION = re.compile(rf"{_AS_IN_PYTHON}|“[^“”]*”(?= from \d)|“.*”", re.DOTALL)
_AUDITS_WORDS = "Words that mark "


def _quotes(frame: pd.DataFrame) -> pd.DataFrame:
    """Whether each cell may be the user's text."""

    def of_column(cells: pd.Series) -> pd.Series:
        is_text = cells.map(lambda cell: isinstance(cell, str) and cell not in _NOT_QUOTES).astype(bool)
        if cells.name in _NAMES or cells.name in _QUOTED:
            return is_text & (cells.name in _QUOTED)
        return is_text & ~cells.map(lambda cell: bool(_NUMBERS.fullmatch(str(cell)))).astype(bool)

    return pd.DataFrame({name: of_column(frame[name]) for name in frame}, dtype=bool)


def has_quotes(frame: pd.DataFrame) -> bool:
    return bool(_quotes(frame).to_numpy().any())


def table_without(frame: pd.DataFrame) -> pd.DataFrame:
    """Each text gets a number, so that rows about the same one can still be told."""
    frame = frame.copy()
    for name, is_quote in _quotes(frame).items():
        if is_quote.any():
            numbers = pd.factorize(frame[name][is_quote])[0] + 1
            frame.loc[is_quote, name] = [f"[text {number}]" for number in numbers]
    return frame


def sentence_without(sentence: str, headline: pd.DataFrame | None = None) -> str:
    """An older run names a token of its `headline` in bare parentheses."""
    for label in [] if headline is None else headline.get("label", []):
        sentence = sentence.replace(f"({label})", f"({HIDDEN})")
    return _QUOTATION.sub(HIDDEN, sentence)


def difference_without(sentence: str) -> str:
    """Of a comparison. A setting's values are cut short there, and so need not end their quotes."""
    opening = sentence.partition(": ")[0]
    return f"{opening}." if opening.rpartition(" setting ")[2] in _WORDED_SETTINGS else sentence


def audit_without(notes: list[str]) -> list[str]:
    return [sentence_without(note) for note in notes if not note.startswith(_AUDITS_WORDS)]


def settings_without(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: HIDDEN if name in _WORDED_SETTINGS else value for name, value in settings.items()}


def command_without(command: str, settings: Mapping[str, Any]) -> str:
    flags = {f"--{name.replace('_', '-')}" for name in settings} | {"--out"}
    words, is_worded = [], False
    for word in shlex.split(command):
        flag = word.partition("=")[0]
        if flag in flags or flag.replace("--no-", "--") in flags:
            is_worded = flag[2:] in _WORDED_SETTINGS
            words += [flag, HIDDEN] if is_worded else [word]
        elif not is_worded:
            words.append(word)
    return shlex.join(words)
