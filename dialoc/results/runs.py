"""The run folder: tidy tables, figures and `run.json`."""

import logging
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from dialoc import files
from dialoc.errors import DialocError, check_choice

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORD = "run.json"
_PARTIAL = "partial"
_REPLACEMENT = ".replacement"
# A spreadsheet would run such a cell as a formula. One more apostrophe keeps it text, and can be undone.
_FORMULA = r"'*[=+\-@\t\r]"


@dataclass
class Run:
    """`record` is the content of `run.json`."""

    path: Path
    record: dict[str, Any]

    @property
    def experiment(self) -> str:
        return self.record["experiment"]

    @property
    def settings(self) -> dict[str, Any]:
        return self.record["settings"]

    @property
    def model_name(self) -> str:
        return self.record["model"]["name"]

    @property
    def tables(self) -> list[str]:
        return list(self.record["tables"])

    def table(self, name: str) -> pd.DataFrame:
        """A table by its file's stem, with text such as `007` or `NA` intact."""
        check_choice("table", name, self.tables)
        types = self.record["tables"][name]
        missing = {column: [""] for column, kind in types.items() if kind != "str"}
        path = self.path / f"{name}.csv"
        try:
            frame = pd.read_csv(path, dtype=types, keep_default_na=False, na_values=missing)[list(types)]
        except (OSError, ValueError, KeyError) as error:
            raise DialocError(f"{path} is missing or damaged. Repeat the run with --overwrite.") from error
        for column in types.keys() - missing.keys():
            frame[column] = frame[column].str.replace(re.compile(f"^'(?={_FORMULA})"), "", regex=True)
        return frame

    # The rest serves dialoc's commands, and is not public.

    @property
    def partial(self) -> Path:
        """Where an unfinished run keeps what it needs to resume."""
        return self.path / _PARTIAL

    def save(self) -> None:
        files.write_json(self.path / RECORD, self.record)

    def claim(self, name: str) -> Path:
        """The path of one of this run's files or folders. `--overwrite` removes only what was claimed."""
        if name not in self.record["files"]:
            self.record["files"].append(name)
            self.save()
        return self.path / name

    def write_labelled(self, name: str, column: str, frames: Mapping[str, pd.DataFrame]) -> None:
        """One table of several, each with its label in `column`."""
        self.write_table(name, pd.concat(frames, names=[column]).reset_index(column))

    def write_table(self, name: str, *frames: pd.DataFrame) -> None:
        frame = pd.concat(frames, ignore_index=True).infer_objects()
        numeric = set(frame.select_dtypes(["number", "bool"]))
        for column in frame.columns.difference(list(numeric)):
            text = frame[column].fillna("").astype(str)
            frame[column] = text.str.replace(re.compile(f"^(?={_FORMULA})"), "'", regex=True)
        self.record["tables"][name] = {c: str(frame[c].dtype) if c in numeric else "str" for c in frame.columns}
        files.write_bytes(self.claim(f"{name}.csv"), frame.to_csv(index=False, lineterminator="\n").encode())


class Follower(Run):
    """The run as a further process of the same command sees it: only the first process writes."""

    def save(self) -> None:
        pass

    def write_table(self, name: str, *frames: pd.DataFrame) -> None:
        pass


def _read(path: Path) -> Run | None:
    if not (path / RECORD).is_file():
        return None
    record = files.read_json(path / RECORD)
    version = record.get("format_version") if isinstance(record, dict) else None
    files.check_format(path / RECORD, version, FORMAT_VERSION)
    return Run(path, record)


def load_run(path: str | Path) -> Run:
    """Opens a finished run folder."""
    run = _read(Path(path))
    if run is None:
        raise DialocError(f"{path} is not a run folder: it has no {RECORD}.")
    if not run.record["finished"]:
        raise DialocError(f"{path} holds an unfinished run. Repeat its command to finish it.")
    return run


def find_runs(paths: Sequence[Path]) -> list[Run]:
    """The runs at these paths; a folder that is no run stands for the finished runs within it."""
    found = []
    for path in paths:
        inner = [] if (path / RECORD).exists() else [_read(record.parent) for record in sorted(path.rglob(RECORD))]
        found += [run for run in inner if run and run.record["finished"]] or [load_run(path)]
    return list({run.path.resolve(): run for run in found}.values())


def finished_run(path: Path, key: str, *, overwrite: bool) -> Run | None:
    """The finished run with this key, if `path` holds it. Refuses a folder that holds anything else."""
    if path.exists() and not path.is_dir():
        raise DialocError(f"--out {path} is a file. Give a folder.")
    run = _read(path)
    if overwrite:
        return None
    if run and run.record["key"] == key:
        return run if run.record["finished"] else None
    if run or any(not entry.name.endswith(files.TEMPORARY_SUFFIX) for entry in path.glob("*")):
        held = "another run" if run else "other files"
        raise DialocError(f"{path} holds {held}. Choose another --out, or pass --overwrite.")
    return None


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _clear(run: Run) -> None:
    for entry in list(run.path.iterdir()):
        if entry.name in (*run.record["files"], _PARTIAL, RECORD):
            _remove(entry)


@contextmanager
def _only_writer(path: Path) -> Iterator[None]:
    lock = FileLock(files.cache_folder("locks") / files.digest(path.resolve())[:32])
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise DialocError(f"Another process is writing {path}. Wait for it, or choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def writing(path: Path, record: dict[str, Any]) -> Iterator[Run]:
    """Starts or resumes the run `record["key"]`. A run that it replaces stays whole until this one is done."""
    with _only_writer(path):
        old = _read(path)
        if old and old.record["key"] == record["key"] and not old.record["finished"]:
            old = None
        folder = path / _REPLACEMENT if old else path
        run = _read(folder)
        if run and run.record["key"] == record["key"]:
            log.info("Resuming %s.", path)
        else:
            _remove(path / _REPLACEMENT)
            run = Run(
                folder,
                {"format_version": FORMAT_VERSION, "finished": False, **record, "tables": {}, "files": []},
            )
            run.save()
        try:
            yield run
        except BaseException:
            if not run.record["files"] and not run.partial.exists():
                # Nothing to resume, so a corrected command may use the folder.
                _remove(folder if old else folder / RECORD)
            raise
        run.record["finished"] = True
        run.save()
        _remove(run.partial)
        for leftover in folder.glob(f".*{files.TEMPORARY_SUFFIX}"):
            _remove(leftover)
        if old:
            _clear(old)
            for name in [*run.record["files"], RECORD]:
                _remove(path / name)
                (folder / name).replace(path / name)
            _remove(folder)
            run.path = path
