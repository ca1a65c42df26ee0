"""What every experiment does around its analysis: open the run folder, record, draw and show."""

import logging
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from dialoc import fast_paths, ranks, work
from dialoc.results import Run, folders, runs
from dialoc.results.findings import findings_table
from dialoc.results.views import view_of
from dialoc.running import comparing, console
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.context import Context, release_model
from dialoc.running.identity import as_recorded
from dialoc.running.inputs import TAKEN, described
from dialoc.running.planning import Job, plan
from dialoc.running.progress import ProgressRunner

log = logging.getLogger(__name__)
_LIBRARIES = ("dialoc", "torch", "transformers", "transformer-lens", "nnsight", "numpy", "scikit-learn")


@contextmanager
def _recording_warnings(run: Run) -> Iterator[None]:
    class Recorder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.getMessage() not in run.record["warnings"]:
                run.record["warnings"].append(record.getMessage())

    logger, recorder = logging.getLogger("dialoc"), Recorder(logging.WARNING)
    logger.addHandler(recorder)
    try:
        yield
    finally:
        logger.removeHandler(recorder)


def _new_record(job: Job, context: Context) -> dict[str, Any]:
    source = context.source
    model = {"name": source.name, "id": source.location, "revision": source.revision, "dtype": source.dtype}
    return {
        "experiment": job.analysis.name,
        "key": job.identity.key,
        "identity": asdict(job.identity),
        "command": job.command,
        "settings": as_recorded(job.experiment.settings),
        "model": model | {"device": source.device, "n_layers": source.n_layers},
        "data": {data.name: described(data) for data in job.experiment.data},
        "versions": {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
        "timings": {},
        "skipped": {},
        "warnings": [],
        "paths": [],
    }


def _analyse(job: Job, context: Context, run: Run) -> None:
    import torch

    context.run = run
    runner = ProgressRunner(run.partial, job.identity.key)
    with work.using(runner), fast_paths.recording(run.record["paths"]), torch.no_grad():
        job.experiment.analyse(context)
    ranks.wait()


def _present(run: Run) -> None:
    view = view_of(run)
    findings = findings_table(view.findings(run))
    run.write_table("findings", findings)
    view.draw(run)
    run.set_headline(view.summary(run))
    run.record["findings"] = findings["sentence"].tolist()


def _finished(job: Job) -> Run:
    """Under a launcher, every process runs the analysis and takes some of its steps; the first one writes."""
    # Looked up anew: a study may list one run twice.
    if finished := job.finished_run():
        console.say_finished(finished, job.identity.key, job.command)
        return finished
    source: Any = job.source or job.checked().source
    context = Context(job.experiment.settings, source)
    ranks.wait()  # until all have looked at the folder
    if ranks.own():
        _analyse(job, context, runs.Follower(*ranks.gathered(None)[0]))  # type: ignore[misc]
        ranks.wait()
        return runs.load_run(job.path)
    with folders.writing(job.path, _new_record(job, context), job.is_answered_by) as run, _recording_warnings(run):
        start = time.perf_counter()
        for name, about in run.datasets.items():
            if about[TAKEN]:
                log.info("%s: %s.", name, about[TAKEN])
        ranks.gathered((run.path, run.record))
        _analyse(job, context, run)
        run.record["timings"]["seconds_since_last_start"] = round(time.perf_counter() - start, 1)
        _present(run)
    ranks.wait()
    return run


def carry_out(job: Job) -> Run:
    run = _finished(job)
    ranks.from_first(lambda: job.experiment.afterwards(run))
    return run


def run_experiment(analysis: Analysis, experiment: Experiment) -> list[Run]:
    finished, settings = [], experiment.settings
    try:
        for job in plan(analysis, experiment):
            finished.append(carry_out(job))
            console.show_run(finished[-1])
    finally:
        release_model()
    if len(finished) > 1 and ranks.own() == 0:
        out = settings.out and settings.out / "comparison"
        console.show_run(comparing.compare_runs(finished, out, overwrite=settings.overwrite, refresh=True))
    return finished
