"""What a model, under whatever hooks are active, does with held-out pairs."""

from dataclasses import dataclass

import numpy as np

from dialoc.activations import pooling
from dialoc.contrasts.corpus import independent_groups
from dialoc.contrasts.text import spaced
from dialoc.models import HookedModel
from dialoc.models.pairs import TokenPairs
from dialoc.probes.folds import make_folds, out_of_fold, pair_accuracy, side_labels
from dialoc.protocols import CONTROLLED

_PROMPT_WORDS = 3


def _opening(text: str) -> str:
    """Its first words, and never all of them."""
    text, chunks = " ".join(text.split()), spaced(text).split()
    if len(chunks) < 2:
        return text[: len(text) // 2 + 1]
    end = 0
    for chunk in chunks[: min(_PROMPT_WORDS, len(chunks) - 1)]:
        end = text.index(chunk, end) + len(chunk)
    return text[:end]


@dataclass(frozen=True)
class HeldOutTest:
    model: HookedModel
    pairs: TokenPairs
    max_new_tokens: int
    temperature: float
    seed: int

    @property
    def groups(self) -> list[int]:
        return independent_groups(self.pairs.contrast)

    def prompts(self, side: str) -> list[str]:
        texts = self.pairs.contrast.texts_a if side == "a" else self.pairs.contrast.texts_b
        return [_opening(text) for text in texts]

    def continuations(self, side: str) -> list[str]:
        return self.model.generate(
            self.prompts(side), max_new_tokens=self.max_new_tokens, temperature=self.temperature, seed=self.seed
        )

    def reading(self) -> dict[str, list[float]]:
        """Each sentence's loss and scored tokens, rows `[a; b]`; and each pair's accuracy under a fresh probe
        on the last layer."""
        sentences = self.pairs.a + self.pairs.b
        losses, pooled = np.zeros(len(sentences)), np.zeros((len(sentences), self.model.d_model))
        for indices, batch in self.model.batches(sentences):
            final = self.model.final_residual(batch)
            norms = pooling.token_norms(final, batch.layout.real)
            pooled[indices] = (
                pooling.masked_mean(final, pooling.ordinary(norms, norms.nanmedian(dim=1).values)).cpu().numpy()
            )
            losses[indices] = self.model.sentence_losses(batch, final).cpu().numpy()
        labels = side_labels(len(self.pairs.a))
        folds = make_folds(self.groups, CONTROLLED, self.seed, f"the held-out part of {self.pairs.contrast.name}")
        accuracy = pair_accuracy(out_of_fold(pooled, labels, folds, standardise=True), labels)
        return {"losses": losses.tolist(), "tokens": [len(ids) - 1 for ids in sentences], "accuracy": accuracy.tolist()}
