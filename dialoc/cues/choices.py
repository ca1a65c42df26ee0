"""The cued choice: a pair is cut where its sides first part, and put after another pair's sentence."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from os.path import commonprefix

import numpy as np
import pandas as pd
import regex

from dialoc import files
from dialoc.contrasts import Pair
from dialoc.contrasts.edits import Edit, edits_between, first_differing_words
from dialoc.contrasts.sharing import linked_groups
from dialoc.contrasts.text import is_same_word, separator, words
from dialoc.contrasts.units import differing_words, differs_only_in_length, labelled
from dialoc.errors import check_positive
from dialoc.models import scoring
from dialoc.models.encoders import Encoder
from dialoc.models.engine import Engine

CUES = 4
_FARTHEST_CUE = 200  # places along the ring; without a limit, data with few choices would take quadratic time
_HAN = regex.compile(r"\p{Han}")
_ANY_SENTENCE = "Yes."


@dataclass(frozen=True)
class Choice:
    """A context, and the token with which each side goes on from it."""

    context: tuple[int, ...]
    token_a: int
    token_b: int
    lead: str = field(default="", compare=False)  # the text before the pair's own

    @property
    def tokens(self) -> tuple[int, int]:
        return self.token_a, self.token_b


def choices_after(encoder: Encoder, leads: Sequence[str], pair: Pair) -> list[Choice] | None:
    """The pair's choice after each lead, as running text. None if it has none, or not the same after all."""
    leads, sides = [lead.rstrip() for lead in leads], [pair.text_a.lstrip(), pair.text_b.lstrip()]
    between = min(separator(lead, side) for lead in leads for side in sides)  # the same for all
    found = []
    for lead in leads:
        a, b = encoder.unfinished([lead + between + side for side in sides])
        cut = len(commonprefix([a, b]))
        if not 0 < cut < min(len(a), len(b)):
            return None
        found.append(Choice(tuple(a[:cut]), a[cut], b[cut], lead + between))
    return found if len({choice.tokens for choice in found}) == 1 else None


def margins(model: Engine, choices: Sequence[Choice], label: str) -> np.ndarray:
    """`m` for each choice: the logit of b's token minus that of a's."""
    queries = [[(len(choice.context) - 1, token) for token in choice.tokens] for choice in choices]
    found = scoring.logprobs(model, [choice.context for choice in choices], queries, label, normalised=False)
    return np.array([of_b - of_a for of_a, of_b in found])


def copyable(text_a: str, text_b: str) -> frozenset[str]:
    """What a model could copy from one side and not the other: words, and Chinese characters."""
    return differing_words(text_a, text_b) | set(_HAN.findall(text_a)) ^ set(_HAN.findall(text_b))


@dataclass(frozen=True)
class WordChoice:
    """The choice between two words that a pair faces."""

    pair: Pair
    word_a: str
    word_b: str
    unit: str  # pairs that face the same choice, or share a sentence
    chosen: frozenset[str]  # what could be copied to make the choice
    shown: frozenset[str]  # what the pair offers to copy, as a cue
    start: str  # the text before the two words
    chosen_edits: frozenset[Edit]
    shown_edits: frozenset[Edit]

    def can_follow(self, cue: "WordChoice") -> bool:
        if self.unit == cue.unit or (self.pair.document and self.pair.document == cue.pair.document):
            return False
        return not self.could_copy(cue)

    def could_copy(self, cue: "WordChoice") -> bool:
        return self.is_shown_by(cue.shown)

    def is_shown_by(self, shown: frozenset[str]) -> bool:
        return any(is_same_word(ours, theirs) for ours in self.chosen for theirs in shown)


def _word_choice(pair: Pair, unit: str, start: str, both: tuple[str, str]) -> WordChoice:
    sides = pair.text_a, pair.text_b
    chosen = copyable(*both) | set(words(" ".join(both)))
    return WordChoice(pair, *both, unit, chosen, copyable(*sides), start, edits_between(*both), edits_between(*sides))


