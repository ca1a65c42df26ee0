"""Hooks that overwrite activations."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from dialoc.errors import DialocError, check_index
from dialoc.hooks.selection import Layers, Positions, at, layout_of, ranks
from dialoc.models.hooked import Hook


def values_for(
    values: Tensor, rank: Int[Tensor, " slot"], shape: torch.Size, positions: Positions, name: str
) -> Tensor:
    """`values` for the selected slots, whose ranks these are: one activation for all, or a row for each rank."""
    if not values.ndim or values.shape == shape:
        return values
    if values.shape[1:] != shape:
        raise DialocError(
            f"The values have shape {tuple(values.shape)}, but an activation at {name} has {tuple(shape)}."
        )
    listed = not isinstance(positions, str | slice) and torch.as_tensor(positions).dtype != torch.bool
    expected = torch.as_tensor(positions).numel() if listed else 1 if positions == "last" else None
    if len(values) != (expected or len(values)) or bool((rank >= len(values)).any()):
        raise DialocError(
            f"The values have {len(values)} rows, which do not match positions={positions!r} in this text."
        )
    return values[rank]


def patch(
    values: Tensor, layer: Layers, *, positions: Positions = "last", component: str = "resid", head: int | None = None
) -> Hook:
    """Replaces the activation at `positions` with `values`.

    Args:
        values: One activation, used at every position. Or with a leading axis: a row for each listed index, or else a
            row for each position of the text.
        layer: The layer, or several.
        positions: "all", "last", indices, a slice or a mask.
        component: "resid", "resid_pre", "attn", "mlp", "head" or "neuron".
        head: Narrows the patch to this attention head.
    """

    def replace(activation: Tensor, hook: Any) -> Tensor:
        patched = target = activation.clone()
        if head is not None:
            check_index("head", head, activation.shape[2])
            target = patched[:, :, head]
        rank = ranks(layout_of(activation, hook), positions)
        target[rank >= 0] = values_for(values.to(activation), rank[rank >= 0], target.shape[2:], positions, hook.name)
        return patched

    return at(layer, component if head is None else "head", replace)


def ablate_head(layer: Layers, head: int, *, mean: Tensor | None = None, positions: Positions = "all") -> Hook:
    """Zeroes one head's output, or replaces it with its mean.

    Args:
        layer: The layer, or several.
        head: The head's number in its layer.
        mean: One vector of the head's width, or all of `probes.head_means`. None zeroes the head.
        positions: "all", "last", indices, a slice or a mask.
    """
    if mean is None or mean.ndim == 1:
        return patch(torch.zeros(()) if mean is None else mean, layer, positions=positions, head=head)
    if mean.ndim != 3:
        raise DialocError(f"A head's mean is [d_head] or [layer, head, d_head], not {list(mean.shape)}.")
    check_index("head", head, mean.shape[1])

    def replace(activation: Tensor, hook: Any) -> Tensor | None:
        check_index("layer", hook.layer(), len(mean))
        return patch(mean[hook.layer(), head], hook.layer(), positions=positions, head=head)[1](activation, hook)

    return at(layer, "head", replace)
