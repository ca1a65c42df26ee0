"""`dialoc report`"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tyro.conf import Positional

from dialoc.errors import DialocError
from dialoc.running import command, console


@dataclass(frozen=True)
class Settings:
    """Writes one self-contained HTML page: findings, figures, tables, the data audit and how to repeat it."""

    runs: Positional[tuple[Path, ...]]
    """Finished run folders, or folders that hold some."""
    out: Path = Path("report.html")
    """The page. An earlier report is replaced, and no other file is."""
    title: str = "dialoc report"
    latex: Path | None = None
    """Also write each table as a .tex file in this folder."""


def run(settings: Settings) -> None:
    from dialoc.report.page import write_report
    from dialoc.results.opening import find_runs

    if not settings.runs:
        raise DialocError("Name the run folders to report on.")
    runs, failures = find_runs(settings.runs)
    write_report(runs, settings.out, title=settings.title, failures=failures, latex=settings.latex)
    console.out.print(f"Report: {settings.out}")


main = partial(command.execute, "report", Settings, run)

if __name__ == "__main__":
    main()