def word_choices_of(encoder: Encoder, pairs: Sequence[Pair]) -> tuple[list[WordChoice], Counter[str]]:
    """The pairs that face a choice between two words; and how many do not, by reason."""
    facing, passed_over = [], Counter[str]()
    for pair in pairs:
        text_a, text_b = pair.text_a.lstrip(), pair.text_b.lstrip()
        spans, found = first_differing_words(text_a, text_b), choices_after(encoder, [_ANY_SENTENCE], pair)
        if differs_only_in_length(text_a, text_b):
            passed_over["the sides differ only in length"] += 1
        elif not spans:
            passed_over["the sides first differ in a mark, a space or case, and not in a word"] += 1
        elif not found:
            passed_over["one side's tokens are the start of the other's"] += 1
        else:
            both = text_a[slice(*spans[0])], text_b[slice(*spans[1])]
            facing.append((pair, frozenset(found[0].tokens), text_a[: spans[0][0]], both))
    if not facing:
        return [], passed_over
    traits = [[tokens, frozenset(word.casefold() for word in both)] for _, tokens, _, both in facing]
    groups = linked_groups([(pair.text_a, pair.text_b) for pair, *_ in facing], traits=traits)
    units = labelled(groups, [pair.id for pair, *_ in facing])
    word_choices = [
        _word_choice(pair, unit, start, both) for (pair, _, start, both), unit in zip(facing, units, strict=True)
    ]
    return word_choices, passed_over


def _in_seeded_order(word_choices: Sequence[WordChoice], seed: int) -> list[WordChoice]:
    return sorted(word_choices, key=lambda each: files.digest([seed, sorted([each.pair.text_a, each.pair.text_b])]))


def units_in_turn(word_choices: Sequence[WordChoice], seed: int) -> list[WordChoice]:
    """In a seeded order in which each unit comes once before any comes again."""
    by_unit = defaultdict(list)
    for each in _in_seeded_order(word_choices, seed):
        by_unit[each.unit].append(each)
    return [each for turn in zip_longest(*by_unit.values()) for each in turn if each]


@dataclass(frozen=True)
class CuedChoice:
    words: WordChoice
    cue: WordChoice
    after_a: Choice  # after the cue's side a
    after_b: Choice

    @property
    def shares_edit(self) -> bool:
        """Whether the cue shows a change of letters that would turn one of the two words toward the other."""
        return not self.words.chosen_edits.isdisjoint(self.cue.shown_edits)


def _cues_for(model: Engine, ring: Sequence[WordChoice], place: int, count: int) -> Iterator[CuedChoice]:
    facing, units = ring[place], set[str]()
    for step in range(1, min(len(ring), _FARTHEST_CUE)):
        cue = ring[(place + step) % len(ring)]
        if cue.unit in units or not facing.can_follow(cue):
            continue
        found = choices_after(model.encoder, [cue.pair.text_a, cue.pair.text_b], facing.pair)
        if not found or found[0].context == found[1].context:
            continue
        if not model.can_hold(*(choice.context for choice in found)):
            continue
        yield CuedChoice(facing, cue, *found)
        units.add(cue.unit)
        if len(units) == count:
            return


def cued_choices(model: Engine, pairs: Sequence[Pair], cues: int, seed: int) -> tuple[list[CuedChoice], dict[str, int]]:
    """Up to `cues` cases for each pair, in the order of the pairs; and how many pairs have none, by reason.

    A pair takes the next suitable cues in a ring that a seeded hash orders. So each serves as a cue about equally
    often, and neither the order of the pairs nor that of their sides matters.
    """
    check_positive(cues=cues)
    word_choices, passed_over = word_choices_of(model.encoder, pairs)
    ring = _in_seeded_order(word_choices, seed)
    by_pair = {each.pair.id: list(_cues_for(model, ring, place, cues)) for place, each in enumerate(ring)}
    without_cue = sum(not cases for cases in by_pair.values())
    passed_over["no pair of another document and with other words can be the cue"] = without_cue
    return [case for each in word_choices for case in by_pair[each.pair.id]], dict(+passed_over)


def after_side_a(
    model: Engine, word_choices: Sequence[WordChoice], leads: Sequence[WordChoice]
) -> dict[WordChoice, Choice]:
    """Each choice after side a of one of `leads`, so that even a pair's first word has a context."""
    found = {}
    for place, facing in enumerate(word_choices):
        in_turn = (leads[(place + step) % len(leads)] for step in range(min(len(leads), _FARTHEST_CUE)))
        lead = next((cue.pair.text_a for cue in in_turn if not facing.could_copy(cue)), _ANY_SENTENCE)
        for choice in choices_after(model.encoder, [lead], facing.pair) or ():
            if model.can_hold(choice.context):
                found[facing] = choice
    return found


def case_table(cases: Sequence[CuedChoice]) -> pd.DataFrame:
    both = [(case.words, case.cue) for case in cases]
    rows = [(at.pair.id, cue.pair.id, at.unit, cue.unit, at.word_a, at.word_b) for at, cue in both]
    return pd.DataFrame(rows, columns=["pair_id", "cue_id", "unit", "cue_unit", "word_a", "word_b"], dtype=str)
