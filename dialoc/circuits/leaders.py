"""What the leaders do: where a head looks, and what a neuron fires on and promotes."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from dialoc import work
from dialoc.causal.cases import Case, Cases
from dialoc.circuits.direct import DirectPaths
from dialoc.contrasts.text import pieces
from dialoc.models.hooked import HookedModel
from dialoc.models.layout import padded
from dialoc.models.points import point
from dialoc.models.tokens import token_pieces

Leaders = Sequence[tuple[int, int]]  # layer and index
ATTENTION = ["layer", "index", "to_differing", "to_others", "other_heads"]
EXAMPLES = ["layer", "index", "example", "position", "token", "differs", "attention"]
TOKENS = ["layer", "index", "kind", "token", "value"]
_EXAMPLES, _LISTED = 3, 8


def _counts(model: HookedModel, case: Case) -> Bool[np.ndarray, " position"]:
    """Not the first token or a chat template's opening, where idle heads park their attention."""
    return np.arange(len(case.source)) >= max(len(model.encoder.opening), 1)


def _differs(model: HookedModel, case: Case) -> Bool[np.ndarray, " position"]:
    """Which tokens of side b's context side a's lacks."""
    differs = _counts(model, case)
    for _, start, length in SequenceMatcher(None, case.target, case.source, autojunk=False).get_matching_blocks():
        differs[start : start + length] = False
    return differs


def _attention(model: HookedModel, cases: Sequence[Case]) -> list[Float[np.ndarray, "layer head position"]]:
    layers, batch = model.points.layers_with("head"), padded([case.source for case in cases])
    patterns = np.full((len(cases), model.n_layers, model.n_heads, batch.ids.shape[1]), np.nan)
    patterns[:, layers] = model.attention_from_ends(batch, layers).numpy()
    return [pattern[..., : len(case.source)] for pattern, case in zip(patterns, cases, strict=True)]


def attention_table(model: HookedModel, half: Cases, leaders: Leaders, label: str) -> pd.DataFrame:
    """From the last token of side b: to the tokens that differ, to as many others, and the same for other heads."""
    cases = [case for case in half.rows if _differs(model, case).any()]
    if not cases:
        return pd.DataFrame(columns=ATTENTION)

    def measure(indices: list[int]) -> work.Step:
        rows = []
        for index, pattern in zip(indices, _attention(model, [cases[index] for index in indices]), strict=True):
            differs = _differs(model, cases[index])
            others = _counts(model, cases[index]) & ~differs
            each_other = pattern[..., others].sum(axis=-1) / max(others.sum(), 1)
            rows.append([pattern[..., differs].sum(axis=-1), each_other * min(differs.sum(), others.sum())])
        return {"attention": np.array(rows)}

    plan = model.plan([len(case.source) for case in cases])
    to_differing, to_others = work.in_batches(label, plan, measure, key=cases)["attention"].mean(axis=0)
    rest = to_differing.copy()
    rest[tuple(zip(*leaders, strict=True))] = np.nan
    usual = np.nanmean(rest) if np.isfinite(rest).any() else np.nan
    return pd.DataFrame([(*head, to_differing[head], to_others[head], usual) for head in leaders], columns=ATTENTION)


def attention_examples(model: HookedModel, half: Cases, leaders: Leaders) -> pd.DataFrame:
    """The first cases of a few units. They are not picked for how they look."""
    rows = []
    for number, row in enumerate(half.table.drop_duplicates("unit").index[:_EXAMPLES]):
        case, opening = half.rows[row], len(model.encoder.opening)
        (pattern,) = _attention(model, [case])
        tokens = list(enumerate(zip(token_pieces(model.tokenizer, case.source), _differs(model, case), strict=True)))
        rows += [(*head, number, n, *token, pattern[head][n]) for head in leaders for n, token in tokens[opening:]]
    return pd.DataFrame(rows, columns=EXAMPLES)


def _words_of(tokens: Sequence[str]) -> list[str]:
    """The word or mark in which each token ends, with the rest of the word in brackets."""
    text, words = "".join(tokens), []
    spans = pieces(text)
    for end in np.cumsum(list(map(len, tokens))):
        start, stop = next((span for span in spans if span[0] < end <= span[1]), (end, end))
        words.append(text[start:end] + (f"[{text[end:stop]}]" if end < stop else ""))
    return words


def _of_neurons(indices: list[int], activation: Tensor) -> Tensor:
    return activation[..., indices].float().cpu()


def _firings(model: HookedModel, texts: Sequence[str], leaders: Leaders) -> pd.DataFrame:
    """A row for each token, under its word, and a column for each leader."""
    by_layer = {layer: [index for at, index in leaders if at == layer] for layer, _ in leaders}
    reads = {point(layer, "neuron"): partial(_of_neurons, indices) for layer, indices in by_layer.items()}
    columns = [(layer, index) for layer, indices in by_layer.items() for index in indices]
    sentences, frames = model.encoder.whole(texts), []
    for indices, batch in work.track("Reading neurons", model.batches(sentences)):
        found = model.run(batch, reads)
        for index, values in zip(indices, torch.cat([found[name] for name in reads], dim=-1), strict=True):
            in_text, predicted = model.encoder.own(sentences[index]), model.encoder.predicted(sentences[index])
            words = _words_of(token_pieces(model.tokenizer, sentences[index][in_text.start : in_text.stop]))
            frames.append(pd.DataFrame(values[predicted].numpy(), words[predicted.start - in_text.start :], columns))
    return pd.concat(frames).drop(index="", errors="ignore")


def neuron_table(model: HookedModel, texts: Sequence[str], leaders: Leaders) -> pd.DataFrame:
    """A gated neuron can fire either way. Both lists are for the way in which it goes furthest."""
    paths, firings, rows = DirectPaths(model), _firings(model, texts, leaders), []
    for neuron in leaders if len(firings) else ():
        sign = 1 if firings[neuron].max() >= -firings[neuron].min() else -1
        strongest = (sign * firings[neuron]).groupby(level=0).max().nlargest(_LISTED)
        rows += [(*neuron, "fires", word, sign * value) for word, value in strongest.items()]
        if (logits := paths.promoted(*neuron)) is not None:
            rises, tokens = (sign * logits).topk(_LISTED)
            labels = [model.tokenizer.decode([token]) for token in tokens.tolist()]
            rows += [(*neuron, "promotes", *token) for token in zip(labels, rises.tolist(), strict=True)]
    return pd.DataFrame(rows, columns=TOKENS)
