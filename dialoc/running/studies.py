"""Carrying out a study: its builds, its runs, their comparisons and the report."""

import logging
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, astuple, fields, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import pandas as pd

from dialoc import ranks, work
from dialoc.errors import DialocError, first_line
from dialoc.models.naming import locate
from dialoc.registry import analyses
from dialoc.report.page import Omission, check_replaceable, write_report
from dialoc.results import Run
from dialoc.results.folders import only_writer
from dialoc.results.views import topic_for
from dialoc.running import command, comparing, console, driver, inputs
from dialoc.running.context import release_model
from dialoc.running.planning import plan
from dialoc.running.progress import ProgressRunner
from dialoc.running.study_file import Entry, Study
from dialoc.running.study_steps import Step, narrowed, on_products
from dialoc.running.time_left import TimeLeft

log = logging.getLogger(__name__)
_OWN_FLAGS = {"--out", "--model", "--contrast", "--limit", "--sample", "--overwrite"}
_WORKING_GIB = 1.5  # the libraries, and one batch


def _paths_in(settings: Any) -> set[Path]:
    values = [item for value in astuple(settings) for item in (value if isinstance(value, tuple) else [value])]
    return {Path(value) for value in values if isinstance(value, str | Path)}


def _with_keys(message: str) -> str:
    """An analysis names its own flags. In a study those are keys of its file, unless another command is meant."""
    if "`dialoc " in message:
        return message
    flags = {f"--{field.name.replace('_', '-')}" for each in analyses().values() for field in fields(each.settings)}
    keys = {flag: f"the study file's {flag[2:].replace('-', '_')}" for flag in flags - _OWN_FLAGS}
    return re.sub(r"--[a-z-]+", lambda flag: keys.get(flag[0], flag[0]), message)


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


def _show_plan(steps: Sequence[Step]) -> None:
    rows: list[tuple[Any, ...]] = []
    for step in steps:
        if (job := step.job) is None:
            rows.append((step.name, step.entry.label, "", "", None, step.condition))
            continue
        memory, state = None, "finished"
        if job.source:
            weights = 0 if job.source.remote else job.experiment.weight_copies * job.source.weight_bytes
            memory, state = _WORKING_GIB + weights / 2**30, "to run"
        data = ", ".join(f"{each.name} ({len(each)})" for each in job.experiment.data)
        rows.append((step.name, step.entry.label, data, job.identity.arithmetic, memory, state))
    console.show_table(pd.DataFrame(rows, columns=["model", "analysis", "data (rows)", "dtype", "about GiB", "state"]))


