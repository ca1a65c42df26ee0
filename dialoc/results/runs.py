"""The run folder: tidy tables, figures and `run.json`."""

import hashlib
import json
import logging
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from dialoc import files, upgrades
from dialoc.errors import DialocError, check_choice
from dialoc.results import cells, checksums
from dialoc.results.findings import finding, findings_table
from dialoc.results.frames import labelled
from dialoc.stats import Estimate

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
RECORD = "run.json"
PARTIAL = "partial"
_FIELDS = {
    "experiment": str,
    "key": str,
    "finished": bool,
    "settings": dict,
    "model": dict,
    "tables": dict,
    "files": list,
}


@dataclass
class Run:
    """A run folder.

    Args:
        path: The folder.
        record: The content of its `run.json`.
    """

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
            with path.open("rb") as file:
                # In format 1 a carriage return can stand in a text without quotes. It ends no row.
                row_end = None if file.readline().endswith(b"\r\n") else "\n"
            frame = pd.read_csv(path, dtype=types, keep_default_na=False, na_values=missing, lineterminator=row_end)
            frame = frame[list(types)]
        except (OSError, ValueError, KeyError) as error:
            raise damaged(self.path, f"{path.name} is missing or cannot be read", self.record.get("command")) from error
        for column in types.keys() - missing.keys():
            frame[column] = frame[column].str.replace(re.compile(f"^'(?={cells.FORMULA})"), "", regex=True)
        return frame

    def findings(self) -> pd.DataFrame:
        """The table of findings. A run of format 1 has only its sentences, which stand here as `untested`."""
        if "findings" in self.tables:
            return self.table("findings")
        return findings_table(finding("", "", "{text}", Estimate(), text=text) for text in self.record["findings"])

    def _repr_html_(self) -> str:
        return cells.notebook_html(self.findings()["sentence"], self.figures.values(), self.headline)

    # The rest serves dialoc's commands, and is not public.

    @property
    def headline(self) -> pd.DataFrame:
        """The main numbers, as they were when the run ended."""
        return pd.DataFrame(self.record["headline"]) if "headline" in self.record else self.table("summary")

    def set_headline(self, table: pd.DataFrame) -> None:
        self.record["headline"] = json.loads(table.to_json(orient="records", double_precision=15))

    @property
    def figures(self) -> dict[str, bytes]:
        """The PNG figures that are as the run drew them, by name."""
        listed = checksums.read(self.path) or {}
        paths = [self.path / Path(name).name for name in self.record["files"] if name.endswith(".png")]
        whole = [path for path in paths if path.is_file() and listed.get(path.name) in (None, checksums.checksum(path))]
        return {path.stem: path.read_bytes() for path in whole}

    @property
    def method_version(self) -> int:
        return self.record["identity"]["method_version"]

    @property
    def datasets(self) -> dict[str, dict[str, Any]]:
        return self.record.get("data", {})

    @property
    def other_inputs(self) -> dict[str, str]:
        """By role, the hash of each input that is no data set."""
        return self.record["identity"]["inputs"]

    @property
    def has_checksums(self) -> bool:
        return self.record["format_version"] > 1

    @property
    def partial(self) -> Path:
        """Where an unfinished run keeps what it needs to resume."""
        return self.path / PARTIAL

    def save(self) -> None:
        content = files.json_bytes(self.record)
        listed: dict[str, str | None] = dict.fromkeys([*self.record["files"], RECORD])
        if self.record["finished"]:
            claimed = [self.path / name for name in self.record["files"]]
            written = [path for claim in claimed for path in [claim, *sorted(claim.rglob("*"))] if path.is_file()]
            listed = {path.relative_to(self.path).as_posix(): checksums.checksum(path) for path in written}
            listed[RECORD] = hashlib.sha256(content).hexdigest()
        checksums.write(self.path, listed)  # first, so that a finished record always has its checksums
        files.write_bytes(self.path / RECORD, content)

    def claim(self, name: str) -> Path:
        """The path of one of this run's files or folders. `--overwrite` removes only what was claimed."""
        if name not in self.record["files"]:
            if os.path.lexists(self.path / name):
                raise in_the_way(self.path / name)
            self.record["files"].append(name)
            self.save()
        return self.path / name

    def write_labelled(self, name: str, column: str, frames: Mapping[str, pd.DataFrame]) -> None:
        """One table of several, each with its label in `column`."""
        self.write_table(name, *(labelled(rows, **{column: label}) for label, rows in frames.items()))

    def write_results(self, results: Sequence[Any], *names: str) -> None:
        """Those tables of each contrast's `Result`."""
        for name in names:
            self.write_table(name, *(result.by_contrast(name) for result in results))

    def record_results(self, results: Sequence[Any], *names: str) -> None:
        """Those attributes of each contrast's `Result`."""
        self.record |= {name: {result.contrast: getattr(result, name) for result in results} for name in names}

    def write_table(self, name: str, *frames: pd.DataFrame) -> None:
        filled = [frame for frame in frames if len(frame)]  # an empty one has no types
        frame = pd.concat(filled or frames, ignore_index=True).infer_objects()
        numeric = set(frame.select_dtypes(["number", "bool"]))
        self.record["tables"][name] = {c: str(frame[c].dtype) if c in numeric else "str" for c in frame.columns}
        files.write_bytes(self.claim(f"{name}.csv"), cells.as_csv(frame).encode())


