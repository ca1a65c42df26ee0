"""Choosing the layers and the positions that a hook acts on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, Literal, TypeVar

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from dialoc.errors import DialocError, check_choice
from dialoc.models.hooked import Hook
from dialoc.models.layout import Layout
from dialoc.models.points import pattern_point, point

PATTERN = "pattern"
Layers = int | Iterable[int]
Positions = Literal["all", "last"] | int | Sequence[int] | slice | Tensor
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class _AnyOf:
    """A TransformerLens name filter that can also list its names, so that a wrong one is noticed."""

    names: tuple[str, ...]

    def __call__(self, name: str) -> bool:
        return name in self.names


def layout_aware(function: F) -> F:
    """Declares that a hook picks its positions with `select`, so analyses may pad and fork while it is active.

    Args:
        function: The hook's function, `function(activation, hook)`.
    """
    function.layout_aware = True  # type: ignore[attr-defined]
    return function


def layout_of(activation: Tensor, hook: Any) -> Layout:
    """The batch's layout. Under TransformerLens's own `run_with_hooks`, each row is one unpadded sentence."""
    if "layout" in hook.ctx:
        return hook.ctx["layout"]
    rows, width = activation.shape[:2]
    return Layout.of([width] * rows, range(rows)).to(activation.device)


def _check_range(layout: Layout, lowest: int, highest: int) -> None:
    shortest = int(layout.lengths[layout.real].min())
    for position in (lowest, highest):
        if not -shortest <= position < shortest + layout.new_tokens:
            raise DialocError(f"Position {position} is out of range: a sentence here has {shortest} tokens.")


def _masked(layout: Layout, mask: Tensor) -> Tensor:
    if mask.ndim == 1:
        mask, rows = mask[None], torch.zeros_like(layout.positions)
    elif mask.ndim == 2 and layout.sentences is not None and int(layout.sentences.max()) < len(mask):
        rows = layout.sentences
    else:
        raise DialocError(
            "A position mask is [position], or [text, position] with a row for each text given to "
            "`logits` or `generate`."
        )
    needed = (mask * torch.arange(mask.shape[1], device=mask.device)).amax(dim=1)[rows]
    if bool((beyond := layout.real & (needed >= layout.lengths + layout.new_tokens)).any()):
        raise DialocError(
            f"Position {int(needed[beyond][0])} of the mask is out of range: "
            f"the sentence has {int(layout.lengths[beyond][0])} tokens."
        )
    return mask[rows, layout.positions.clamp(max=mask.shape[1] - 1)] & (layout.positions < mask.shape[1])


def ranks(layout: Layout, positions: Positions) -> Int[Tensor, "batch slot"]:
    """-1 where a slot is not selected. Elsewhere its place in a list of indices, 0 for "last", or its position."""
    if isinstance(positions, str):
        check_choice("positions", positions, ("all", "last"))
        if positions == "last":
            return torch.where(layout.last, 0, -1)
        return torch.where(layout.real, layout.positions, -1)
    if isinstance(positions, slice):
        if positions.step is not None:
            raise DialocError("A slice of positions takes no step. List the positions instead.")
        start, stop = (n if n is None or n >= 0 else layout.lengths + n for n in (positions.start, positions.stop))
        inside = layout.real if start is None else layout.real & (layout.positions >= start)
        return torch.where(inside if stop is None else inside & (layout.positions < stop), layout.positions, -1)
    chosen = torch.as_tensor(positions, device=layout.positions.device)
    if chosen.dtype == torch.bool:
        return torch.where(layout.real & _masked(layout, chosen), layout.positions, -1)
    if chosen.is_floating_point() or chosen.ndim > 1 or not chosen.numel():
        raise DialocError(f"Positions are 'all', 'last', whole numbers or a boolean mask, not {positions!r}.")
    chosen = chosen.reshape(-1)
    _check_range(layout, int(chosen.min()), int(chosen.max()))
    hits = layout.positions[..., None] == torch.where(chosen < 0, layout.lengths[..., None] + chosen, chosen)
    return torch.where(layout.real & hits.any(dim=-1), hits.int().argmax(dim=-1), -1)


def select(activation: Tensor, hook: Any, positions: Positions) -> Bool[Tensor, "batch slot"]:
    """The slots of this batch that hold `positions`: right under padding, forks and cached generation.

    Args:
        activation: The hook's first argument.
        hook: Its second.
        positions: "all", "last", indices, a slice or a mask.
    """
    return ranks(layout_of(activation, hook), positions) >= 0


def at(layer: Layers, component: str, function: Callable[..., Tensor | None]) -> Hook:
    if component == PATTERN and not getattr(function, "keeps_values", False):
        raise DialocError("Attention patterns can only be recorded.")
    layers = [layer] if isinstance(layer, Integral) else list(layer)  # type: ignore[arg-type]
    name_of = pattern_point if component == PATTERN else partial(point, component=component)
    names = tuple(dict.fromkeys(name_of(int(each)) for each in layers))
    if not names:
        raise DialocError("A hook needs at least one layer.")
    return names[0] if len(names) == 1 else _AnyOf(names), layout_aware(function)
