"""Hooks that overwrite activations."""

from typing import Any

import torch
from torch import Tensor

from dialoc.errors import DialocError, check_index
from dialoc.hooks.selection import Layers, Positions, at, layout_of, ranks
from dialoc.models.hooked import Hook


def patch(
    values: Tensor,
    layer: Layers,
    *,
    positions: Positions = "last",
    component: str = "resid",
    head: int | None = None,
) -> Hook:
    """Replaces the activation at `positions` with `values`.

    `values` is one activation, used at every position, or has a leading axis: a row for each listed index,
    or for "all" or a mask, a row for each position of the sentence. `head` narrows it to one attention head.
    """

    def replace(activation: Tensor, hook: Any) -> Tensor:
        patched = activation.clone()
        target = patched
        if head is not None:
            check_index("head", head, activation.shape[2])
            target = patched[:, :, head]
        rank = ranks(layout_of(activation, hook), positions)
        chosen, new, shape = rank >= 0, values.to(activation), target.shape[2:]
        if new.ndim and new.shape != shape:
            if new.shape[1:] != shape:
                raise DialocError(
                    f"The patch has shape {tuple(new.shape)}, but an activation at {hook.name} has {tuple(shape)}."
                )
            if int(rank.max()) >= len(new) or (isinstance(positions, str) and positions == "last" and len(new) > 1):
                raise DialocError(f"The patch has {len(new)} rows, which do not match positions={positions!r}.")
            new = new[rank[chosen]]
        target[chosen] = new
        return patched

    return at(layer, component if head is None else "head", replace)


def ablate_head(layer: Layers, head: int, *, mean: Tensor | None = None, positions: Positions = "all") -> Hook:
    """Zeroes one head's output, or replaces it with `mean`: [d_head], or [head, d_head] for the whole layer."""
    if mean is not None and mean.ndim == 2:
        check_index("head", head, len(mean))
        mean = mean[head]
    return patch(torch.zeros(()) if mean is None else mean, layer, positions=positions, head=head)
