"""One forward pass, described so that either backend can run it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

Tap = Callable[[Tensor], Tensor]
LOGITS = "logits"


def as_output(in_tuple: bool, hidden: Tensor) -> Any:
    return (hidden, None) if in_tuple else hidden


def hidden_of(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def with_hidden(output: Any, hidden: Tensor) -> Any:
    return hidden if isinstance(output, Tensor) else (hidden, *output[1:])


@dataclass(frozen=True)
class Narrowing:
    """Spares each block the forks that still equal the token they copy, and fills them in afterwards."""

    live: Sequence[int]
    width: int
    parents: Int[Tensor, " batch"]

    def inputs(self, layer: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        live = self.live[layer]

        def cut(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(cut, value))
            if isinstance(value, Tensor) and value.shape[1:] == (1, self.width, self.width):
                return value[..., :live, :live]
            if isinstance(value, Tensor) and value.ndim > 1 and value.shape[1] == self.width:
                return value[:, :live].contiguous()
            return value

        return cut(args), {name: cut(value) for name, value in kwargs.items()}

    def output(self, output: Any) -> Any:
        hidden = hidden_of(output)
        rows = torch.arange(len(hidden), device=hidden.device)
        copies = hidden[rows, self.parents.to(hidden.device), None].expand(-1, self.width - hidden.shape[1], -1)
        return with_hidden(output, torch.cat([hidden, copies], dim=1))


@dataclass(frozen=True)
class Pass:
    """At one hook point the `edits` run in order, and then its entry in `reads`."""

    inputs: dict[str, Any]
    edits: Sequence[tuple[str, Tap]] = ()
    reads: Mapping[str, Tap] = field(default_factory=dict)
    start: int = 0  # blocks before this one are not run...
    residual: Float[Tensor, "batch slot d_model"] | None = None  # ...and this stands for their output
    stop: int | None = None  # the last block to run; None goes on to the logits
    narrowing: Narrowing | None = None


class Backend(Protocol):
    native: Any
    points: list[str]

    def distinct(self, names: Sequence[str]) -> list[str]:
        """One name for each hook point, where several name the same."""

    def has_foreign_hooks(self) -> bool:
        """Whether someone has attached hooks to the backend's own objects."""

    def run(self, forward: Pass) -> dict[str, Tensor]:
        """What the pass reads, by hook point, and `LOGITS` if it has no stop."""
