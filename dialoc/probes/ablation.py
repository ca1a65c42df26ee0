"""The passes behind P5: sentences pooled at the last layer, with one head ablated or all differentiated."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from dialoc import work
from dialoc.activations import pooling
from dialoc.models import HookedModel
from dialoc.models.gradients import batch_gradients
from dialoc.models.layout import Batch
from dialoc.models.pairs import TokenPairs
from dialoc.models.points import point
from dialoc.protocols import Protocol


def replaced(batch: Batch, z: Tensor, means: Tensor | None, opening: int) -> Tensor:
    """What ablation puts in place of `z`. A mean spares the first token and a template's opening: it is not theirs."""
    if means is None:
        return torch.zeros_like(z)
    later = (batch.layout.positions >= max(opening, 1)).to(z.device)[..., None, None]
    return torch.where(later, means.to(z), z)


class Ablator:
    """Rows are `[a; b]`. The tokens that a mean leaves out are those of the clean run, whatever is ablated."""

    def __init__(self, model: HookedModel, pairs: TokenPairs, protocol: Protocol) -> None:
        self.model, self._opening = model, len(model.encoder.opening)
        self._rows = 2 * len(pairs.contrast)
        self._batches = model.batches(pairs.a + pairs.b, with_gradients=True)
        self._heads = {layer: point(layer, "head") for layer in model.points.layers_with("head")}
        self._final = point(model.n_layers - 1)

        def head_sum(counted: Tensor, z: Tensor) -> Tensor:  # a remote pass cannot take the model along
            return z[counted.to(z.device)].float().sum(dim=0)

        passes = []
        for _, batch in self._batches:
            summed = partial(head_sum, model.encoder.own_slots(batch) & (batch.layout.positions > 0))
            passes.append(model.run(batch, {self._final: torch.clone, **dict.fromkeys(self._heads.values(), summed)}))
        tokens = max(1, sum(len(model.encoder.predicted(ids)) for ids in pairs.a + pairs.b))
        self.head_means = {
            layer: torch.stack([found[name] for found in passes]).sum(dim=0) / tokens
            for layer, name in self._heads.items()
        }
        finals = [found[self._final] for found in passes]
        self.clean_last = self._in_order(
            [pooling.masked_mean(x, b.layout.last) for x, (_, b) in zip(finals, self._batches, strict=True)]
        )
        self._kept = [model.encoder.own_slots(batch) for _, batch in self._batches]
        if protocol.trims_means:
            norms = list(map(pooling.token_norms, finals, self._kept))
            median = torch.cat([each.flatten() for each in norms]).nanmedian()
            self._kept = [pooling.ordinary(each, median) for each in norms]
        self.clean = self._in_order(list(map(pooling.masked_mean, finals, self._kept)))

    def _in_order(self, by_batch: list[Tensor]) -> np.ndarray:
        order = np.argsort([index for indices, _ in self._batches for index in indices])
        return torch.cat(by_batch).cpu().numpy()[order]

    def ablated(
        self, layer: int, head: int, means: dict[int, Tensor] | None, *, last: bool = False
    ) -> Float[np.ndarray, "row d_model"]:
        """Each sentence's mean in the last layer, or its `last` token."""
        opening = self._opening

        def ablate(batch: Batch, z: Tensor) -> Tensor:
            z[:, :, head] = replaced(batch, z, means[layer] if means else None, opening)[:, :, head]
            return z

        pooled = [
            self.model.final_residual(
                batch,
                partial(pooling.masked_mean, mask=batch.layout.last if last else self._kept[number]),
                edits=[(self._heads[layer], partial(ablate, batch))],
            )
            for number, (_, batch) in enumerate(self._batches)
        ]
        return self._in_order(pooled)

    def attribution(
        self, slopes: Float[np.ndarray, "row d_model"], means: dict[int, Tensor] | None, label: str
    ) -> Float[np.ndarray, "layer head"]:
        """To first order, how ablating each head changes the mean over rows of `slopes` times the pooled row."""
        total = torch.zeros(self.model.n_layers, self.model.n_heads, dtype=torch.float64)
        for number in work.track(label, range(len(self._batches))):
            indices, batch = self._batches[number]

            def objective(final: Tensor, number: int = number, indices: list[int] = indices) -> Tensor:
                pooled = pooling.masked_mean(final, self._kept[number])
                return (pooled * torch.from_numpy(slopes[indices]).float().to(pooled.device)).sum()

            found = batch_gradients(self.model, batch, list(self._heads.values()), objective)
            for layer, (z, gradient) in zip(self._heads, found, strict=True):
                change = replaced(batch, z, means[layer] if means else None, self._opening) - z
                total[layer] += (change.float() * gradient).sum(dim=(0, 1, 3)).cpu()
        return total.numpy() / self._rows
