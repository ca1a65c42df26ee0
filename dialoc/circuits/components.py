"""Some heads or neurons, as hooks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from dialoc.errors import DialocError, check_choice
from dialoc.hooks.selection import Positions, at, layout_of, select
from dialoc.models.hooked import Hook, HookedModel
from dialoc.models.points import point
from dialoc.signature import Signature


def _replace(indices: list[int], values: Tensor, positions: Positions | None, activation: Tensor, hook: Any) -> Tensor:
    if activation.shape[2:] != values.shape:
        raise DialocError(
            f"This circuit is of another model: at {hook.name} it has the shape {tuple(values.shape)}, and this model "
            f"has {tuple(activation.shape[2:])}."
        )
    after_the_first = slice(max(layout_of(activation, hook).opening, 1), None)
    rows, slots = select(activation, hook, after_the_first if positions is None else positions).nonzero().T
    replaced = activation.clone()
    replaced[rows[:, None], slots[:, None], indices] = values[indices].to(activation)
    return replaced


@dataclass(frozen=True)
class Components:
    """Heads, or neurons."""

    component: str
    members: list[tuple[int, int]]  # layer and index, the strongest first
    means: Mapping[str, Tensor] = field(repr=False, compare=False)  # by hook point
    origin: Signature = field(repr=False, compare=False)  # the model that was searched

    def _check_model(self, model: HookedModel) -> None:
        if not self.origin.matches(model.signature):
            raise DialocError(
                f'This circuit\'s means are of another model, {self.origin.name}. Use to="zero"; or if they are meant, '
                "as for a fine-tuned descendant, pass any_model=True."
            )

    def ablate(
        self, *, to: Literal["mean", "zero"] = "mean", positions: Positions | None = None, any_model: bool = False
    ) -> list[Hook]:
        """Hooks that take these components out: `with model.hooks(*components.ablate())`.

        Args:
            to: What stands in for them: zero, or their mean over the tokens of the cases that ranked them.
            positions: "all", "last", indices, a slice or a mask. By default every token but the first and a chat
                template's opening, which a mean does not describe.
            any_model: Allows the means in another model than the one that was searched.
        """
        check_choice("ablation", to, ("mean", "zero"))
        hooks = []
        for layer in sorted({layer for layer, _ in self.members}):
            means = self.means[point(layer, self.component)]
            indices = [index for at, index in self.members if at == layer]
            replace = partial(_replace, indices, means if to == "mean" else torch.zeros_like(means), positions)
            if to == "mean" and not any_model:
                replace.check_model = self._check_model  # type: ignore[attr-defined]
            hooks.append(at(layer, self.component, replace))
        return hooks
