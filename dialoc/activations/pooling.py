"""From one activation a token to a few a sentence."""

from __future__ import annotations

import torch
from jaxtyping import Bool, Float
from torch import Tensor

OUTLIER_FACTOR = 10


def ordinary(norms: Float[Tensor, "... position"], median: Float[Tensor, "..."]) -> Bool[Tensor, "... position"]:
    """Tokens other than the first whose norm is at most 10 times the median. Padding and a template have a NaN norm.

    The first token and a few others can be a hundred times the rest, and would swamp a mean. A sentence
    with no other token keeps what it has.
    """
    kept = norms <= OUTLIER_FACTOR * median[..., None]
    kept[..., 0] = False
    return torch.where(kept.any(dim=-1, keepdim=True), kept, ~norms.isnan())


def masked_mean(
    activation: Float[Tensor, "batch position width"], mask: Bool[Tensor, "batch position"]
) -> Float[Tensor, "batch width"]:
    mask = mask.to(activation.device)
    return torch.where(mask[..., None], activation.float(), 0).sum(dim=1) / mask.sum(dim=1, keepdim=True)


def token_norms(activation: Tensor, real: Bool[Tensor, "batch position"]) -> Float[Tensor, "batch position"]:
    return torch.where(real.to(activation.device), activation.float().norm(dim=-1), torch.nan)


def ordinary_in_row(activation: Tensor, real: Bool[Tensor, "batch position"]) -> Bool[Tensor, "batch position"]:
    """`ordinary`, by each sentence's own median."""
    norms = token_norms(activation, real)
    return ordinary(norms, norms.nanmedian(dim=1).values)
