"""What the model is given to continue or to reply to: a prompt, after each version of a cue."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from dialoc.contrasts.text import running
from dialoc.cues.choices import WordChoice, units_in_turn
from dialoc.cues.following import CuedCases
from dialoc.stats import FEWEST_UNITS

CUE_KINDS = ("none", "a", "b", "a_evened", "b_evened")


class Cue(NamedTuple):
    shown: WordChoice
    texts: dict[str, str]  # by kind. One of the evened texts is the real one, as that side is already the stranger


class CuedPrompt(NamedTuple):
    unit: str
    cue: Cue
    texts: dict[str, str]  # all that the model reads, by the kind of cue


def evened_cues(cued: CuedCases) -> dict[WordChoice, Cue]:
    """Those that could be evened, in an order in which each unit comes once before any comes again."""
    found = {}
    for case, evened in zip(cued.cases, cued.evened(), strict=True):
        if evened:
            leads = [choice.lead.strip() for each in (case, evened) for choice in (each.after_a, each.after_b)]
            found[case.cue] = Cue(case.cue, dict(zip(CUE_KINDS, ["", *leads], strict=True)))
    return {shown: found[shown] for shown in units_in_turn(list(found), cued.seed)}


def _default_prompts(cued: CuedCases, chats: bool) -> Iterator[CuedPrompt]:
    """The start that a pair's sides share, which leads up to a word that differs. In a chat the cue stands alone."""
    cues = evened_cues(cued)
    faced = {shown: [case.words for case in cued.cases if case.cue == shown] for shown in cues}
    for turn in count() if cues else ():
        for shown, cue in cues.items():
            facing = faced[shown][turn % len(faced[shown])]
            start = facing.start.strip()
            texts = {kind: text if chats and text else running(text, start) for kind, text in cue.texts.items()}
            yield CuedPrompt(facing.unit, cue, texts)


def _users_prompts(cued: CuedCases, prompts: Sequence[str]) -> Iterator[CuedPrompt]:
    """Too few to stand for prompts at large, they are taken as given, and each sample is a unit."""
    cues, random = list(evened_cues(cued).values()), np.random.default_rng(cued.seed)
    places = (place for _ in count() for place in random.permutation(len(prompts)).tolist())
    for number, place in enumerate(places if cues else ()):
        cue = cues[number % len(cues)]
        unit = f"prompt {place + 1}" if len(prompts) >= FEWEST_UNITS else f"sample {number}"
        yield CuedPrompt(unit, cue, {kind: running(text, prompts[place]) for kind, text in cue.texts.items()})


def cued_prompts(cued: CuedCases, prompts: Sequence[str]) -> Iterator[CuedPrompt]:
    """Without end, unless there is no cue."""
    return _users_prompts(cued, prompts) if prompts else _default_prompts(cued, bool(cued.model.encoder.closing))
