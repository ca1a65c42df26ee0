"""The terms on which remedies are compared: one split of the pairs, and the same measures for all."""

import math
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import cycle, islice
from os.path import commonprefix

import numpy as np

from dialoc.contrasts import Contrast, Pair
from dialoc.contrasts.holdout import hold_out
from dialoc.contrasts.text import is_same_word, running, words
from dialoc.contrasts.units import differing_words, units_of
from dialoc.cues.choices import WordChoice, units_in_turn, word_choices_of
from dialoc.cues.whole_words import Writing, leads_in_writing
from dialoc.errors import DialocError
from dialoc.inference import Units
from dialoc.models import HookedModel, generation, scoring
from dialoc.models.encoders import Encoder

_UNFITTED = 0.25  # of the training pairs
_TRAINING_CHOICES, _SEEN_CHOICES = 100, 50
_SHARED_TOKENS, _FEWEST_SHARED_PAIRS = 1200, 15
_LABEL = "Measuring"


def _steady_tokens(encoder: Encoder, text: str) -> list[int]:
    """From the last one back, those that are the same whatever stands before the text."""
    alone, led = (ids[: first - 1 : -1] for ids, first in (encoder.answered(lead, text) for lead in ("", text)))
    return list(commonprefix([alone, led]))


class SharedText:
    """The tokens that both sides of a pair have, each in its own sentence."""

    def __init__(self, model: HookedModel, pairs: Contrast, seed: int) -> None:
        self._model, self._texts, self._from_end = model, list[str](), list[list[int]]()
        taken, size = list[Pair](), 0
        for row in np.random.default_rng(seed).permutation(len(pairs)).tolist():
            if size >= _SHARED_TOKENS and len(taken) >= _FEWEST_SHARED_PAIRS:
                break
            texts = pairs[row].text_a.strip(), pairs[row].text_b.strip()
            a, b = (_steady_tokens(model.encoder, text) for text in texts)
            blocks = SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks()
            self._texts += texts
            self._from_end += [
                [block[side] + step for block in blocks for step in range(block.size)] for side in (0, 1)
            ]
            taken.append(pairs[row])
            size += len(a) + len(b)
        self.units, self.size = Units(units_of(taken), seed=seed), sum(map(len, self._from_end))

    def bits(self, lead: str) -> np.ndarray:
        """For each pair."""
        sentences, firsts = zip(*(self._model.encoder.answered(lead, text) for text in self._texts), strict=True)
        queries = [
            [(len(ids) - 2 - back, ids[-1 - back]) for back in from_end]
            for ids, from_end in zip(sentences, self._from_end, strict=True)
        ]
        nats = [-each.sum() for each in scoring.logprobs(self._model, sentences, queries, _LABEL, firsts)]
        return np.reshape(nats, (-1, 2)).sum(axis=1) / math.log(2)


class Bench:
    """Remedies are made from `training`, and those that could learn a sentence by heart from `fitting` alone.

    So the rest of the training pairs show what a strength costs.
    """

    def __init__(self, model: HookedModel, pairs: Contrast, held_out: float, seed: int) -> None:
        self.model, self.seed = model, seed
        ((self.training, self.held_out),) = hold_out([pairs], held_out, seed, by_words=True)
        ((self.fitting, unfitted),) = hold_out([self.training], _UNFITTED, seed, by_words=True)
        if not (self.held_out and self.fitting and unfitted):
            raise DialocError(f"{pairs.name} has too few independent pairs to make remedies from and to test them on.")
        self._known = {word for pair in self.training for text in (pair.text_a, pair.text_b) for word in words(text)}
        self._differing = {word for pair in self.training for word in differing_words(pair.text_a, pair.text_b)}
        self._cues, self.held_choices = unfitted, self.choices_in(self.held_out)
        self.training_choices = self.choices_in(self.training)[:_TRAINING_CHOICES]
        are_new = {facing: self.is_new(f"{facing.word_a} {facing.word_b}") for facing in self.held_choices}
        self.new_choices = [facing for facing, is_new in are_new.items() if is_new]
        self.seen_choices = [facing for facing, is_new in are_new.items() if not is_new][:_SEEN_CHOICES]
        self.units = Units([facing.unit for facing in self.new_choices], seed=seed)
        self.training_text, self.held_text = (SharedText(model, part, seed) for part in (unfitted, self.held_out))
        self._longest = max((text for pair in pairs for text in (pair.text_a, pair.text_b)), key=self._size)

    def why_unfit(self) -> str:
        if not self.training_choices:
            return "no training pair faces a choice between two words"
        if not (self.training_text.size and self.held_text.size):
            return "the sides share no text to measure a cost on"
        return ""

    def _size(self, text: str) -> int:
        return len(self.model.encoder.scored(text)[0])

    def choices_in(self, pairs: Contrast) -> list[WordChoice]:
        return units_in_turn(word_choices_of(self.model.encoder, pairs)[0], self.seed)

    def is_new(self, text: str) -> bool:
        """Whether no training pair has any of its words, or differs in another form of one."""
        return not any(
            word in self._known or any(is_same_word(word, other) for other in self._differing) for word in words(text)
        )

    def has_room(self, lead: str, new_tokens: int) -> bool:
        return self.model.can_hold([*self.model.encoder.answered(lead, self._longest)[0], *[0] * new_tokens])

    def leads(self, choices: Sequence[WordChoice], lead: str, cues: Sequence[str] = ("",)) -> np.ndarray:
        """By how much the model prefers b's whole word."""
        asked = [Writing(facing, running(lead, cue)) for facing, cue in zip(choices, cycle(cues))]
        return leads_in_writing(self.model, asked, _LABEL)

    def after_cues(self, lead: str) -> dict[str, np.ndarray]:
        """The leads at the new choices, after each side of pairs that nothing was fitted on."""
        cues = {"after_a": self._cues.texts_a, "after_b": self._cues.texts_b}
        return {name: self.leads(self.new_choices, lead, texts) for name, texts in cues.items()}

    def starts(self, count: int) -> list[WordChoice]:
        """For replies: held-out choices in turn. One at a sentence's first word would give the model nothing."""
        with_start = [facing for facing in self.held_choices if facing.start.strip()]
        return list(islice(cycle(with_start or self.held_choices), count))

    def replies(self, lead: str, count: int, new_tokens: int) -> list[str]:
        """Every remedy samples with the same noise."""
        prompts = [self.model.encoder.prompt(running(lead, facing.start.strip())) for facing in self.starts(count)]
        written = generation.complete(self.model, prompts, max_new_tokens=new_tokens, temperature=1.0, seed=self.seed)
        return [completion.text for completion in written]
