"""What a feature responds to, and what it makes the model say."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes

from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.errors import check_index
from dialoc.models import HookedModel
from dialoc.models.encoders import Encoder
from dialoc.models.pairs import MAX_TOKENS, tokenize_pairs
from dialoc.results import Finding, Result
from dialoc.sae.claims import side_findings
from dialoc.sae.loading import encode, stream_for, takes_every_token, takes_means
from dialoc.sae.view import draw_sides

_TOKENS, _SENTENCES = 8, 4
_IN_THE_RESIDUAL = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")


@dataclass(frozen=True)
class Readings(Result):
    tokens: pd.DataFrame  # feature, kind ("fires" or "promotes"), token, value
    sentences: pd.DataFrame  # feature, example, position, token, activation
    sides: pd.DataFrame  # feature, contrast, mean_a, mean_b, prefers

    def to_frame(self) -> pd.DataFrame:
        return self.tokens

    def _draw(self, axes: Axes) -> None:
        draw_sides(axes, self.sides)

    def _findings(self) -> Iterable[Finding]:
        return side_findings(self.sides)


def _pieces(encoder: Encoder, text: str) -> list[str]:
    """Each own token's share of the text. A character of several tokens goes to the first of them."""
    (ids,) = encoder.whole([text])
    of_text = encoder.own(ids)
    if not encoder.tokenizer.is_fast:
        return [encoder.tokenizer.decode([ids[position]]) for position in of_text]
    offsets = encoder.with_offsets(text)[1][of_text.start : of_text.stop]
    offsets += [(0, 0)] * (len(of_text) - len(offsets))  # a template's end can change how the text's is cut
    ends = np.maximum.accumulate([0, *(end for _, end in offsets)])
    return [text[start:end] for start, end in zip(ends, ends[1:], strict=False)]


@torch.no_grad()
def read_features(
    model: HookedModel,
    sae: Any,
    contrasts: Sequence[Pairs],
    features: Sequence[int],
    *,
    store: bool = True,
    max_tokens: int = MAX_TOKENS,
) -> Readings:
    """A token's `fires` value is its share of the feature's total activation. `promotes` is the rise in its
    log-probability when the feature, at its largest, is added to the mean activation and read straight out.

    Args:
        model: The model, with any active hooks.
        sae: An SAELens SAE, from `train` or `load`.
        contrasts: The contrasts whose sentences to read; each may be a list of pairs or a DataFrame.
        features: The features' numbers.
        store: Whether to read and write the activation store.
        max_tokens: Longer pairs are skipped and counted.
    """
    features = list(dict.fromkeys(map(int, features)))
    for feature in features:
        check_index("feature", feature, sae.cfg.d_sae)
    usable = [tokenize_pairs(model, as_contrast(contrast), max_tokens).contrast for contrast in contrasts]
    texts = list(dict.fromkeys(text for contrast in usable for text in contrast.texts_a + contrast.texts_b))
    stream = stream_for(model, sae, texts, store)
    mass: list[Counter[str]] = [Counter() for _ in features]
    best: list[list[tuple[float, str, list[str], list[float]]]] = [[] for _ in features]
    means, centre = {}, torch.zeros(sae.cfg.d_in)
    for text in texts:
        values, ordinary = stream[text]
        centre += values[ordinary].mean(dim=0).nan_to_num() / len(texts)
        known, pieces = ordinary | takes_every_token(sae), _pieces(model.encoder, text)
        if takes_means(sae):
            values, known, pieces = values[known].mean(dim=0, keepdim=True).nan_to_num(), torch.tensor([True]), [text]
        active = encode(sae, values)[:, features] * known[:, None]
        means[text] = (active.sum(dim=0) / max(int(known.sum()), 1)).numpy()
        for position, column in active.nonzero().tolist():
            mass[column][pieces[position]] += float(active[position, column])
        for column in active.any(dim=0).nonzero()[:, 0].tolist():
            entry = float(active[:, column].max()), text, pieces, active[:, column].tolist()
            best[column] = heapq.nlargest(_SENTENCES, [*best[column], entry])

    tokens, sentences, sides = [], [], []
    for column, feature in enumerate(features):
        tokens += [
            (feature, "fires", piece, value / mass[column].total())
            for piece, value in mass[column].most_common(_TOKENS)
        ]
        if best[column] and stream.point.endswith(_IN_THE_RESIDUAL):
            pushed = centre + best[column][0][0] * sae.W_dec[feature].cpu()
            before, after = model.readout(torch.stack([centre, pushed])).log_softmax(dim=-1)
            rises = (after - before)[: len(model.tokenizer)].topk(_TOKENS)
            tokens += [
                (feature, "promotes", model.tokenizer.decode([int(n)]), float(rise))
                for rise, n in zip(*rises, strict=True)
            ]
        for example, (_, _, pieces, strengths) in enumerate(best[column]):
            sentences += [(feature, example, n, *token) for n, token in enumerate(zip(pieces, strengths, strict=True))]
        for contrast in usable:
            a, b = (
                float(np.mean([means[text][column] for text in side])) for side in (contrast.texts_a, contrast.texts_b)
            )
            sides.append((feature, contrast.name, a, b, "a" if a > b else "b" if b > a else "neither"))
    return Readings(
        pd.DataFrame(tokens, columns=["feature", "kind", "token", "value"]),
        pd.DataFrame(sentences, columns=["feature", "example", "position", "token", "activation"]),
        pd.DataFrame(sides, columns=["feature", "contrast", "mean_a", "mean_b", "prefers"]),
    )
