"""Gradients at hook points."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dialoc.errors import DialocError
from dialoc.models import products
from dialoc.models.engine import Engine
from dialoc.models.layout import Batch
from dialoc.models.passes import Tap


def batch_gradients(
    model: Engine, batch: Batch, points: Sequence[str], objective: Tap, **options: Any
) -> list[tuple[Tensor, Tensor]]:
    """The activation and the gradient at each point, of a number computed from the last block's output."""
    if model.remote:
        raise DialocError("Gradients are not available from a remote model.")
    watched: dict[str, Tensor] = {}

    def watch(name: str, activation: Tensor) -> Tensor:
        # A copy, since the backends reshape activations and later code may edit them in place.
        watched[name] = activation.clone().requires_grad_()
        return watched[name].clone()

    with torch.enable_grad(), products.full_precision():
        edits = [(name, partial(watch, name)) for name in dict.fromkeys(points)]
        final = model.final_residual(batch, edits=edits, **options)
        # A hook that overwrites a point cuts it off, and its gradient is then 0.
        gradients = torch.autograd.grad(objective(final), [watched[name] for name in points], materialize_grads=True)
    return [(watched[name].detach(), gradient) for name, gradient in zip(points, gradients, strict=True)]
