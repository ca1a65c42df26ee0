"""The user's hooks that are active on a model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from dialoc.errors import DialocError
from dialoc.models.layout import Layout
from dialoc.models.passes import Tap, live_slots
from dialoc.models.points import HookPoint

HookFunction = Callable[..., Tensor | None]
Placed = tuple[str, HookFunction]  # with its hook point


def _bind(name: str, function: HookFunction, layout: Layout) -> Tap:
    """A user's hook as a function of the activation alone."""
    by_keyword = "hook" in inspect.signature(function).parameters

    def tap(activation: Tensor) -> Tensor:
        seen, width = layout, layout.fork.shape[1]
        if bool(layout.fork.any()) and activation.shape[1] < width:  # inside a block that is spared some forks
            seen = layout[:, live_slots(activation.shape[1], width)]
        hook = HookPoint(name, {"layout": seen.to(activation.device)})
        activation = activation.clone()  # hooks often edit in place
        try:
            result = function(activation, hook=hook) if by_keyword else function(activation, hook)
        except Exception as error:
            error.add_note(f"Raised by the hook at {name}. The model is as it was.")
            raise
        if result is not None and getattr(result, "shape", None) != activation.shape:
            raise DialocError(f"The hook at {name} must return None or a tensor of shape {tuple(activation.shape)}.")
        return activation if result is None else result

    return tap


class ActiveHooks:
    def __init__(self) -> None:
        self.groups: list[list[Placed]] = []  # one for each `with` block, the outermost first

    @contextmanager
    def entering(self, entered: list[Placed]) -> Iterator[None]:
        self.groups.append(entered)
        try:
            yield
        finally:
            self.groups = [group for group in self.groups if group is not entered]

    def placed(self, first_group: int = 0) -> list[Placed]:
        return [hook for group in self.groups[first_group:] for hook in group]

    def declare(self, trait: str) -> list[bool]:
        """Whether each has that attribute set."""
        return [getattr(function, trait, False) for _, function in self.placed()]

    def taps(self, layout: Layout) -> list[tuple[str, Tap]]:
        return [(name, _bind(name, function, layout)) for name, function in self.placed()]
