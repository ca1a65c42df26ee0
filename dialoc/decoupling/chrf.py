"""chrF++ from sacrebleu's n-gram counts, so that a bootstrap can score thousands of resamples at once."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from sacrebleu.metrics import CHRF

_WORD_ORDER = 2


def signature() -> str:
    metric = CHRF(word_order=_WORD_ORDER)
    metric.corpus_score(["x"], [["x"]])  # the signature counts the references that it has seen
    return str(metric.get_signature())


def sentence_statistics(outputs: Sequence[str], references: Sequence[str]) -> Float[np.ndarray, "sentence count"]:
    """For each n-gram order: those of the output, those of the reference, and those of both."""
    return np.array(
        CHRF(word_order=_WORD_ORDER)._extract_corpus_statistics(list(outputs), [list(references)]), dtype=float
    )


def corpus_chrf(statistics: Float[np.ndarray, "... count"]) -> Float[np.ndarray, "..."]:
    output, reference, both = (statistics[..., start::3] for start in range(3))
    present = (output > 0) & (reference > 0)
    orders = np.maximum(present.sum(axis=-1), 1)
    precision, recall = ((both / np.maximum(total, 1) * present).sum(axis=-1) / orders for total in (output, reference))
    return 100 * 5 * precision * recall / np.maximum(4 * precision + recall, 1e-300)
