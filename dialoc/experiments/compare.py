"""`dialoc compare`"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tyro.conf import Positional

from dialoc.errors import DialocError
from dialoc.running import command, console
from dialoc.running.settings import Switch


@dataclass(frozen=True)
class Settings:
    """Puts runs of one experiment side by side, by layer and by relative depth, and flags how they differ."""

    runs: Positional[tuple[Path, ...]]
    """Finished run folders."""
    out: Path | None = None
    """The folder to write. By default runs/comparison-HASH."""
    overwrite: Switch = False
    """Replace the run that the folder holds."""


def run(settings: Settings) -> None:
    from dialoc.results.opening import open_run
    from dialoc.running.comparing import compare_runs

    if not settings.runs:
        raise DialocError("Name the run folders to compare.")
    compared = list(map(open_run, settings.runs))
    console.show_run(compare_runs(compared, settings.out, overwrite=settings.overwrite))


main = partial(command.execute, "compare", Settings, run)

if __name__ == "__main__":
    main()
