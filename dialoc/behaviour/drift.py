"""For how long a cue holds: the cued choice, with filler between the cue and the choice."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice

import numpy as np
import pandas as pd

from dialoc.behaviour.reply_prompts import CUE_KINDS, Cue, evened_cues
from dialoc.contrasts.marks import Marks
from dialoc.contrasts.text import running
from dialoc.cues.choices import WordChoice, units_in_turn
from dialoc.cues.following import CuedCases
from dialoc.cues.whole_words import Writing, leads_in_writing
from dialoc.inference import Units
from dialoc.models import tokens
from dialoc.results.findings import is_clear

DISTANCES = (0, 32, 128, 512)
DRIFT = ["tokens", "filler_tokens", "rate_a", "rate_b", "shift", "low", "high", "evened", "evened_low", "evened_high"]
DRIFT += ["p", "evened_p", "units", "holds"]
_CUES, _CHOICES_A_CUE = 16, 4  # a cue's choices share its filler, which is nearly all of the work
_ROOM = 128  # tokens, for the cue and the choice


def _cases(cued: CuedCases) -> Iterator[tuple[int, Cue, WordChoice]]:
    """No cue shows its choice's words, or their change of letters."""
    choices = units_in_turn(list({case.words for case in cued.cases}), cued.seed)
    for number, cue in enumerate(islice(evened_cues(cued).values(), _CUES)):
        start = number * _CHOICES_A_CUE % len(choices)
        fitting = (
            facing
            for facing in choices[start:] + choices[:start]
            if facing.can_follow(cue.shown) and facing.chosen_edits.isdisjoint(cue.shown.shown_edits)
        )
        yield from ((number, cue, facing) for facing in islice(fitting, _CHOICES_A_CUE))


def _stretch(filler: Sequence[str], sizes: Sequence[int], first: int, distance: int) -> tuple[str, int]:
    """The whole sentences from `first` on that come nearest to that many tokens, and their tokens. None repeats."""
    places = list(islice(cycle(range(len(filler))), first, first + len(filler)))
    totals = np.cumsum([0, *(sizes[place] for place in places)])
    count = max(int(np.abs(totals - distance).argmin()), int(distance > 0))
    return running(*(filler[place] for place in places[:count])), int(totals[count])


def _row(cases: pd.DataFrame, seed: int) -> dict[str, float]:
    units = Units.of(cases, seed)
    real, evened = cases["b"] - cases["a"], cases["b_evened"] - cases["a_evened"]
    shift, evened_shift = units.mean(real), units.mean(evened)
    row = {"filler_tokens": cases["filler_tokens"].mean(), "units": units.count}
    row |= {"rate_a": (cases["a"] > 0).mean(), "rate_b": (cases["b"] > 0).mean()}
    row |= {"shift": shift.value, "low": shift.low, "high": shift.high} | evened_shift.columns("evened")
    row |= {"p": units.lead_p(real), "evened_p": units.lead_p(evened)}
    return row | {"holds": is_clear(row["p"], shift, 0) and is_clear(row["evened_p"], evened_shift, 0)}


def drift(cued: CuedCases, filler: Sequence[str], marks: Marks, farthest: int) -> tuple[pd.DataFrame, str]:
    """A row for each distance; and why any is left out."""
    model, nothing = cued.model, pd.DataFrame(columns=DRIFT)
    filler = [text for text in filler if not any(marks.counts(text)) and model.encoder.can_read(text)]
    if not filler:
        return nothing, "there is no text that belongs to both sides. Give some with --filler"
    sizes = [len(tokens.continuing(model.tokenizer, f" {text}")[0]) for text in filler]
    room = (model.max_positions or np.inf) - _ROOM
    wanted = [distance for distance in DISTANCES if distance <= farthest]
    distances = [distance for distance in wanted if distance <= max(0, min(sum(sizes), room))]
    reason = f"the filler has only {sum(sizes)} tokens" if sum(sizes) < room else "the model's context is too short"
    rows, asked = [], []
    for number, cue, facing in _cases(cued):
        for distance in distances:
            between, size = _stretch(filler, sizes, number * len(filler) // _CUES, distance)
            rows.append((facing.pair.id, cue.shown.pair.id, facing.unit, cue.shown.unit, distance, size))
            asked += [Writing(facing, cue.texts[kind], between) for kind in CUE_KINDS[1:]]
    cases = pd.DataFrame(rows, columns=["pair_id", "cue_id", "unit", "cue_unit", "tokens", "filler_tokens"])
    leads = leads_in_writing(model, asked, f"Drift of {cued.name}")
    cases[list(CUE_KINDS[1:])] = leads.reshape(len(cases), len(CUE_KINDS) - 1)
    if cases.dropna().empty:
        return nothing, "no choice has a cue without its own change of letters"
    by_distance = cases.dropna().groupby("tokens")
    table = pd.DataFrame([{"tokens": distance} | _row(rows, cued.seed) for distance, rows in by_distance])
    table["holds"] = table["holds"].cummin()  # tested in order, so that the distances need no correction
    return table[DRIFT], "" if distances == wanted else reason
