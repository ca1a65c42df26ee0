"""What makes runs comparable, and the view of a comparison."""

from collections import Counter
from collections.abc import Mapping, Sequence

import pandas as pd

from dialoc.errors import DialocError
from dialoc.results.runs import Run

# Settings that say where things are or how fast they go. The record holds the model and the data by hash.
INCIDENTAL = frozenset(
    {
        "model",
        "contrast",
        "out",
        "overwrite",
        "device",
        "dtype",
        "batch_tokens",
        "trust_remote_code",
        "no_store",
        "device_map",
        "remote",
        "corpus",
        "corpus_path",
        "scores",
    }
)


def labelled(runs: Sequence[Run]) -> dict[str, Run]:
    """Runs by model name, with the folder added where a model stands twice."""
    kinds = sorted(
        {
            " ".join([run.experiment, *(run.settings[n] for n in ("at", "component") if n in run.settings)])
            for run in runs
        }
    )
    if len(kinds) > 1 or kinds == ["compare"]:
        raise DialocError(f"Compare runs of one experiment. These are: {', '.join(kinds)}.")
    runs = list({run.path.resolve(): run for run in runs}.values())
    names = Counter(run.model_name for run in runs)
    folders = Counter(run.path.name for run in runs)
    return {
        run.model_name
        if names[run.model_name] == 1
        else f"{run.model_name} [{run.path.name if folders[run.path.name] == 1 else run.path}]": run
        for run in runs
    }


def differences(runs: Mapping[str, Run]) -> list[str]:
    """Every way, the model aside, in which the runs were not alike."""

    def traits(run: Run) -> dict[str, object]:
        settings = {name: value for name, value in run.settings.items() if name not in INCIDENTAL}
        return {
            **{f"setting {name}": value for name, value in settings.items()},
            **{f"data {name}": f"{d['rows']} rows, hash {d['sha256'][:8]}" for name, d in run.record["data"].items()},
            **{f"skipped pairs of {name}": sorted(ids) for name, ids in run.record["skipped"].items() if ids},
            "dtype": run.record["model"]["dtype"],
        }

    by_run = {label: traits(run) for label, run in runs.items()}
    flags = []
    for trait in dict.fromkeys(name for own in by_run.values() for name in own):
        values = {label: str(own.get(trait, "none")) for label, own in by_run.items()}
        if len(set(values.values())) > 1:
            flags.append(f"The runs differ in {trait}: " + "; ".join(f"{k}: {v:.80}" for k, v in values.items()) + ".")
    return flags


def summary(run: Run) -> pd.DataFrame:
    return run.table("summary")


def findings(run: Run) -> list[str]:
    return run.record["differences"] or ["The runs used the same data and settings."]
