"""A result with tables and tensors for each contrast, in a run folder."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from dialoc import files
from dialoc.errors import DialocError, check_choice
from dialoc.results import Run, checksums, load_run
from dialoc.results.runs import damaged

FORMAT_VERSION = 1


def open_run(path: str | Path, experiment: str, contrast: str | None) -> tuple[Run, str]:
    """The run; and that contrast's name, or that of its only one."""
    run = load_run(path)
    if run.experiment != experiment:
        raise DialocError(f"{path} holds a run of {run.experiment}, and not of {experiment}.")
    names = list(run.datasets)
    if contrast is None and len(names) > 1:
        raise DialocError(f"{path} has a result for each of {', '.join(names)}. Name one as `contrast`.")
    check_choice("contrast", contrast or names[0], names)
    return run, contrast or names[0]


def tables_of(run: Run, contrast: str, names: Iterable[str]) -> dict[str, pd.DataFrame]:
    tables = {name: run.table(name) for name in names}
    return {name: rows[rows.pop("contrast") == contrast].reset_index(drop=True) for name, rows in tables.items()}


def write_tensors(run: Run, file: str, by_contrast: Sequence[Mapping[str, Tensor]]) -> None:
    named = {f"{number}/{name}": values for number, each in enumerate(by_contrast) for name, values in each.items()}
    files.write_bytes(run.claim(file), save(named, {"format_version": str(FORMAT_VERSION)}))


def tensors_of(run: Run, contrast: str, file: str) -> dict[str, Tensor]:
    path, prefix = run.path / file, f"{list(run.datasets).index(contrast)}/"
    problem = damaged(run.path, f"{file} changed or went missing", run.record["command"])
    try:
        with safe_open(path, "pt") as stored:
            files.check_format(path, int(stored.metadata()["format_version"]), FORMAT_VERSION)
            names = [name for name in stored.keys() if name.startswith(prefix)]  # noqa: SIM118
            tensors = {name.removeprefix(prefix): stored.get_tensor(name).clone() for name in names}
    except (OSError, SafetensorError, KeyError, TypeError) as error:
        raise problem from error
    if file in checksums.changed(run.path, checksums.read(run.path) or {}):
        raise problem
    return tensors
