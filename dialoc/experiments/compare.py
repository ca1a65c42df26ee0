"""`dialoc compare`"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import Positional

from dialoc import files
from dialoc.errors import DialocError
from dialoc.experiments import console
from dialoc.experiments.settings import Switch

if TYPE_CHECKING:
    from dialoc.results import Run


@dataclass(frozen=True)
class Settings:
    """Puts runs of one experiment side by side, by layer and by relative depth, and flags how they differ."""

    runs: Positional[tuple[Path, ...]]
    """Finished run folders."""
    out: Path | None = None
    """The folder to write. By default runs/comparison-HASH."""
    overwrite: Switch = False
    """Replace the run that the folder holds."""


def compare_runs(compared: Sequence["Run"], out: Path | None, *, overwrite: bool) -> "Run":
    import pandas as pd

    from dialoc.results import runs
    from dialoc.results.compare import differences, labelled
    from dialoc.results.views import view_of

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
            summaries = pd.concat({label: view.summary(own) for label, own in by_label.items()}, names=["model"])
            run.write_table("summary", summaries.reset_index("model"))
    return run


def show(run: "Run") -> None:
    from dialoc.results.views import view_of

    view = view_of(run)
    console.out.print(f"\n{run.experiment}: {run.model_name}", style="bold")
    console.show_table(view.summary(run))
    for sentence in view.findings(run):
        console.out.print(sentence)
    console.out.print(f"Tables and figures: {run.path}")


def run(settings: Settings) -> None:
    from dialoc.results import load_run

    if not settings.runs:
        raise DialocError("Name the run folders to compare.")
    show(compare_runs([load_run(path) for path in settings.runs], settings.out, overwrite=settings.overwrite))


def main(arguments: list[str] | None = None) -> None:
    console.execute("compare", Settings, run, arguments)


if __name__ == "__main__":
    main()
