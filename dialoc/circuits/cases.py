"""The cases that a circuit must explain, in two halves that share no unit: one to rank on, and one to test on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from dialoc import files
from dialoc.contrasts import Contrast
from dialoc.contrasts.templates import filled
from dialoc.contrasts.units import differing_words, units_of
from dialoc.cues.choices import case_table, choosers_of, cued_choices
from dialoc.models.hooked import HookedModel
from dialoc.models.pairs import report_skipped
from dialoc.patching.answer_cases import answer_cases
from dialoc.patching.margins import Rivals
from dialoc.patching.packing import Sentence


@dataclass(frozen=True)
class Half:
    table: pd.DataFrame  # pair_id, unit, word_a, word_b, difference; and at cues, cue_id and cue_unit
    rivals: list[Rivals]  # side a is the target, and side b the source
    texts: Sequence[str]  # both sides of its pairs

    @property
    def units(self) -> list[pd.Series]:
        return [self.table[name] for name in ("unit", "cue_unit") if name in self.table]

    def reversed(self) -> "Half":
        """As if the columns were exchanged. That leaves each shift as it is."""
        return replace(self, rivals=[Rivals(own.source, own.target, own.answer_b, own.answer_a) for own in self.rivals])

    @property
    def contexts(self) -> list[Sentence]:
        """Both sides of each pair's first case."""
        first = (self.rivals[row] for row in self.table.drop_duplicates("pair_id").index)
        return [context for case in first for context in (case.target, case.source)]


@dataclass(frozen=True)
class Halves:
    ranking: Half
    held_out: Half


def _is_held_out(units: Sequence[str], seed: int) -> list[bool]:
    """A seeded hash orders the units, so the order of the pairs does not matter."""
    in_order = sorted(set(units), key=lambda unit: files.digest([seed, unit]))
    held_out = set(in_order[::2])
    return [unit in held_out for unit in units]


def _difference(text_a: str, text_b: str) -> str:
    """By this, a case is recognised in another contrast."""
    return " ".join(sorted(differing_words(text_a, text_b)))


def at_cues(model: HookedModel, pairs: Contrast, cues: int, seed: int) -> Halves:
    """A pair's cues come from its own half."""
    choosers, _ = choosers_of(model.encoder, pairs)
    held_out, halves = _is_held_out([own.unit for own in choosers], seed), []
    for wanted in (False, True):
        own = [chooser.pair for chooser, is_held in zip(choosers, held_out, strict=True) if is_held == wanted]
        cases, _ = cued_choices(model, own, cues, seed)
        rivals = [
            Rivals(case.after_a.context, case.after_b.context, (case.after_a.token_a,), (case.after_a.token_b,))
            for case in cases
        ]
        table = case_table(cases)
        table["difference"] = [_difference(case.chooser.word_a, case.chooser.word_b) for case in cases]
        halves.append(Half(table, rivals, [text for pair in own for text in (pair.text_a, pair.text_b)]))
    return Halves(*halves)


def at_answers(
    model: HookedModel, contrast: Contrast, answers: Sequence[str] | None, template: str, seed: int, max_tokens: int
) -> tuple[Halves, dict[str, str]]:
    """Also why each skipped pair is."""
    found = answer_cases(contrast, answers, template, model.encoder, model.max_positions, max_tokens)
    report_skipped(contrast.name, found.skipped, len(found.contrast))
    table = pd.DataFrame({"pair_id": [pair.id for pair in found.contrast], "unit": units_of(found.contrast)})
    table[["word_a", "word_b"]] = found.answers
    table["difference"] = [_difference(pair.text_a, pair.text_b) for pair in found.contrast]
    held_out, halves = _is_held_out(table["unit"].tolist(), seed), []
    for wanted in (False, True):
        rows = [row for row, is_held in enumerate(held_out) if is_held == wanted]
        pairs = [found.contrast[row] for row in rows]
        texts = [filled(template, text) for pair in pairs for text in (pair.text_a, pair.text_b)]
        halves.append(Half(table.loc[rows].reset_index(drop=True), [found.rivals[row] for row in rows], texts))
    return Halves(*halves), found.skipped
