"""The result of comparing remedies, and how it is kept in a run folder."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from dialoc.circuits import stored
from dialoc.results import Finding, Result, Run
from dialoc.results.sides import Sides
from dialoc.signature import Signature
from dialoc.steering import exports
from dialoc.steering.cards import Measured
from dialoc.steering.ladder import labels_of
from dialoc.steering.remedy import Remedy
from dialoc.steering.remedy_claims import remedy_findings
from dialoc.steering.remedy_view import draw_gains

_TENSORS = "remedies.safetensors"
_TABLES = ("tests", "choices", "replies", "changes")  # beside the main one
_FIELDS = ("strength", "variant", "layers", "texts")


@dataclass(frozen=True, eq=False)
class Remedies(Result):
    contrast: str
    table: pd.DataFrame  # remedy, layers, strength, rate, low, high, control_rate, bits_ratio, chosen
    tests: pd.DataFrame  # the unchanged model, and each remedy at its chosen strength: its test and its side effects
    choices: pd.DataFrame  # for the same, each held-out choice of new words
    replies: pd.DataFrame
    changes: pd.DataFrame  # word, before, after, p: what else changed in the replies
    chosen: Mapping[str, Remedy]  # by kind. Of the LoRAs, the best
    about: dict[str, Any]

    def _draw(self, axes: Axes) -> None:
        draw_gains(axes, self.table, self.tests, Sides(*self.about["sides"]).b)

    def _findings(self) -> Iterable[Finding]:
        return remedy_findings(self.by_contrast, {self.contrast: Sides(*self.about["sides"])})

    def export(self, folder: str | Path, *, trust_remote_code: bool = False) -> list[Path]:
        """Writes each chosen remedy to `folder/KIND`, for use without dialoc. Nothing is ever replaced.

        Args:
            folder: It is made if need be.
            trust_remote_code: Allows the model to run code of its own, as it is opened again.
        """
        recommendation, *findings = self._findings()
        labels = self.tests[["remedy", "layers"]][1:].to_dict("records")
        measured = [
            Measured(remedy, findings[labels.index(labels_of(remedy))], recommendation, self.about)
            for remedy in self.chosen.values()
        ]
        return exports.export(measured, Path(folder).expanduser(), trust_remote_code)


def write(run: Run, results: Sequence[Remedies]) -> None:
    run.record["skipped"] = {result.contrast: result.about["skipped"] for result in results}
    run.record["remedies"], tensors = {}, []
    for result in results:
        chosen = {kind: {name: getattr(each, name) for name in _FIELDS} for kind, each in result.chosen.items()}
        run.record["remedies"][result.contrast] = result.about | {"chosen": chosen}
        by_kind = {kind: remedy.tensors for kind, remedy in result.chosen.items()}
        tensors.append({f"{kind}/{name}": each[name] for kind, each in by_kind.items() for name in each})
    run.write_table("remedies", *(result.to_frame() for result in results))
    run.write_results(results, *_TABLES)
    stored.write_tensors(run, _TENSORS, tensors)


def load(path: str | Path, contrast: str | None = None) -> Remedies:
    """Opens the result in the run folder of `dialoc remedies`.

    Args:
        path: The folder.
        contrast: The contrast's name, if the run has several.
    """
    run, name = stored.open_run(path, "remedies", contrast)
    about, tensors, chosen = dict(run.record["remedies"][name]), stored.tensors_of(run, name, _TENSORS), {}
    for kind, fields in about.pop("chosen").items():
        its_tensors = {key.partition("/")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{kind}/")}
        chosen[kind] = Remedy(kind, **fields, tensors=its_tensors, origin=Signature(**about["model"]))
    tables = stored.tables_of(run, name, ["remedies", *_TABLES])
    return Remedies(name, tables.pop("remedies"), **tables, chosen=chosen, about=about)
