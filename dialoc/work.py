"""Long loops. A library call runs them plainly; a command adds a progress bar and keeps finished steps."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
Step = dict[str, Any]  # named NumPy arrays


class Runner:
    def track(self, label: str, items: Sequence[T]) -> Iterable[T]:
        return items

    def share(self, label: str, find: Callable[[], Sequence[T]]) -> Iterable[T]:
        return self.track(label, find())

    def steps(self, label: str, items: Sequence[T], compute: Callable[[T], Step], key: object) -> Iterator[Step]:
        return map(compute, self.track(label, items))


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


def share(label: str, find: Callable[[], Sequence[T]]) -> Iterable[T]:
    """This process's part of work whose results go to a shared disk. When the loop ends, all of it is done."""
    return (_runner.get() or Runner()).share(label, find)


def steps(label: str, items: Sequence[T], compute: Callable[[T], Step], *, key: object) -> Iterator[Step]:
    """`compute` of each item, in order. Within a run, `label`, `key` and the item must fix the result."""
    return (_runner.get() or Runner()).steps(label, items, compute, key)


def as_step(value: Any) -> Step:
    """For a result that JSON holds better than arrays do."""
    import numpy as np

    return {"json": np.frombuffer(json.dumps(value).encode(), dtype=np.uint8)}


def from_step(step: Step) -> Any:
    return json.loads(step["json"].tobytes())
