"""What makes two runs the same run."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from dialoc import files
from dialoc.contrasts import Contrast
from dialoc.models.naming import Checkpoint, arithmetic_of
from dialoc.results import Run
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.settings import ModelSettings, Usable


@dataclass(frozen=True)
class Identity:
    """All that a run's results depend on, and nothing else."""

    analysis: str
    method_version: int
    model: str  # a hash of the weights, the configuration and the tokenizer
    arithmetic: str
    data: list[list[str]]  # in order: each data set's name, its hash, and a contrast's languages
    inputs: dict[str, str]  # by role, a hash of each other input
    settings: dict[str, Any]

    @property
    def key(self) -> str:
        return files.digest(asdict(self))


def as_recorded(settings: ModelSettings) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(settings), default=str))


def identity_of(analysis: Analysis, experiment: Experiment, checkpoint: Checkpoint) -> Identity:
    settings, datasets = experiment.settings, []
    for data in experiment.data:
        languages = [data[0].lang_a, data[0].lang_b] if isinstance(data, Contrast) else []
        datasets.append([data.name, data.digest(), *languages])
    left_out = settings.cost_only | settings.by_content | settings.unused()
    left_out |= {name for name in settings.when_given if not getattr(settings, name, None)}
    return Identity(
        analysis.name,
        analysis.method_version,
        checkpoint.digest,
        arithmetic_of(settings.dtype, settings.remote),
        datasets,
        {role: files.digest(content) for role, content in experiment.inputs.items()},
        {name: value for name, value in as_recorded(settings).items() if name not in left_out},
    )


def _same_settings(run: Run, analysis: Analysis, settings: ModelSettings) -> bool:
    """Of a setting that names an input, only whether it was given and how often counts here."""

    def amount(value: Any) -> int:
        return len(value) if isinstance(value, list) else value is not None

    passed_over = settings.cost_only | settings.unused() | {"model", "limit"}
    # Models that were trained by an older default must not be taken over under the new one.
    changed_defaults = analysis.changed_defaults if run.record["finished"] or not analysis.trains else ()
    if analysis.trains and run.record.get("chat_template"):  # it needed no flag then
        passed_over |= {"chat"}
    for name, value in as_recorded(settings).items():
        default = getattr(analysis.settings, name, None)
        default = list(default) if isinstance(default, tuple) else default
        recorded = run.settings.get(name, default)
        if name in passed_over or (name in changed_defaults and value == default):
            continue
        if amount(recorded) != amount(value) or (name not in settings.by_content and recorded != value):
            return False
    return True


def _same_data(run: Run, experiment: Experiment) -> bool:
    if list(run.datasets) != [data.name for data in experiment.data]:
        return False
    # A default limit once counted rows, and so took fewer of them.
    shortened = isinstance(experiment.settings.limit, Usable) and run.settings["limit"] == experiment.settings.limit
    return all(
        (data[: run.settings["limit"]] if shortened else data).digest() == about["sha256"]
        or data.digest() == about["sha256"]
        for data, about in zip(experiment.data, run.datasets.values(), strict=True)
    )


def _same_inputs(run: Run, settings: ModelSettings, identity: Identity) -> bool:
    """An input that is no longer hashed as it was counts as the same if the setting that names it is."""
    given = as_recorded(settings)
    named_alike = {name for name in given.keys() - identity.inputs.keys() if given[name] == run.settings.get(name)}
    return all(digest in identity.inputs.values() or role in named_alike for role, digest in run.other_inputs.items())


def is_older_answer(run: Run, analysis: Analysis, experiment: Experiment, identity: Identity) -> bool:
    """Whether `run` answered the same question with an older version of the method."""
    model = run.record["model"]
    return (
        run.experiment == identity.analysis
        and run.method_version < identity.method_version
        and model["revision"] == identity.model
        and (model["dtype"] == identity.arithmetic or run.settings["dtype"] == experiment.settings.dtype)
        and _same_inputs(run, experiment.settings, identity)
        and _same_data(run, experiment)
        and _same_settings(run, analysis, experiment.settings)
    )
