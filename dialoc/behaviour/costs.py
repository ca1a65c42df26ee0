"""What each side of a pair costs in bits, and which words make the difference."""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher

import numpy as np
import pandas as pd

from dialoc.contrasts.text import Span, is_word, pieces
from dialoc.contrasts.typos import with_typos
from dialoc.contrasts.units import differs_only_in_length, units_of
from dialoc.models import scoring
from dialoc.models.hooked import HookedModel
from dialoc.models.pairs import TokenPairs

_LONGEST_PHRASE = 3  # words; a longer stretch is a rewording, and no word's doing


@dataclass(frozen=True)
class _Scored:
    text: str
    bits: np.ndarray  # of each of the text's own tokens
    token_ends: np.ndarray  # in characters

    def cost(self, spans: list[Span]) -> float:
        """Of the tokens that end within these words, or in the space before them."""
        begin, end = len(self.text[: spans[0][0]].rstrip()), spans[-1][1]
        return float(self.bits[(self.token_ends > begin) & (self.token_ends <= end)].sum())

    def phrase(self, spans: list[Span]) -> str:
        return self.text[spans[0][0] : spans[-1][1]].lower()


def _replacements(text_a: str, text_b: str) -> Iterator[tuple[list[Span], list[Span]]]:
    """The words of a, and those that stand for them in b."""
    of_a, of_b = pieces(text_a), pieces(text_b)
    a, b = [text_a[slice(*span)] for span in of_a], [text_b[slice(*span)] for span in of_b]
    for tag, from_a, to_a, from_b, to_b in SequenceMatcher(None, a, b, autojunk=False).get_opcodes():
        if tag != "replace" or max(to_a - from_a, to_b - from_b) > _LONGEST_PHRASE:
            continue
        if to_a - from_a == to_b - from_b:
            yield from (([x], [y]) for x, y in zip(of_a[from_a:to_a], of_b[from_b:to_b], strict=True))
        else:
            yield of_a[from_a:to_a], of_b[from_b:to_b]


def _costly_words(sides_a: list[_Scored], sides_b: list[_Scored]) -> pd.DataFrame:
    rows = [
        (a.phrase(of_a), b.phrase(of_b), b.cost(of_b) - a.cost(of_a))
        for a, b in zip(sides_a, sides_b, strict=True)
        for of_a, of_b in _replacements(a.text, b.text)
        if is_word(a.phrase(of_a) + b.phrase(of_b))
    ]
    each = pd.DataFrame(rows, columns=["word_a", "word_b", "bits"]).astype({"bits": float})
    words = each.groupby(["word_a", "word_b"])["bits"].agg(times="size", extra_bits="sum", each="mean")
    return words.sort_values("extra_bits", ascending=False, kind="stable").reset_index()


def costs(model: HookedModel, pairs: TokenPairs, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each pair; and one for each differing word, the costliest first."""
    contrast, count = pairs.contrast, len(pairs.contrast)
    texts = contrast.texts_a + contrast.texts_b
    mistyped = [with_typos(pair.text_a, pair.text_b, seed) for pair in contrast]
    by_text = scoring.token_bits(model, texts + mistyped, f"Scoring {contrast.name}")
    bits = [by_text[text] for text in texts]

    measures = {"bits": list(map(np.sum, bits)), "tokens": list(map(len, bits))}
    measures["bytes"] = [len(text.encode()) for text in texts]
    table = pd.DataFrame({"pair_id": [pair.id for pair in contrast]})
    for name, values in measures.items():
        table[f"{name}_a"], table[f"{name}_b"] = values[:count], values[count:]
    table["bits_typos"] = [by_text[text].sum() if text in by_text else np.nan for text in mistyped]
    table["unit"] = units_of(contrast)
    table["only_length"] = [differs_only_in_length(pair.text_a, pair.text_b) for pair in contrast]

    scored = []
    for text, by_token in zip(texts, bits, strict=True) if model.tokenizer.is_fast else ():  # others give no offsets
        offsets = model.encoder.with_offsets(text)[1][-len(by_token) :]
        scored.append(_Scored(text, by_token, np.array([end for _, end in offsets])))
    return table, _costly_words(scored[:count], scored[count:])
