"""A task's prompts. Making them needs no weights, so what is wrong with them is found before the long work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import pandas as pd
from rapidfuzz.distance import Levenshtein

from dialoc.contrasts import Contrast, Pair
from dialoc.contrasts.cells import field_names, fields_of, plain, with_fields
from dialoc.contrasts.labels import BothAnswers, options_of
from dialoc.contrasts.pairs import drawn
from dialoc.contrasts.questions import Question
from dialoc.contrasts.sharing import linked_groups
from dialoc.contrasts.templates import fields_in, filled, joined
from dialoc.contrasts.text import separator
from dialoc.contrasts.typos import with_typos
from dialoc.contrasts.units import units_of
from dialoc.errors import DialocError
from dialoc.models.encoders import Encoder
from dialoc.models.pairs import UNREADABLE, check_fits, report_skipped, why_unusable

_BETWEEN_SHOTS = "\n\n"


class Option(NamedTuple):
    typed: str
    text: str
    ids: list[int]  # of the prompt and this answer
    first: int


class Asked(NamedTuple):
    row: dict[str, Any]
    tokens: list[int]
    options: list[Option]
    beginning: str  # its shots


@dataclass(frozen=True)
class Prompts:
    asked: list[Asked]
    skipped: dict[str, str]

    @property
    def table(self) -> pd.DataFrame:
        """pair_id, unit, template, side, characters, edits, prompt, right, right_option"""
        return pd.DataFrame([each.row for each in self.asked])


def _why_unfit(pair: Pair, question: Question, right: BothAnswers | None, encoder: Encoder, limit: int) -> str | None:
    if reason := why_unusable(pair, encoder, limit):
        return reason
    if right is not None and pair.id not in right:
        return "without an answer"
    a, b = (fields_of(pair, side) for side in "ab")
    if any(bool(a.get(name)) != bool(b.get(name)) for wording in question.wordings for name in fields_in(wording)):
        return "with a cell that is empty on one side"
    for fields in (a, b):
        texts = list(options_of(question.choices, fields).values())
        if not encoder.can_read(*texts, *(filled(template, fields) for template in question.templates)):
            return UNREADABLE
        if question.choices and (len(texts) < 2 or len(set(map(plain, texts))) < len(texts)):
            return "with a choice twice, or only one"
    return None


def _set_aside(pairs: Sequence[Pair], shots: int, seed: int) -> tuple[list[Pair], dict[str, str]]:
    """The shots; and by id, why a pair is not tested for their sake."""
    places = drawn([pair.id for pair in pairs], shots, seed)
    groups = linked_groups([(pair.text_a, pair.text_b) for pair in pairs]) if shots else [0] * len(pairs)
    shown = {groups[place] for place in places}
    reasons = {pair.id: "shown as a shot" for pair, group in zip(pairs, groups, strict=True) if group in shown}
    return [pairs[place] for place in places], reasons


@dataclass(frozen=True)
class _Asker:
    question: Question
    encoder: Encoder
    right: BothAnswers | None
    shots: Sequence[Pair]
    names: Sequence[str]  # of the fields that are read
    seed: int

    def _right(self, pair: Pair, side: str) -> tuple[str, str]:
        """Its text, and the choice as it was typed."""
        typed = self.right[pair.id][side == "b"] if self.right else ""
        return options_of(self.question.choices, fields_of(pair, "b" if side == "b" else "a")).get(typed, typed), typed

    def _beginning(self, template: str, side: str) -> str:
        side, parts = "b" if side == "b" and self.question.shots_in == "same" else "a", []
        for pair in self.shots:
            prompt, (answer, _) = filled(template, fields_of(pair, side)), self._right(pair, side)
            parts += [prompt, separator(prompt, answer), answer, _BETWEEN_SHOTS]
        return joined(*parts)

    def _sides(self, pair: Pair) -> dict[str, Mapping[str, str]]:
        """The typing errors fall in every field in which the sides differ."""
        a, b = ({name: fields_of(pair, side)[name] for name in self.names} for side in "ab")
        differing = [name for name in a if a[name] != b[name] and a[name].strip()]
        return {"a": a, "b": b, "typos": a | {name: with_typos(a[name], b[name], self.seed) for name in differing}}

    def ask(self, pair: Pair, unit: str) -> list[Asked]:
        encoder, sides, found = self.encoder, self._sides(pair), []
        edits = sum(Levenshtein.distance(sides["a"][name], sides["b"][name]) for name in self.names)
        for (number, template), (side, fields) in product(enumerate(self.question.templates, 1), sides.items()):
            beginning = self._beginning(template, side)
            prompt, texts = joined(beginning, filled(template, fields)), options_of(self.question.choices, fields)
            text, typed = self._right(pair, side)
            row = {"pair_id": pair.id, "unit": unit, "template": number, "side": side}
            row |= {"characters": sum(map(len, fields.values())), "edits": edits * (side != "a")}
            row |= {"prompt": encoder.shown(prompt), "right": texts.get(typed, text), "right_option": typed}
            options = [Option(choice, text, *encoder.answered(prompt, text)) for choice, text in texts.items()]
            found.append(Asked(row, encoder.prompt(prompt), options, beginning))
        return found

    def positions(self, asked: Asked) -> int:
        written = len(asked.tokens) + self.question.max_new_tokens
        return max((len(option.ids) for option in asked.options), default=written)


def _same_tokens(asked: Asked) -> list[str]:
    """Two choices that the model cannot tell apart, if there are any."""
    seen: dict[tuple[int, ...], str] = {}
    for option in asked.options:
        if (earlier := seen.setdefault(tuple(option.ids), option.text)) is not option.text:
            return [earlier, option.text]
    return []


def prompts_for(
    contrast: Contrast, question: Question, encoder: Encoder, max_positions: int | None, max_tokens: int, seed: int
) -> Prompts:
    question.check_fields(contrast)
    right, names = question.right_answers(contrast), ["text", *field_names(contrast, question.wordings)]
    encoder.check_readable(*(filled(wording, dict.fromkeys(names, "")) for wording in question.wordings))
    pairs = with_fields(contrast, question.wordings)
    skipped = {pair.id: reason for pair in pairs if (reason := _why_unfit(pair, question, right, encoder, max_tokens))}
    shots, shown = _set_aside([pair for pair in pairs if pair.id not in skipped], question.shots, seed)
    skipped |= shown
    if not (kept := [pair for pair in pairs if pair.id not in skipped]):
        report_skipped(contrast.name, skipped, 0)

    asker, every = _Asker(question, encoder, right, shots, names, seed), []
    for pair, unit in zip(kept, units_of(kept), strict=True):
        asked, where = asker.ask(pair, unit), f"In {contrast.name}, pair {pair.id}"
        real, controls = ([each for each in asked if (each.row["side"] == "typos") == kind] for kind in (False, True))
        check_fits(where, max(map(asker.positions, real)), max_positions)
        for same in filter(None, map(_same_tokens, real)):
            raise DialocError(f"{where} has the choices {same[0]!r} and {same[1]!r}, which are the same tokens.")
        is_too_long = max_positions and max(map(asker.positions, controls)) > max_positions
        every += real if is_too_long else asked
    return Prompts(every, skipped)
