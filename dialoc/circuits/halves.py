"""The cases to explain, in two halves that share no unit: one to choose on, and a held-out one to test on."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from dialoc.causal.builders import after_cues, at_answers
from dialoc.causal.cases import Cases
from dialoc.contrasts import Contrast
from dialoc.contrasts.pairs import drawn
from dialoc.contrasts.templates import TEXT
from dialoc.contrasts.units import differing_words
from dialoc.cues.choices import units_in_turn, word_choices_of
from dialoc.cues.following import cued_cases
from dialoc.errors import DialocError, check_choice, check_positive
from dialoc.inference import Units
from dialoc.models import HookedModel
from dialoc.models.pairs import tokenize_pairs


def _difference(text_a: str, text_b: str) -> str:
    """By this, a case is recognised in another contrast."""
    return " ".join(sorted(differing_words(text_a, text_b)))


def _halves_at_cues(model: HookedModel, pairs: Contrast, cues: int, most: int | None, seed: int) -> list[Cases]:
    """A pair's cues come from its own half."""
    facing, _ = word_choices_of(model.encoder, pairs)
    is_held_out, halves = Units([choice.unit for choice in facing], seed=seed).held_out_half(), []
    for is_in_half in (~is_held_out, is_held_out):
        taken = set(units_in_turn(list(compress(facing, is_in_half)), seed)[:most])
        some = pairs.with_pairs(choice.pair for choice in facing if choice in taken)
        halves.append(half := after_cues(cued_cases(model, some, cues, seed), {}))
        half.table["difference"] = list(map(_difference, half.table["word_a"], half.table["word_b"]))
    return halves


def _halves_at_answers(cases: Cases, most: int | None, seed: int) -> list[Cases]:
    cases.table["difference"] = [_difference(case.pair.text_a, case.pair.text_b) for case in cases.rows]
    is_held_out = Units.of(cases.table, seed).held_out_half()
    halves = [cases.take(np.flatnonzero(is_in_half)) for is_in_half in (~is_held_out, is_held_out)]
    return [half.take(sorted(drawn(list(half.table["pair_id"]), most, seed))) if most else half for half in halves]


class Halves(NamedTuple):
    choosing: Cases
    held_out: Cases
    pairs: Contrast  # the usable ones
    skipped: dict[str, str]


def halves_of(
    model: HookedModel,
    contrast: Contrast,
    *,
    at: str,
    answers: Sequence[str] | None,
    template: str,
    cues: int,
    seed: int,
    max_tokens: int,
    per_half: int | None = None,
) -> Halves:
    check_positive(per_half=per_half)
    check_choice("place", at, ("cue", "answer"))
    if at == "cue" and (answers is not None or template != TEXT):
        raise DialocError("Answers and a template need at='answer'.")
    if model.remote:
        raise DialocError("A circuit needs gradients, which a remote model does not give.")
    if at == "cue":
        pairs = tokenize_pairs(model, contrast, max_tokens)
        choosing, held_out = _halves_at_cues(model, pairs.contrast, cues, per_half, seed)
        return Halves(choosing, held_out, pairs.contrast, pairs.skipped)
    cases = at_answers(model, contrast, answers=answers, template=template, seed=seed, max_tokens=max_tokens)
    choosing, held_out = _halves_at_answers(cases, per_half, seed)
    return Halves(choosing, held_out, contrast.with_pairs(case.pair for case in cases.rows), cases.skipped)
