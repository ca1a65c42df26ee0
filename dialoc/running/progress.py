"""The commands' way to run a long loop: with a progress bar, keeping each finished step on disk."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import numpy as np
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from dialoc import files, ranks, work
from dialoc.running.console import notices
from dialoc.work import Step, T

_SECONDS_BETWEEN_LOG_LINES = 20


class ProgressRunner(work.Runner):
    """With a run's `folder`, it keeps steps there and divides them between processes. Without, it works alone."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder

    def track(self, label: str, items: Sequence[T]) -> Iterable[T]:
        if not notices.is_terminal:
            yield from _logged(label, items)
            return
        columns = [TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()]
        left = [TimeRemainingColumn(), TextColumn("left")]
        with Progress(*columns, *left, console=notices, transient=True, speed_estimate_period=3600) as bar:
            yield from bar.track(items, description=label)

    def share(self, label: str, find: Callable[[], Sequence[T]]) -> Iterable[T]:
        if self._folder is None:
            yield from super().share(label, find)
            return
        yield from self.track(label, ranks.from_first(find)[ranks.own() :: ranks.count()])
        ranks.wait()

    def steps(self, label: str, items: Sequence[T], compute: Callable[[T], Step], key: object) -> Iterator[Step]:
        if self._folder is None:
            yield from super().steps(label, items, compute, key)
            return
        stem = files.digest([label, key])
        paths = [self._folder / f"{files.digest([stem, item])[:32]}.safetensors" for item in items]
        for index in self.share(label, lambda: [n for n, path in enumerate(paths) if _kept(path) is None]):
            _keep(paths[index], compute(items[index]))
        yield from map(load_file, paths)

    def batches(self, label: str, plan: work.Plan, compute: Callable[[list[int]], Step], key: object) -> Iterator[Step]:
        if self._folder is None:
            yield from super().batches(label, plan, compute, key)
            return
        folder, stem = self._folder, files.digest([label, key])[:16]

        def kept() -> list[Step]:
            return [step for path in sorted(folder.glob(f"{stem}-*.safetensors")) if (step := _kept(path))]

        def missing() -> list[list[int]]:
            done = {index for step in kept() for index in step[work.INDICES].tolist()}
            return [rest for indices in plan if (rest := [index for index in indices if index not in done])]

        for indices in self.share(label, missing):
            _keep(
                folder / f"{stem}-{files.digest(indices)[:16]}.safetensors", compute(indices) | {work.INDICES: indices}
            )
        yield from kept()


def _keep(path: Path, step: Step) -> None:
    files.write_bytes(path, save({name: np.ascontiguousarray(value) for name, value in step.items()}))


def _kept(path: Path) -> Step | None:
    with suppress(FileNotFoundError, SafetensorError):
        return load_file(path)
    return None


def _logged(label: str, items: Sequence[T]) -> Iterator[T]:
    """Progress for a log file: a line now and then."""
    start = reported = time.monotonic()
    for done, item in enumerate(items):
        now = time.monotonic()
        if done and now - reported > _SECONDS_BETWEEN_LOG_LINES:
            left = timedelta(seconds=round((now - start) / done * (len(items) - done)))
            notices.print(f"{label}: {done / len(items):.0%}, {left} left")
            reported = now
        yield item
