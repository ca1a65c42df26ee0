"""What every experiment does around its analysis: check, find the run folder, load the model, record."""

import json
import logging
import platform
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dialoc import files, ranks, work
from dialoc.results import runs
from dialoc.results.compare import INCIDENTAL
from dialoc.results.runs import Run
from dialoc.results.views import view_of
from dialoc.running import comparing, console
from dialoc.running.analysis import Experiment
from dialoc.running.context import Context, release_model
from dialoc.running.progress import ProgressRunner

if TYPE_CHECKING:
    from dialoc.models.sources import ModelSource

_LIBRARIES = ("dialoc", "torch", "transformers", "transformer-lens", "nnsight", "numpy", "scikit-learn")


@dataclass(frozen=True)
class Job:
    """One experiment on one model."""

    experiment: Experiment
    model: str  # as the user named it
    source: "ModelSource"
    path: Path
    key: str
    finished: Run | None


def plan(experiment: Experiment, root: Path = Path("runs")) -> list[Job]:
    """A job for each model. All that can be refused without weights is refused here."""
    from dialoc.models.sources import resolve

    settings, jobs = experiment.settings, []
    ranks.use_device(settings.device)
    options = settings.pick("device", "dtype", "trust_remote_code", "device_map", "remote")
    sources = [resolve(name, **options) for name in dict.fromkeys(settings.model)]
    decisive = {name: value for name, value in asdict(settings).items() if name not in INCIDENTAL}
    hashes = [[name, data["sha256"]] for name, data in experiment.data.items()]
    decisive["contrasts"] = len(getattr(settings, "contrast", ()))  # the rest of the data has other roles
    for name, source in zip(dict.fromkeys(settings.model), sources, strict=True):
        experiment.check(Context(settings, source))
        key = files.digest([experiment.name, decisive, hashes, source.revision, source.dtype])
        if settings.out is None:
            path = Path(root, source.name, f"{experiment.name}-{key[:8]}")
        elif len(sources) == 1:
            path = settings.out
        else:
            unique = sum(other.name == source.name for other in sources) == 1
            path = settings.out / (source.name if unique else f"{source.name}-{key[:8]}")
        jobs.append(
            Job(experiment, name, source, path, key, runs.finished_run(path, key, overwrite=settings.overwrite))
        )
    return jobs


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


def _command(job: Job) -> str:
    """The shell command that repeats the run."""
    settings, words = job.experiment.settings, ["dialoc", job.experiment.name]
    values = asdict(settings) | {"model": job.model, "dtype": job.source.dtype}
    for own in fields(settings):
        value = values[own.name]
        if value != own.default and own.name not in ("out", "overwrite"):
            words.append(f"--{own.name.replace('_', '-')}")
            words += [] if value is True else map(str, value if isinstance(value, tuple) else [value])
    return shlex.join(words)


def _new_record(job: Job) -> dict[str, Any]:
    source = job.source
    model = {"name": source.name, "id": source.location, "revision": source.revision, "dtype": source.dtype}
    return {
        "experiment": job.experiment.name,
        "key": job.key,
        "command": _command(job),
        "settings": json.loads(json.dumps(asdict(job.experiment.settings), default=str)),
        "model": model | {"device": source.device, "n_layers": source.n_layers},
        "data": dict(job.experiment.data),
        "versions": {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
        "timings": {},
        "skipped": {},
        "warnings": [],
    }


def carry_out(job: Job) -> Run:
    """Under a launcher, every process runs the analysis and shares its steps; the first one writes."""
    import torch

    def analyse(run: Run) -> None:
        context = Context(job.experiment.settings, job.source)
        context.run = run
        with work.using(ProgressRunner(run.partial)), torch.no_grad():
            job.experiment.analyse(context)
        ranks.wait()

    # Looked up anew: a study may list one run twice.
    if finished := runs.finished_run(job.path, job.key, overwrite=job.experiment.settings.overwrite):
        console.notices.print(f"{job.path} is already finished.")
        return finished
    ranks.wait()  # until all have looked at the folder
    if ranks.own():
        analyse(runs.Follower(*ranks.gathered(None)[0]))  # type: ignore[misc]
        ranks.wait()
        return runs.load_run(job.path)
    with runs.writing(job.path, _new_record(job)) as run, _recording_warnings(run):
        start = time.perf_counter()
        ranks.gathered((run.path, run.record))
        analyse(run)
        run.record["timings"]["seconds_since_last_start"] = round(time.perf_counter() - start, 1)
        view = view_of(run)
        view.draw(run)
        run.record["headline"] = json.loads(view.summary(run).to_json(orient="records"))
        run.record["findings"] = view.findings(run)
    ranks.wait()
    return run


def run_experiment(experiment: Experiment) -> list[Run]:
    finished = []
    try:
        for job in plan(experiment):
            finished.append(carry_out(job))
            comparing.show(finished[-1])
    finally:
        release_model()
    if len(finished) > 1 and ranks.own() == 0:
        out = experiment.settings.out and experiment.settings.out / "comparison"
        comparing.show(comparing.compare_runs(finished, out, overwrite=True))
    return finished
