"""`dialoc report`"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from dialoc.errors import DialocError
from dialoc.running import command, console
from dialoc.running.settings import Switch


@dataclass(frozen=True)
class Settings:
    """Writes one self-contained HTML page: findings, figures, tables, the data audit and how to repeat it."""

    runs: Positional[tuple[Path, ...]]
    """Finished run folders, or folders that hold some."""
    out: Path = Path("report.html")
    """The page. An earlier report is replaced, and no other file is."""
    title: str = "dialoc report"
    latex: Path | None = None
    """Also write each table as a .tex file in this folder, and the main results as CSV too."""
    no_quotes: Switch = False
    """Keep every number, and leave out all text of the data, the prompts and the replies: for private data."""


def run(settings: Settings) -> None:
    from dialoc.report.page import write_report
    from dialoc.results.opening import find_runs
    from dialoc.running.study_file import study_in

    if not settings.runs:
        raise DialocError("Name the run folders to report on.")
    runs, failures = find_runs(settings.runs)
    study = study_in(settings.runs[0]) if len(settings.runs) == 1 else None
    options: dict[str, Any] = {"failures": failures, "latex": settings.latex, "quoting": not settings.no_quotes}
    write_report(runs, settings.out, title=settings.title, study=study, **options)
    console.out.print(f"Report: {settings.out}")


main = partial(command.execute, "report", Settings, run)

if __name__ == "__main__":
    main()
