"""What makes runs comparable."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from dialoc.errors import DialocError, check_choice
from dialoc.protocols import protocol_of
from dialoc.registry import analyses
from dialoc.results import model_differences
from dialoc.results.findings import Finding, finding
from dialoc.results.runs import Run
from dialoc.results.views import variant_of, view_of
from dialoc.stats import Estimate

METHOD_VERSION = 4
_SKIPPED = "skipped pairs of"


def labelled(runs: Sequence[Run]) -> dict[str, Run]:
    """Runs by model name, with the folder added where a model stands twice."""
    kinds = sorted({" ".join([run.experiment, *variant_of(run).values()]) for run in runs})
    if len(kinds) > 1 or kinds == ["compare"]:
        raise DialocError(f"Compare runs of one experiment. These are: {', '.join(kinds)}.")
    check_choice("kind of run", runs[0].experiment, analyses())
    runs = list({run.path.resolve(): run for run in runs}.values())
    names = Counter(run.model_name for run in runs)
    folders = Counter(run.path.name for run in runs)

    def label(run: Run) -> str:
        folder = run.path.name if folders[run.path.name] == 1 else run.path
        return run.model_name if names[run.model_name] == 1 else f"{run.model_name} [{folder}]"

    return {label(run): run for run in runs}


def conditions(run: Run) -> dict[str, object]:
    """All that can change a run's numbers, apart from its model and its data."""
    kind = analyses()[run.experiment].settings
    # The limit is told too, since it explains a difference in the data.
    untold = (kind.cost_only | kind.by_content) - {"limit"}
    untold |= {name for name in kind.when_given if not run.settings.get(name)}
    return {
        **{f"setting {name}": value for name, value in run.settings.items() if name not in untold},
        **{f"input {role}": f"hash {digest[:8]}" for role, digest in run.other_inputs.items()},
        "dtype": run.record["model"]["dtype"],
        "the version of the method": run.method_version,
    }


def _traits(run: Run) -> dict[str, object]:
    return {
        **conditions(run),
        **{f"data {name}": f"{data['rows']} rows, hash {data['sha256'][:8]}" for name, data in run.datasets.items()},
        **{f"{_SKIPPED} {name}": sorted(ids) for name, ids in run.record["skipped"].items() if ids},
    }


def _first_tokens(runs: Mapping[str, Run]) -> Iterator[str]:
    by_start: dict[bool | None, list[str]] = {True: [], False: [], None: []}
    for label, run in runs.items():
        if view_of(run).pools and protocol_of(run.settings["protocol"]).trims_means and not run.settings.get("chat"):
            by_start[run.record["model"].get("adds_bos")].append(label)
    if by_start[True] and by_start[False]:
        yield (
            "The runs differ in what a sentence's mean leaves out. It drops the first token, which is a BOS token in "
            f"{', '.join(by_start[True])} but the start of the text in {', '.join(by_start[False])}."
        )


def _unlike_traits(runs: Mapping[str, Run]) -> dict[str, dict[str, str]]:
    by_run = {label: _traits(run) for label, run in runs.items()}
    traits = dict.fromkeys(name for of_run in by_run.values() for name in of_run)
    values = {trait: {label: str(of_run.get(trait, "none")) for label, of_run in by_run.items()} for trait in traits}
    return {trait: by_label for trait, by_label in values.items() if len(set(by_label.values())) > 1}


def differences(runs: Mapping[str, Run]) -> list[str]:
    """Every way, the model aside, in which the runs were not alike."""
    flags = []
    for trait, values in _unlike_traits(runs).items():
        listed = "; ".join(f"{label}: {value:.80}" for label, value in values.items())
        flags.append(f"The runs differ in {trait}: {listed}.")
    return [*flags, *_first_tokens(runs)]


def findings(runs: Mapping[str, Run]) -> Iterator[Finding]:
    """What was not alike comes first. Each model's tokenizer may skip other pairs, which is no bar to a test."""
    flags = differences(runs)
    for flag in flags:
        yield finding("", "conditions differ", "{flag}", Estimate(), flag=flag)
    if len(runs) < 2:
        yield model_differences.untested("", "there is only one run")
    elif any(not trait.startswith(_SKIPPED) for trait in _unlike_traits(runs)):
        yield model_differences.untested("", "the runs differ in more than the model")
    elif any(run.method_version < analyses()[run.experiment].method_version for run in runs.values()):
        yield model_differences.untested("", "the runs were made with an older version of the method")
    else:
        yield from view_of(next(iter(runs.values()))).differences(runs)
