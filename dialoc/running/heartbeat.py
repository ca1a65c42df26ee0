"""Progress for a log file. A timer writes it, so that neither short loops nor long steps leave it silent."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta

from dialoc.running.console import notices
from dialoc.work import T

SECONDS_BETWEEN_LINES = 30.0


@dataclass(eq=False)
class _Loop:
    label: str
    total: int
    done: int = 0
    start: float = field(default_factory=time.monotonic)
    seconds_a_step: float = 0.0


_loops: list[_Loop] = []  # the outermost first


def watched(label: str, items: Sequence[T]) -> Iterator[T]:
    loop = _Loop(label, len(items))
    _loops.append(loop)
    try:
        for item in items:
            yield item
            loop.seconds_a_step = (time.monotonic() - loop.start) / (loop.done + 1)
            loop.done += 1
    finally:
        _loops.remove(loop)


def _line(start: float) -> str:
    now, loops = time.monotonic(), list(_loops)
    so_far = timedelta(seconds=round(now - start))
    for loop in loops:
        if loop.done:
            left = max(0, loop.start + loop.seconds_a_step * loop.total - now)
            return (
                f"{loop.label}: {loop.done / loop.total:.0%}, {timedelta(seconds=round(left))} left ({so_far} so far)"
            )
    return f"{loops[0].label if loops else 'Working'}: the time left is not known yet ({so_far} so far)"


@contextmanager
def beating() -> Iterator[None]:
    """Does nothing on a terminal, which has progress bars."""
    stopped, start = threading.Event(), time.monotonic()

    def beat() -> None:
        while not notices.is_terminal and not stopped.wait(SECONDS_BETWEEN_LINES):
            notices.print(_line(start))

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
