"""Long loops. A library call runs them plainly; a command adds a progress bar and keeps finished steps."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
Step = dict[str, Any]  # named NumPy arrays
Plan = Sequence[list[int]]  # the indices of the items in each batch
INDICES = "indices"


class Runner:
    def track(self, label: str, items: Sequence[T]) -> Iterable[T]:
        return items

    def divide(self, label: str, find: Callable[[], Sequence[T]]) -> Iterable[T]:
        return self.track(label, find())

    def steps(self, label: str, items: Sequence[T], compute: Callable[[T], Step], key: object) -> Iterator[Step]:
        return map(compute, self.track(label, items))

    def batches(self, label: str, plan: Plan, compute: Callable[[list[int]], Step], key: object) -> Iterator[Step]:
        """Steps whose `INDICES` say which items their rows are for."""
        return (compute(indices) | {INDICES: indices} for indices in self.track(label, plan))


_runner: ContextVar[Runner | None] = ContextVar("runner", default=None)


@contextmanager
def using(runner: Runner) -> Iterator[None]:
    token = _runner.set(runner)
    try:
        yield
    finally:
        _runner.reset(token)


def track(label: str, items: Sequence[T]) -> Iterable[T]:
    return (_runner.get() or Runner()).track(label, items)


def divide(label: str, find: Callable[[], Sequence[T]]) -> Iterable[T]:
    """This process's part of work whose results go to a shared disk. When the loop ends, all of it is done."""
    return (_runner.get() or Runner()).divide(label, find)


def steps(
    label: str, items: Sequence[T], compute: Callable[[T], Step], *, key: object, whole: bool = False
) -> Iterator[Step]:
    """`compute` of each item, in order. Within a run, `label`, `key` and the item must fix the result.

    With `whole`, the loops inside a step are neither kept nor divided: they do not know which item they are for.
    """
    return (_runner.get() or Runner()).steps(label, items, using(Runner())(compute) if whole else compute, key)


def in_batches(label: str, plan: Plan, compute: Callable[[list[int]], Step], *, key: object) -> Step:
    """Arrays with a row for each item. `compute` gives the rows of a batch, or of any part of one.

    Within a run, `label`, `key` and an item's index must fix its row, so that work outlasts a change of plan.
    """
    return joined((_runner.get() or Runner()).batches(label, plan, compute, key))


def joined(batches: Iterable[Step]) -> Step:
    """Their rows, in the order of their `INDICES`."""
    import numpy as np

    done = list(batches)
    _, order = np.unique(np.concatenate([step[INDICES] for step in done]), return_index=True)
    return {name: np.concatenate([step[name] for step in done])[order] for name in done[0] if name != INDICES}


def as_step(value: Any) -> Step:
    """For a result that JSON holds better than arrays do."""
    import numpy as np

    return {"json": np.frombuffer(json.dumps(value).encode(), dtype=np.uint8)}


def from_step(step: Step) -> Any:
    return json.loads(step["json"].tobytes())
