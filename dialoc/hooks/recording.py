"""A hook that keeps activations, text by text."""

from collections import defaultdict
from itertools import count
from typing import Any

import torch
from torch import Tensor

from dialoc.errors import DialocError
from dialoc.hooks.selection import PATTERN, Layers, Positions, at, layout_of, ranks


class Recording(tuple):  # a hook must be a plain pair for TransformerLens
    """A hook whose `at(layer)` gives what it has seen."""

    _seen: dict[int, dict[tuple[int, int], dict[int, Tensor]]]  # by layer, then call and text, then position

    def at(self, layer: int | None = None) -> list[Tensor]:
        """For each text in the order given, its selected positions' activations in order: [position, ...].

        Inside an analysis there is an entry for each sentence that it ran, in the order that it ran them.
        """
        if layer is None and len(self._seen) == 1:
            (layer,) = self._seen
        if layer not in self._seen:
            raise DialocError(f"Layers {sorted(self._seen)} have been recorded. Run the model, and name one of them.")
        texts = [slots for _, slots in sorted(self._seen[layer].items())]
        return [torch.stack([slots[position] for position in sorted(slots)]) for slots in texts]


def record(layer: Layers, *, positions: Positions = "all", component: str = "resid") -> Recording:
    """Keeps a copy, on the CPU, of the activations as the hooks before it left them. Forks are left out.

    Args:
        layer: The layer, or several.
        positions: "all", "last", indices, a slice or a mask.
        component: "resid", "resid_pre", "attn", "mlp", "head" or "neuron". Or "pattern" for where each
            token attends, as [position, head, attended position]; texts are then run one at a time.
    """
    seen: dict[int, Any] = {}
    calls: dict[object, int] = {}
    fresh = count()

    def keep(activation: Tensor, hook: Any) -> None:
        activation = activation.transpose(1, 2) if component == PATTERN else activation
        layout = layout_of(activation, hook)
        chosen = (ranks(layout, positions) >= 0) & ~layout.fork
        if layout.call is None or layout.sentences is None:
            call = next(fresh)
            texts = (layout.real & ~layout.fork & (layout.positions == 0)).flatten().cumsum(0).view_as(chosen)
        else:
            call, texts = calls.setdefault(layout.call, next(fresh)), layout.sentences
        kept = seen.setdefault(hook.layer(), defaultdict(dict))
        values = activation.detach()[chosen].cpu()
        for text, position, value in zip(
            texts[chosen].tolist(), layout.positions[chosen].tolist(), values, strict=True
        ):
            kept[call, text][position] = value

    keep.keeps_values = True  # type: ignore[attr-defined]
    recording = Recording(at(layer, component, keep))
    keep.layout_aware = component != PATTERN  # type: ignore[attr-defined]  # in a shared row, keys are no positions
    recording._seen = seen
    return recording
