"""The language-model loss on the texts' own tokens."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy

from dialoc.models.engine import Engine
from dialoc.models.layout import Batch, Tokens


def sentence_losses(model: Engine, batch: Batch, final: Float[Tensor, "batch slot d_model"]) -> Float[Tensor, " batch"]:
    """Each row's sum, from the last block's output."""
    predicted = model.encoder.own_slots(batch) & (batch.layout.positions > 0)
    scored = predicted.roll(-1, dims=1).to(final.device)
    targets = batch.ids.roll(-1, dims=1).to(final.device)[scored]
    losses = torch.zeros(scored.shape, device=final.device)
    if len(targets):
        parts = zip(final[scored].split(model.readout_rows), targets.split(model.readout_rows), strict=True)
        losses[scored] = torch.cat(
            [cross_entropy(model.readout(x).to(y.device), y, reduction="none") for x, y in parts]
        )
    return losses.sum(dim=1)


def loss_a_token(model: Engine, sentences: Sequence[Tokens]) -> float:
    sums = [sentence_losses(model, batch, model.final_residual(batch)).sum() for _, batch in model.batches(sentences)]
    return sum(map(float, sums)) / max(1, sum(len(model.encoder.predicted(ids)) for ids in sentences))
