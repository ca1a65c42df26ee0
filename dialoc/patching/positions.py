"""Patching every aligned token of one pair, at every layer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from matplotlib.axes import Axes
from torch import Tensor

from dialoc import work
from dialoc.contrasts import Contrast, Pair
from dialoc.contrasts.pairs import as_pair
from dialoc.errors import DialocError, check_choice
from dialoc.models.hooked import HookedModel
from dialoc.models.layout import padded, shared_prefix
from dialoc.models.pairs import MAX_TOKENS, tokenize_pairs
from dialoc.models.points import point
from dialoc.patching.last_token import MIN_BASELINE_KL, kl_to_source
from dialoc.results.findings import Finding
from dialoc.results.notebook import Result
from dialoc.results.patching_map import draw_map, map_findings


@dataclass(frozen=True)
class PositionMap(Result):
    tokens: pd.DataFrame  # position, source_position, token, source_token
    transfer: Float[np.ndarray, "layer token"]
    kl_baseline: float

    def to_frame(self) -> pd.DataFrame:
        layers = pd.DataFrame({"layer": range(len(self.transfer))})
        return layers.merge(self.tokens, how="cross").assign(
            kl_baseline=self.kl_baseline, transfer=self.transfer.ravel()
        )

    def _draw(self, axes: Axes) -> None:
        draw_map(axes, self.to_frame())

    def _findings(self) -> Iterable[Finding]:
        return map_findings(self.to_frame().assign(contrast=""))


def aligned_tokens(target: Sequence[int], source: Sequence[int]) -> list[tuple[int, int]]:
    """Equal stretches align token by token. Differing ones align from their ends, where a word is complete."""
    pairs = []
    for _, start, end, source_start, source_end in SequenceMatcher(
        None, target[:-1], source[:-1], autojunk=False
    ).get_opcodes():
        pairs += [(end - back, source_end - back) for back in range(min(end - start, source_end - source_start), 0, -1)]
    return [*pairs, (len(target) - 1, len(source) - 1)]


def position_map(
    model: HookedModel,
    pair: Pair | tuple[str, str],
    *,
    component: str = "resid",
    reverse: bool = False,
    max_tokens: int = MAX_TOKENS,
) -> PositionMap:
    """The transfer of the final prediction when one token of `a`, at one layer, is taken from `b`.

    Args:
        model: The model, with any active hooks.
        pair: A `Pair`, or two strings.
        component: "resid", "attn" or "mlp".
        reverse: Runs `b`, and patches from `a`.
        max_tokens: A longer pair is refused.
    """
    check_choice("component of a position map", component, ("resid", "attn", "mlp"))
    pair = as_pair(pair)
    contrast = Contrast(f"Pair {pair.id}", [pair])
    pairs = tokenize_pairs(model, contrast.swapped() if reverse else contrast, max_tokens)
    (target,), (source,) = pairs.a, pairs.b
    aligned, layers = aligned_tokens(target, source), range(model.n_layers)
    patched_layers = model.layers_with(component)
    names = [*map(point, layers), *(point(layer, component) for layer in patched_layers)]
    clean, donor = (model.run(padded([ids]), dict.fromkeys(names, torch.clone)) for ids in (target, source))
    final_a, final_b = model.readout(torch.stack([run[point(layers[-1])][0, -1] for run in (clean, donor)]))
    baseline = float(kl_to_source(0, final_a[None], final_b))
    if baseline < MIN_BASELINE_KL:
        raise DialocError(f"Both sides of pair {pair.id} predict the same next token, so nothing can transfer.")
    # Before the first difference both runs are the same, unless a hook tells them apart.
    same = 0 if model.hooked else shared_prefix(target, source)
    moving = [index for index, places in enumerate(aligned) if max(places) >= same]

    def at_layer(layer: int) -> work.Step:
        kl = np.full(len(aligned), baseline)
        for rows in model.plan([len(target)] * len(moving)):
            indices = [moving[row] for row in rows]
            own, theirs = torch.tensor([aligned[index] for index in indices]).T

            def patch(activation: Tensor, own: Tensor = own, theirs: Tensor = theirs) -> Tensor:
                activation[torch.arange(len(own)), own] = donor[point(layer, component)][0, theirs]
                return activation

            start = (layer, clean[point(layer - 1)].expand(len(rows), -1, -1)) if layer else None
            batch, edits = padded([target] * len(rows)), [(point(layer, component), patch)]
            finals = model.final_residual(batch, lambda hidden: hidden[:, -1], edits=edits, start=start)
            kl[indices] = kl_to_source(0, model.readout(finals), final_b).cpu().numpy()
        return {"kl": kl}

    kl = np.full((len(layers), len(aligned)), np.nan)  # a hybrid model's other layers have nothing to patch
    steps = work.steps("Patching positions", patched_layers, at_layer, key=[target, source, component])
    kl[patched_layers] = [step["kl"] for step in steps]
    (patched,) = pairs.contrast
    labels, source_labels = (model.encoder.labels(text) for text in (patched.text_a, patched.text_b))
    tokens = [(own, theirs, labels[own], source_labels[theirs]) for own, theirs in aligned]
    return PositionMap(
        pd.DataFrame(tokens, columns=["position", "source_position", "token", "source_token"]),
        1 - kl / baseline,
        baseline,
    )
