"""`dialoc study`"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tyro.conf import Positional

from dialoc import ranks, work
from dialoc.errors import DialocError, first_line
from dialoc.experiments import console
from dialoc.experiments.settings import Switch

if TYPE_CHECKING:
    from dialoc.experiments.driver import Job
    from dialoc.experiments.study_file import Study
    from dialoc.results import Run

log = logging.getLogger(__name__)
_WORKING_GIB = 1.5  # the libraries, and one batch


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


@contextmanager
def _going_on(failures: dict[str, str], label: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if ranks.count() > 1:  # the other processes would wait for this one for ever
            raise
        message = console.explain(error)
        if message is None:
            console.notices.print_exception()
        failures[label] = message or f"{type(error).__name__}: {first_line(error)}"
        log.warning("%s failed: %s", label, failures[label])


def _paths_in(settings: Any) -> set[Path]:
    values = [item for value in astuple(settings) for item in (value if isinstance(value, tuple) else [value])]
    return {Path(value) for value in values if isinstance(value, str | Path)}


def _needed_builds(study: "Study") -> list[Any]:
    """Those whose file is missing, and is read by an analysis or by another such build."""
    wanted = {path for entry in study.entries for path in _paths_in(entry.settings)}
    needed: list[Any] = []
    for _ in study.builds:
        for build in study.builds:
            if build.out in wanted and build not in needed and not build.out.exists():
                needed.insert(0, build)
                wanted |= _paths_in(build)
    return sorted(needed, key=lambda build: build.out.suffix == ".jsonl")  # sentences before their contrasts


def _jobs(study: "Study", unbuilt: set[Path], failures: dict[str, str]) -> list[tuple[str, "Job"]]:
    """Model by model, so that each loads once. Fine-tuning comes last, since it needs the memory."""
    from dialoc.experiments import driver

    jobs = []
    for entry in study.entries:
        if _paths_in(entry.settings) & unbuilt:
            console.out.print(f"{entry.label} on {', '.join(entry.settings.model)}: after its contrasts are built")
            continue
        with _going_on(failures, entry.label):
            experiment = import_module(f"dialoc.experiments.{entry.experiment}").prepare(entry.settings)
            for model in dict.fromkeys(entry.settings.model):
                with _going_on(failures, f"{entry.label} on {model}"):
                    own = replace(experiment, settings=replace(experiment.settings, model=(model,)))
                    jobs += [(entry.label, job) for job in driver.plan(own, study.out)]
    models = list(dict.fromkeys(job.source.location for _, job in jobs))
    return sorted(
        jobs, key=lambda pair: (models.index(pair[1].source.location), pair[1].experiment.name == "decoupling")
    )


def _show_plan(jobs: list[tuple[str, "Job"]]) -> None:
    import pandas as pd

    rows = []
    for label, job in jobs:
        copies = (
            4 if job.experiment.name == "decoupling" and not getattr(job.experiment.settings, "lora_rank", None) else 1
        )
        memory = _WORKING_GIB + (0 if job.source.remote else copies * job.source.weight_bytes / 2**30)
        data = ", ".join(f"{name} ({own['rows']})" for name, own in job.experiment.data.items() if "audit" in own)
        rows.append((job.source.name, label, data, job.source.dtype, memory, "finished" if job.finished else "to run"))
    console.show_table(pd.DataFrame(rows, columns=["model", "analysis", "data (rows)", "dtype", "about GiB", "state"]))


def _carry_out(study: "Study", jobs: list[tuple[str, "Job"]], failures: dict[str, str]) -> None:
    from dialoc.experiments import compare, driver
    from dialoc.results.report import write_report

    finished: dict[str, list[Run]] = {entry.label: [] for entry in study.entries}
    try:
        for label, job in jobs:
            with _going_on(failures, f"{label} on {job.source.name}"):
                finished[label].append(driver.carry_out(job))
                compare.show(finished[label][-1])
    finally:
        driver.release_model()
    if ranks.own():
        return
    for label, runs in finished.items():
        if len(runs) > 1:
            with _going_on(failures, f"The comparison of {label}"):
                runs.append(
                    compare.compare_runs(runs, study.out / f"comparison-{label.replace(' ', '-')}", overwrite=True)
                )
    write_report(
        [run for runs in finished.values() for run in runs],
        study.out / "report.html",
        title=study.title,
        failures=failures,
    )
    console.out.print(f"\nReport: {study.out / 'report.html'}")


def run(settings: Settings) -> None:
    from dialoc.experiments.progress import ProgressRunner
    from dialoc.experiments.study_file import read_study
    from dialoc.results.report import check_replaceable

    overrides = {
        name: value for name in ("model", "contrast", "limit") if (value := getattr(settings, name)) not in (None, ())
    }
    study = read_study(settings.file, overrides)
    study, failures = replace(study, out=settings.out or study.out), dict[str, str]()
    check_replaceable(study.out / "report.html")
    for entry in study.entries:
        ranks.use_device(entry.settings.device)
    builds = ranks.from_first(lambda: _needed_builds(study))
    for build in builds:
        console.out.print(f"Build {build.out}")
        if not settings.dry_run:
            with _going_on(failures, f"Building {build.out}"), work.using(ProgressRunner()):
                ranks.from_first(build.run)
    jobs = _jobs(study, {build.out for build in builds if settings.dry_run}, failures)
    if jobs:
        _show_plan(jobs)
    if not settings.dry_run:
        _carry_out(study, jobs, failures)
    if failures:
        parts = "One part" if len(failures) == 1 else f"{len(failures)} parts"
        raise DialocError(f"{parts} of the study failed: {', '.join(failures)}.")


def main(arguments: list[str] | None = None) -> None:
    console.execute("study", Settings, run, arguments)


if __name__ == "__main__":
    main()
