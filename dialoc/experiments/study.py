"""`dialoc study`"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tyro.conf import Positional

from dialoc.running import command
from dialoc.running.settings import Switch


@dataclass(frozen=True)
class Settings:
    """Runs a grid of models, contrasts and analyses from a TOML file, and writes its report."""

    file: Positional[Path]
    dry_run: Switch = False
    """Check everything and list the work, with its memory. No weights are loaded."""
    out: Path | None = None
    """In place of the file's `out`."""
    model: tuple[str, ...] = ()
    """In place of the file's models."""
    contrast: tuple[str, ...] = ()
    """In place of the file's contrasts."""
    limit: int | None = None
    """In place of the file's limits."""


def run(settings: Settings) -> None:
    from dialoc.running.studies import run_study
    from dialoc.running.study_file import read_study

    overrides = {
        name: value for name in ("model", "contrast", "limit") if (value := getattr(settings, name)) not in (None, ())
    }
    study = read_study(settings.file, overrides)
    run_study(replace(study, out=settings.out or study.out), dry_run=settings.dry_run)


main = partial(command.execute, "study", Settings, run)

if __name__ == "__main__":
    main()
