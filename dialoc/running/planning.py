"""From an experiment to a job for each model: its identity, its folder, and whether it is finished."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from dialoc import ranks
from dialoc.models.naming import Checkpoint, locate
from dialoc.results import Run, folders
from dialoc.results.opening import check_headline
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.context import Context
from dialoc.running.identity import Identity, identity_of, is_older_answer
from dialoc.running.settings import First, Usable
from dialoc.running.shell import flag_with

if TYPE_CHECKING:
    from dialoc.models.sources import ModelSource


@dataclass(frozen=True)
class Job:
    """One experiment on one model."""

    analysis: Analysis
    experiment: Experiment
    model: str  # as the user named it
    checkpoint: Checkpoint
    identity: Identity
    path: Path
    source: "ModelSource | None" = None  # None if the run was finished when it was planned

    @property
    def command(self) -> str:
        """The shell command that repeats the run."""
        settings = replace(self.experiment.settings, model=(self.model,), out=None, overwrite=False)
        words = ["dialoc", self.analysis.name]
        for field in fields(settings):
            value, flag = getattr(settings, field.name), field.name.replace("_", "-")
            # A limit that was typed counts rows, even where it is the default's number.
            if isinstance(value, Usable) or (value == field.default and not isinstance(field.default, Usable)):
                continue
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                words += flag_with(flag, *(value if isinstance(value, tuple) else [value]))
        return shlex.join(words)

    def is_answered_by(self, run: Run) -> bool:
        if run.record["key"] == self.identity.key:
            return True
        # What an unfinished run has trained is taken over, so its arithmetic must be this one's.
        usable = run.record["finished"] or run.record["model"].get("dtype") == self.identity.arithmetic
        return usable and any(is_older_answer(run, self.analysis, *each) for each in self._as_once_understood(run))

    def _as_once_understood(self, run: Run) -> Iterator[tuple[Experiment, Identity]]:
        yield self.experiment, self.identity
        settings = self.experiment.settings
        if isinstance(settings.limit, Usable) and run.method_version < self.analysis.method_version:
            first = self.analysis.prepare(replace(settings, limit=First(settings.limit)))  # what a default limit took
            yield first, identity_of(self.analysis, first, self.checkpoint)

    def finished_run(self) -> Run | None:
        overwrite = self.experiment.settings.overwrite
        run = folders.earlier_run(self.path, self.is_answered_by, self.command, overwrite=overwrite)
        if run is None or not run.record["finished"]:
            return None
        check_headline(run, self.command)
        return run

    def checked(self) -> "Job":
        """With its model's source. All that can be refused without the weights is refused here."""
        from dialoc.models.sources import resolve  # this imports torch, which a finished run does not need

        settings = self.experiment.settings
        source = resolve(
            self.checkpoint, **settings.pick("device", "dtype", "trust_remote_code", "device_map", "remote")
        )
        context = Context(settings, source)
        if context.chats:
            context.encoder()  # a model may have no template
        self.experiment.check(context)
        return replace(self, source=source)


def plan(analysis: Analysis, experiment: Experiment, root: Path = Path("runs")) -> list[Job]:
    settings, jobs = experiment.settings, []
    ranks.use_device(settings.device)
    checkpoints = {model: locate(model) for model in settings.model}
    names = [checkpoint.name for checkpoint in checkpoints.values()]
    for model, checkpoint in checkpoints.items():
        identity = identity_of(analysis, experiment, checkpoint)
        if settings.out is None:
            path = Path(root, checkpoint.name, f"{analysis.name}-{identity.key[:8]}")
        elif len(checkpoints) == 1:
            path = settings.out
        elif names.count(checkpoint.name) == 1:
            path = settings.out / checkpoint.name
        else:
            path = settings.out / f"{checkpoint.name}-{identity.key[:8]}"
        job = Job(analysis, experiment, model, checkpoint, identity, path)
        jobs.append(job if job.finished_run() else job.checked())
    return jobs
