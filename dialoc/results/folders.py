"""Starting, resuming and replacing a run. No file that a run did not write is ever replaced or removed."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dialoc import files
from dialoc.errors import DialocError
from dialoc.results import checksums
from dialoc.results.runs import FORMAT_VERSION, PARTIAL, RECORD, DamagedRun, Run, check_whole, in_the_way, read_run

log = logging.getLogger(__name__)

REPLACEMENT = ".replacement"  # where a run is made while its folder holds anything else
_LOCK = f".lock{files.TEMPORARY_SUFFIX}"
_STEP = re.compile(r"[0-9a-f-]{32,}\.safetensors")
# An unfinished run, or one of format 1, lists its subfolders but not their files. These are the names of those.
_IN_SUBFOLDERS = re.compile(
    r"""checkpoints/.* | directions/[^/]*-layer-\d+\.safetensors
    | sae/(cfg\.json|training\.json|sae_weights\.safetensors) | seed-\d+/decoupling\.json
    | model/( (adapter_)?model[-\w]*\.safetensors(\.index\.json)? | (adapter_|generation_|tokenizer_)?config\.json
              | tokenizer\.(json|model) | chat_template\.jinja | README\.md )""",
    re.VERBOSE,
)


def _is_empty(path: Path) -> bool:
    return all(entry.name.endswith(files.TEMPORARY_SUFFIX) for entry in path.glob("*"))


def _readable_run(path: Path) -> Run | None:
    """None also for a damaged run that --overwrite can clear."""
    with suppress(DamagedRun):
        return read_run(path)
    return None


def earlier_run(path: Path, is_same: Callable[[Run], bool], command: str, *, overwrite: bool) -> Run | None:
    """What `path` holds of the run that `command` asks for, finished or not. Refuses all else without `overwrite`."""
    if path.exists() and not path.is_dir():
        raise DialocError(f"--out {path} is a file. Give a folder.")
    run = _readable_run(path) if overwrite else read_run(path, command)
    if overwrite:
        return None
    if run and run.record["finished"] and (is_same(run) or run.has_checksums):
        check_whole(run, command if is_same(run) else None)
    if run and is_same(run):
        return run
    if run or not (_is_empty(path) or checksums.read(path)):
        held = "another run" if run else "other files"
        raise DialocError(f"{path} holds {held}. Choose another --out, or pass --overwrite.")
    return None


def _leftovers(folder: Path) -> list[Path]:
    """Kept steps, and what a killed process was writing."""
    steps = [path for path in (folder / PARTIAL).glob("*") if _STEP.fullmatch(path.name)]
    cut = [path for place in (folder, folder / PARTIAL) for path in place.glob(f".*{files.TEMPORARY_SUFFIX}")]
    return [path for path in steps + cut if path.name != _LOCK]


def _own_files(folder: Path) -> set[Path]:
    listed, run = checksums.read(folder), _readable_run(folder)
    names = [*listed, checksums.NAME] if listed is not None else []
    if listed is None and run:
        names = [*run.record["files"], RECORD] + ([checksums.NAME] if run.has_checksums else [])
    written = set(_leftovers(folder)) if names else set()
    for path in (folder / name for name in names):
        if not path.parent.resolve().is_relative_to(folder.resolve()) or path.name == "..":
            continue
        if not path.is_dir() or path.is_symlink():
            written.add(path)
            continue
        for inner in path.rglob("*"):
            parts = inner.relative_to(folder).parts
            endings = ("/".join(parts[start:]) for start in range(len(parts)))
            if inner.is_file() and any(map(_IN_SUBFOLDERS.fullmatch, endings)):
                written.add(inner)
    return written


def _remove(folder: Path, paths: Iterable[Path]) -> None:
    """Removes files, and the subfolders that this leaves empty."""
    for path in paths:
        path.unlink(missing_ok=True)
        for parent in path.relative_to(folder).parents[:-1]:
            with suppress(OSError):
                (folder / parent).rmdir()


def _discard(staging: Path) -> None:
    _remove(staging, _own_files(staging))
    with suppress(OSError):
        staging.rmdir()


def _check_free(folder: Path, names: Iterable[str], written: set[Path]) -> None:
    for name in names:
        target = folder / name
        taken = [target] if os.path.lexists(target) else []
        taken += [folder / parent for parent in Path(name).parents[:-1] if (folder / parent).is_file()]
        if foreign := [path for path in taken if path not in written]:
            raise in_the_way(foreign[0])


class _Replacement(Run):
    """A run that will move up into its parent folder. It stops at the first file that could not."""

    def claim(self, name: str) -> Path:
        if Path(name).suffix in (".csv", ".png", ".pdf"):
            _check_free(self.path.parent, [name], _own_files(self.path.parent))
        return super().claim(name)


def _move_up(run: Run) -> None:
    staging, folder = run.path, run.path.parent
    old, new = _own_files(folder), list(checksums.read(staging) or ())
    _check_free(folder, [*new, checksums.NAME], old)
    # If this is cut short, the folder is a damaged run whose files are all known.
    checksums.write(folder, dict.fromkeys([*(path.relative_to(folder).as_posix() for path in old), *new]))
    _remove(folder, old - {folder / checksums.NAME})
    for name in [*new, checksums.NAME]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)
    _remove(staging, [staging / name for name in new])
    _discard(staging)
    run.path = folder


@contextmanager
def only_writer(path: Path) -> Iterator[None]:
    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / _LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise DialocError(f"Another process is writing {path}. Wait for it, or choose another --out.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot remove an open file, and removes it on release
            (path / _LOCK).unlink()
        lock.release()


def _start(path: Path, record: dict[str, Any], is_same: Callable[[Run], bool]) -> Run:
    held = _readable_run(path)
    resumable = held is not None and not held.record["finished"] and is_same(held)
    in_place = resumable or _is_empty(path)
    if not in_place:
        likely = [f"{record['experiment']}.{suffix}" for suffix in ("csv", "png", "pdf")]
        _check_free(path, [*likely, "findings.csv", RECORD, checksums.NAME], _own_files(path))
    staged = None if in_place else _readable_run(path / REPLACEMENT)
    earlier = held if resumable else staged if staged and is_same(staged) else None
    if earlier:
        log.info("Resuming %s.", path)
    else:
        _discard(path / REPLACEMENT)
    fresh = {"format_version": FORMAT_VERSION, "finished": False, **record, "tables": {}}
    fresh["files"] = earlier.record["files"] if earlier else []
    for name in fresh.keys() & {"warnings", "paths"}:  # of work that will not be done again
        fresh[name] = earlier.record.get(name, []) if earlier else []
    run = Run(path, fresh) if in_place else _Replacement(path / REPLACEMENT, fresh)
    run.save()
    return run


@contextmanager
def writing(path: Path, record: dict[str, Any], is_same: Callable[[Run], bool] | None = None) -> Iterator[Run]:
    """Starts a run, or resumes one that `is_same`. A run that it replaces stays whole until this one is done."""
    with only_writer(path):
        run = _start(path, record, is_same or (lambda held: held.record["key"] == record["key"]))
        try:
            yield run
        except BaseException:
            if not run.record["files"] and not _leftovers(run.path):
                _discard(run.path)  # there is nothing to resume, so a corrected command may use the folder
            raise
        run.record["finished"] = True
        run.save()
        _remove(run.path, _leftovers(run.path))
        if run.path != path:
            _move_up(run)
