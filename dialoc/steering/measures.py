"""What a model, under whatever hooks are active, does with held-out pairs."""

from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from dialoc.activations import pooling
from dialoc.contrasts import Contrast
from dialoc.contrasts.corpus import independent_groups
from dialoc.contrasts.text import spaced
from dialoc.contrasts.units import is_new, units_of
from dialoc.cues.choices import after_side_a, margins, word_choices_of
from dialoc.inference import Units
from dialoc.models import HookedModel, generation
from dialoc.models.losses import loss_a_token, sentence_losses
from dialoc.models.pairs import TokenPairs
from dialoc.probes.folds import make_folds, out_of_fold, pair_accuracy, side_labels
from dialoc.protocols import CONTROLLED

_PROMPT_WORDS = 3
_CHOOSING_PAIRS = 40


def _opening(text: str) -> str:
    """Its first words, and never all of them."""
    text, chunks = " ".join(text.split()), spaced(text).split()
    if len(chunks) < 2:
        return text[: len(text) // 2 + 1]
    end = 0
    for chunk in chunks[: min(_PROMPT_WORDS, len(chunks) - 1)]:
        end = text.index(chunk, end) + len(chunk)
    return text[:end]


class HeldOutTest:
    def __init__(
        self, model: HookedModel, train: Contrast, pairs: TokenPairs, max_new_tokens: int, temperature: float, seed: int
    ) -> None:
        self.model, self.pairs, self.seed = model, pairs, seed
        self._generation: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
        # A direction can remember a training pair's own words, so the tests pass over pairs that differ in those.
        self.is_new = np.array(is_new(pairs.contrast, train))
        new = list(compress(pairs.contrast, self.is_new))
        self.units = Units(units_of(new) if new else [], seed=seed)
        leads, _ = word_choices_of(model.encoder, train)
        choices = after_side_a(model, word_choices_of(model.encoder, new)[0], leads)
        self._choices, self.choice_units = list(choices.values()), Units([each.unit for each in choices], seed=seed)
        self._training_choices = list(after_side_a(model, leads[:_CHOOSING_PAIRS], leads).values())
        self._training_b = model.encoder.whole(train.texts_b[: _CHOOSING_PAIRS // 2])

    @cached_property
    def groups(self) -> list[int]:
        return independent_groups(self.pairs.contrast)

    def prompts(self, side: str) -> list[str]:
        texts = self.pairs.contrast.texts_a if side == "a" else self.pairs.contrast.texts_b
        # In a chat the model replies to the whole sentence.
        return texts if self.model.encoder.closing else [_opening(text) for text in texts]

    def continuations(self, side: str) -> list[str]:
        prompts = self.model.encoder.whole(self.prompts(side))
        return [completion.text for completion in generation.complete(self.model, prompts, **self._generation)]

    def margins(self) -> list[float]:
        """`m` at each held-out choice."""
        return margins(self.model, self._choices, "Choosing").tolist()

    def on_training_pairs(self) -> dict[str, float]:
        """What a setting is chosen by: the mean of `m`, and side b's loss a token."""
        m = margins(self.model, self._training_choices, "Choosing")
        return {"m": float(m.sum()) / max(len(m), 1), "loss_b": loss_a_token(self.model, self._training_b)}

    def reading(self, *, probe: bool = True) -> dict[str, list[float]]:
        """Each sentence's loss and scored tokens, rows `[a; b]`; and each pair's accuracy under a fresh probe
        on the last layer."""
        sentences = self.pairs.a + self.pairs.b
        losses, pooled = np.zeros(len(sentences)), np.zeros((len(sentences), self.model.d_model))
        for indices, batch in self.model.batches(sentences):
            final = self.model.final_residual(batch)
            kept = pooling.ordinary_in_row(final, self.model.encoder.own_slots(batch))
            pooled[indices] = pooling.masked_mean(final, kept).cpu().numpy()
            losses[indices] = sentence_losses(self.model, batch, final).cpu().numpy()
        found: dict[str, list[float]] = {"losses": losses.tolist()}
        found["tokens"] = [len(self.model.encoder.predicted(ids)) for ids in sentences]
        if probe:
            labels = side_labels(len(self.pairs.a))
            folds = make_folds(self.groups, CONTROLLED, self.seed, f"the held-out part of {self.pairs.contrast.name}")
            found["accuracy"] = pair_accuracy(out_of_fold(pooled, labels, folds, standardise=True), labels).tolist()
        return found
