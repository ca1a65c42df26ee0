"""Finding and opening the runs that a command is to show."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from dialoc.errors import DialocError
from dialoc.results import checksums
from dialoc.results.folders import REPLACEMENT
from dialoc.results.runs import RECORD, Run, damaged, load_run, read_run
from dialoc.results.views import view_of

log = logging.getLogger(__name__)


def check_headline(run: Run, command: str | None = None) -> None:
    """A run of format 1 has no checksums. Its tables must at least give the main numbers that it recorded."""
    if run.has_checksums or "headline" not in run.record:
        return
    try:
        now = pd.DataFrame(json.loads(view_of(run).summary(run).to_json(orient="records")))
        common = now.columns.intersection(run.headline.columns)
        pd.testing.assert_frame_equal(now[common], run.headline[common], check_dtype=False, atol=1e-9)
    except (AssertionError, LookupError, ValueError, TypeError, AttributeError) as error:
        problem = f"its tables do not give the numbers in its {RECORD}"
        raise damaged(run.path, problem, command or run.record.get("command")) from error


def open_run(path: Path) -> Run:
    run = load_run(path)
    check_headline(run)
    return run


def _run_folders(path: Path) -> list[Path]:
    marked = [mark.parent for name in (RECORD, checksums.NAME) for mark in path.rglob(name)]
    if path in marked:
        return [path]
    return sorted(folder for folder in set(marked) if REPLACEMENT not in folder.relative_to(path).parts)


def find_runs(paths: Sequence[Path]) -> tuple[list[Run], dict[str, str]]:
    """The finished runs at or under these paths, and by folder why any other could not be opened."""
    folders = {folder.resolve(): folder for path in paths for folder in _run_folders(path) or [path]}
    runs, failures = [], {}
    for folder in folders.values():
        try:
            if folder in paths or read_run(folder):
                runs.append(open_run(folder))
        except DialocError as error:
            if not folder.is_dir() or len(folders) == 1:
                raise
            failures[str(folder)] = str(error)
            log.warning("Left out: %s", error)
    if not runs:
        raise DialocError(f"There is no finished run in {', '.join(map(str, paths))} that can be opened.")
    return runs, failures
