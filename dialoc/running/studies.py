"""Carrying out a study: its builds, its runs, their comparisons and the report."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import pandas as pd

from dialoc import ranks, work
from dialoc.contrasts import Contrast
from dialoc.errors import DialocError, first_line
from dialoc.models.naming import ALIASES
from dialoc.registry import analyses
from dialoc.results import Run
from dialoc.results.report import check_replaceable, write_report
from dialoc.running import command, comparing, console, driver
from dialoc.running.context import release_model
from dialoc.running.planning import Job, plan
from dialoc.running.progress import ProgressRunner
from dialoc.running.study_file import Entry, Study

log = logging.getLogger(__name__)
_WORKING_GIB = 1.5  # the libraries, and one batch


@contextmanager
def _going_on(failures: dict[str, str], label: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if ranks.count() > 1:  # the other processes would wait for this one for ever
            raise
        message = command.explain(error)
        if message is None:
            console.notices.print_exception()
        failures[label] = message or f"{type(error).__name__}: {first_line(error)}"
        log.warning("%s failed: %s", label, failures[label])


def _paths_in(settings: Any) -> set[Path]:
    values = [item for value in astuple(settings) for item in (value if isinstance(value, tuple) else [value])]
    return {Path(value) for value in values if isinstance(value, str | Path)}


def _needed_builds(study: Study) -> list[Any]:
    """Those whose file is missing, and is read by an analysis or by another such build."""
    wanted = {path for entry in study.entries for path in _paths_in(entry.settings)}
    needed: list[Any] = []
    for _ in study.builds:
        for build in study.builds:
            if build.out in wanted and build not in needed and not build.out.exists():
                needed.insert(0, build)
                wanted |= _paths_in(build)
    return sorted(needed, key=lambda build: build.out.suffix == ".jsonl")  # sentences before their contrasts


def _jobs(study: Study, unbuilt: set[Path], failures: dict[str, str]) -> list[tuple[str, Job]]:
    """Model by model, so that each loads once. Fine-tuning comes last, since it needs the memory."""
    jobs = []
    for entry in study.entries:
        if entry.after:
            console.out.print(f"{entry.label}: after {entry.after}, on the untuned model and on those that it trains")
            continue
        if _paths_in(entry.settings) & unbuilt:
            console.out.print(f"{entry.label} on {', '.join(entry.settings.model)}: after its contrasts are built")
            continue
        with _going_on(failures, entry.label):
            analysis = analyses()[entry.experiment]
            experiment = analysis.prepare(entry.settings)
            for model in dict.fromkeys(entry.settings.model):
                with _going_on(failures, f"{entry.label} on {model}"):
                    own = replace(experiment, settings=replace(experiment.settings, model=(model,)))
                    jobs += [(entry.label, job) for job in plan(analysis, own, study.out)]
    models = list(dict.fromkeys(job.checkpoint.location for _, job in jobs))
    return sorted(jobs, key=lambda pair: (models.index(pair[1].checkpoint.location), pair[1].analysis.trains))


def _show_plan(jobs: list[tuple[str, Job]]) -> None:
    rows = []
    for label, job in jobs:
        memory, state = None, "finished"
        if job.source:
            weights = 0 if job.source.remote else job.experiment.weight_copies * job.source.weight_bytes
            memory, state = _WORKING_GIB + weights / 2**30, "to run"
        data = ", ".join(f"{own.name} ({len(own)})" for own in job.experiment.data)
        rows.append((job.checkpoint.name, label, data, job.identity.arithmetic, memory, state))
    console.show_table(pd.DataFrame(rows, columns=["model", "analysis", "data (rows)", "dtype", "about GiB", "state"]))


def _run_jobs(jobs: list[tuple[str, Job]], finished: dict[str, list[Run]], failures: dict[str, str]) -> None:
    try:
        for label, job in jobs:
            with _going_on(failures, f"{label} on {job.checkpoint.name}"):
                run = driver.carry_out(job)
                finished.setdefault(label, []).append(run)
                console.show_run(run)
    finally:
        release_model()


def _on_products(entry: Entry, made: Run, label: str, folder: Path) -> Entry:
    """`entry` on a run's untuned model and on those that the run trained."""
    products_of = analyses()[made.experiment].products
    assert products_of
    products, own = products_of(made), made.record["model"]
    untuned = own["name"] if ALIASES.get(own["name"]) == own["id"] else own["id"]
    settings = replace(entry.settings, model=(untuned, *map(str, products.models)))
    if hasattr(settings, "contrast") and not entry.names_contrast:
        paths = [folder / "held-out" / made.path.name / f"{contrast.name}.jsonl" for contrast in products.contrasts]
        ranks.from_first(lambda: list(map(Contrast.save, products.contrasts, paths)))
        settings = replace(settings, contrast=tuple(map(str, paths)))
    return Entry(label, entry.experiment, settings)


def _carry_out(study: Study, jobs: list[tuple[str, Job]], failures: dict[str, str]) -> None:
    finished: dict[str, list[Run]] = {entry.label: [] for entry in study.entries}
    _run_jobs(jobs, finished, failures)
    for entry in [entry for entry in study.entries if entry.after]:
        made = finished[str(entry.after)]
        if not made:
            failures[entry.label] = f"It comes after {entry.after}, which failed."
        for run in made:
            label = entry.label if len(made) == 1 else f"{entry.label} after {run.model_name}"
            with _going_on(failures, label):
                later = replace(study, entries=[_on_products(entry, run, label, study.out)])
                _run_jobs(_jobs(later, set(), failures), finished, failures)
    if ranks.own():
        return
    for label, runs in finished.items():
        if len(runs) > 1:
            with _going_on(failures, f"The comparison of {label}"):
                out = study.out / f"comparison-{label.replace(' ', '-')}"
                runs.append(comparing.compare_runs(runs, out, overwrite=False, refresh=True))
    every = [run for runs in finished.values() for run in runs]
    write_report(every, study.out / "report.html", title=study.title, failures=failures)
    console.out.print(f"\nReport: {study.out / 'report.html'}")


def run_study(study: Study, *, dry_run: bool) -> None:
    failures: dict[str, str] = {}
    check_replaceable(study.out / "report.html")
    for entry in study.entries:
        ranks.use_device(entry.settings.device)
    builds = ranks.from_first(lambda: _needed_builds(study))
    for build in builds:
        console.out.print(f"Build {build.out}")
        if not dry_run:
            with _going_on(failures, f"Building {build.out}"), work.using(ProgressRunner()):
                ranks.from_first(build.run)
    jobs = _jobs(study, {build.out for build in builds if dry_run}, failures)
    if jobs:
        _show_plan(jobs)
    if not dry_run:
        _carry_out(study, jobs, failures)
    if failures:
        parts = "One part" if len(failures) == 1 else f"{len(failures)} parts"
        raise DialocError(f"{parts} of the study failed: {', '.join(failures)}.")