class _Session:
    """What a study has finished, left out and failed at so far."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.finished: dict[str, list[Run]] = {entry.label: [] for entry in study.entries}
        self.failures: dict[str, str] = {}
        self.omissions: list[Omission] = []
        self._failed: set[tuple[str, str | None]] = set()  # an entry's label, and the model or None for all

    def _omit(self, entry: Entry, reason: str) -> None:
        self.omissions.append(Omission(topic_for(entry.experiment, asdict(entry.settings)), reason))

    @contextmanager
    def going_on(self, label: str, entry: Entry | None = None, model: str | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if ranks.count() > 1:  # the other processes would wait for this one for ever
                raise
            message = command.explain(error)
            if message is None:
                console.notices.print_exception()
            message = message and _with_keys(message)
            reason = message or f"{type(error).__name__}: {first_line(error)}"
            self.failures[label] = f"It failed: {reason}"
            log.warning("%s failed: %s", label, reason)
            if entry:
                self._failed.add((entry.label, model))
                self._omit(entry, f"not measured, since {label} failed.")

    def plan(self, entries: Sequence[Entry]) -> list[Step]:
        """Model by model, so that each loads once. Fine-tuning comes last, since it needs the memory."""
        steps = []
        for entry in entries:
            with self.going_on(entry.label, entry):
                analysis, waits = analyses()[entry.experiment], entry.needs or entry.unless
                experiment = None if waits else analysis.prepare(entry.settings)
                for name in entry.settings.contrast if waits else ():
                    inputs.read_contrast(name)  # now, so that all tables have the same content
                for model in dict.fromkeys(entry.settings.model):
                    with self.going_on(f"{entry.label} on {model}", entry, model):
                        job = None
                        if experiment:
                            alone = replace(experiment, settings=replace(experiment.settings, model=(model,)))
                            (job,) = plan(analysis, alone, self.study.out)
                        checkpoint = job.checkpoint if job else locate(model)
                        steps.append(Step(entry, model, checkpoint.name, checkpoint.location, job))
        models = list(dict.fromkeys(step.location for step in steps))
        return sorted(steps, key=lambda step: (models.index(step.location), analyses()[step.entry.experiment].trains))

    def _decided(self, step: Step) -> list[Step]:
        if step.job:
            return [step]
        earlier = [run for runs in self.finished.values() for run in runs if run.model_name == step.name]
        above = takewhile(lambda label: label != step.entry.label, (entry.label for entry in self.study.entries))
        failed = [label for label in above if self._failed & {(label, step.model), (label, None)}]
        entry, reason = narrowed(step, earlier, failed)
        if reason:
            console.out.print(f"\n{step.entry.label}: {reason}")
            self._omit(step.entry, reason)
        elif entry is None:
            console.out.print(f'\n{step.entry.label}: not needed, since "{step.entry.unless}" was found.')
        return self.plan([entry]) if entry else []

    def run(self, steps: Sequence[Step]) -> None:
        time_left = TimeLeft(steps, self.study.efforts)
        try:
            for number, step in enumerate(steps):
                for job in [decided.job for decided in self._decided(step) if decided.job]:
                    start = time.monotonic()
                    if job.source:
                        console.notices.print(
                            f"\nStep {number + 1} of {len(steps)}: {step.label}.{time_left.at(number)}"
                        )
                    with self.going_on(step.label, step.entry, step.model):
                        run = driver.carry_out(job)
                        self.finished.setdefault(step.entry.label, []).append(run)
                        console.show_answers(run)
                        if job.source:
                            time_left.took(number, time.monotonic() - start)
        finally:
            release_model()

    def run_after(self, entry: Entry) -> None:
        made = self.finished[str(entry.after)]
        if not made:
            self.failures[entry.label] = f"It comes after {entry.after}, which failed."
        for run in made:
            label = entry.label if len(made) == 1 else f"{entry.label} after {run.model_name}"
            with self.going_on(label, entry):
                self.run(self.plan([on_products(entry, run, label, self.study.out)]))

    def report(self) -> None:
        study = self.study
        for label, runs in self.finished.items():
            if len(runs) > 1:
                with self.going_on(f"The comparison of {label}"):
                    out = study.out / f"comparison-{label.replace(' ', '-')}"
                    runs.append(comparing.compare_runs(runs, out, overwrite=False, refresh=True))
                    console.show_answers(runs[-1])
        every = [run for runs in self.finished.values() for run in runs]
        options: dict[str, Any] = {"failures": self.failures, "omissions": self.omissions, "audited": study.audited}
        write_report(every, study.out / "report.html", title=study.title, study=study.file, **options)
        console.out.print(f"\nReport: {study.out / 'report.html'}")


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """No other study may use the folder meanwhile. One that is made only for this, and stays empty, is removed."""
    with ExitStack() as stack:
        if ranks.own() == 0:
            for new in [path for path in (*reversed(folder.parents), folder) if not path.exists()]:
                stack.callback(_remove_if_empty, new)
            stack.enter_context(only_writer(folder))
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def run_study(study: Study, *, dry_run: bool) -> None:
    session, ready = _Session(study), []
    check_replaceable(study.out / "report.html")
    for entry in study.entries:
        ranks.use_device(entry.settings.device)
    builds = ranks.from_first(lambda: _needed_builds(study))
    for build in builds:
        console.out.print(f"Build {build.out}")
        if not dry_run:
            with session.going_on(f"Building {build.out}"), work.using(ProgressRunner()):
                ranks.from_first(build.run)
    for entry in study.entries:
        if entry.after:
            if entry.names_contrast or getattr(entry.settings, "corpus", None):  # a mistake must not wait for hours
                with session.going_on(entry.label):
                    analyses()[entry.experiment].prepare(entry.settings)
            console.out.print(f"{entry.label}: after {entry.after}, on the untuned model and on those that it trains")
        elif dry_run and _paths_in(entry.settings) & {build.out for build in builds}:
            console.out.print(f"{entry.label} on {', '.join(entry.settings.model)}: after its contrasts are built")
        else:
            ready.append(entry)
    if steps := session.plan(ready):
        _show_plan(steps)
    if not dry_run:
        session.run(steps)
        for entry in [entry for entry in study.entries if entry.after]:
            session.run_after(entry)
        if ranks.own() == 0:
            session.report()
    if failures := session.failures:
        parts = "One part" if len(failures) == 1 else f"{len(failures)} parts"
        raise DialocError(f"{parts} of the study failed: {', '.join(failures)}.")