class Follower(Run):
    """The run as a further process of the same command sees it: only the first process writes."""

    def claim(self, name: str) -> Path:
        return self.path / name

    def write_table(self, name: str, *frames: pd.DataFrame) -> None:
        pass


class DamagedRun(DialocError):
    pass


def in_the_way(path: Path) -> DialocError:
    return DialocError(f"This run would replace {path}, which no run wrote. Move it, or choose another --out.")


def how_to_recompute(path: Path, command: str | None) -> str:
    if command is None:
        return "To compute it anew, repeat its command with --overwrite."
    return f"To compute it anew: {command} {shlex.join(['--out', str(path), '--overwrite'])}"


def damaged(path: Path, problem: str, command: str | None) -> DamagedRun:
    return DamagedRun(f"The run in {path} is damaged: {problem}. {how_to_recompute(path, command)}")


def read_run(path: Path, command: str | None = None) -> Run | None:
    """The run that a folder holds, finished or not. `command` is named as the remedy if it is damaged."""
    listed = checksums.read(path)
    if not (path / RECORD).is_file():
        if listed and len(listed) > 1:  # with just one entry, a run was killed as it began
            raise damaged(path, f"{RECORD} is missing", command)
        return None
    record = None
    with suppress(DialocError):
        record = files.read_json(path / RECORD)
    if isinstance(record, dict) and isinstance(record.get("format_version"), int):
        files.check_format(path / RECORD, record["format_version"], FORMAT_VERSION)
        if all(isinstance(record.get(name), kind) for name, kind in _FIELDS.items()):
            return Run(path, upgrades.run_record(record))
    if listed is None:
        raise DialocError(
            f"{path / RECORD} is damaged, or dialoc did not write it, so it is not known which files there are a "
            "run's. Move the folder away or choose another --out, and repeat the command."
        )
    raise damaged(path, f"{RECORD} cannot be read", command)


def check_whole(run: Run, command: str | None = None) -> None:
    """Refuses a finished run whose record or tables have changed, and warns of its other files."""
    command, listed = command or run.record.get("command"), checksums.read(run.path)
    if listed is None and run.has_checksums:
        raise damaged(run.path, f"{checksums.NAME} is missing or cannot be read", command)
    if listed is None:
        changed = [name for name in run.record["files"] if not (run.path / name).exists()]
    else:
        changed = checksums.changed(run.path, listed)
    problem = f"{', '.join(changed[:5])}{' and more' if changed[5:] else ''} changed or went missing after the run"
    if any(name == RECORD or name.endswith(".csv") for name in changed):
        raise damaged(run.path, problem, command)
    if changed:
        log.warning("In %s, %s. Its tables are whole. %s", run.path, problem, how_to_recompute(run.path, command))


def load_run(path: str | Path) -> Run:
    """Opens a finished run folder, and checks that its files are as the run wrote them.

    Args:
        path: The folder.
    """
    run = read_run(Path(path))
    if run is None:
        raise DialocError(f"{path} is not a run folder: it has no {RECORD}.")
    if not run.record["finished"]:
        raise DialocError(f"{path} holds an unfinished run. Repeat its command to finish it.")
    check_whole(run)
    return run
