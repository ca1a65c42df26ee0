"""Putting runs side by side."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from dialoc import files
from dialoc.errors import DialocError
from dialoc.results import Run, runs
from dialoc.results.compare import differences, labelled
from dialoc.results.views import view_of
from dialoc.running import console


def compare_runs(compared: Sequence[Run], out: Path | None, *, overwrite: bool) -> Run:
    by_label = labelled(compared)
    key = files.digest([[label, run.record["key"]] for label, run in by_label.items()])
    out = out or Path("runs", f"comparison-{key[:8]}")
    if any(out.resolve() == run.path.resolve() for run in compared):
        raise DialocError(f"--out {out} is one of the runs to compare. Choose another folder.")
    if finished := runs.finished_run(out, key, overwrite=overwrite):
        return finished
    record = {
        "experiment": "compare",
        "key": key,
        "settings": {"runs": [str(run.path) for run in compared]},
        "model": {"name": ", ".join(by_label)},
        "command": shlex.join(["dialoc", "compare", *(str(run.path) for run in compared)]),
        "compared": compared[0].experiment,
        "differences": differences(by_label),
    }
    with runs.writing(out, record) as run:
        view = view_of(compared[0])
        view.compare(by_label, run)
        if "summary" not in run.tables:
            run.write_labelled("summary", "model", {label: view.summary(own) for label, own in by_label.items()})
    return run


def show(run: Run) -> None:
    view = view_of(run)
    console.out.print(f"\n{run.experiment}: {run.model_name}", style="bold")
    console.show_table(view.summary(run))
    for sentence in view.findings(run):
        console.out.print(sentence)
    console.out.print(f"Tables and figures: {run.path}")
