"""A circuit: its tables, and how it is kept in a run folder."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from torch import Tensor

from dialoc.circuits import stored
from dialoc.circuits.claims import circuit_findings
from dialoc.circuits.components import Components
from dialoc.circuits.view import draw_faithfulness
from dialoc.errors import DialocError, check_choice, check_positive
from dialoc.results import Finding, Result, Run
from dialoc.signature import Signature

_MEANS = "means.safetensors"
_TABLES = ("components", "faithfulness", "shared", "cases", "preferences", "attention", "examples", "neurons")


@dataclass(frozen=True, eq=False)
class Circuit(Result):
    """If there is no clear effect to explain, all tables but `cases` and `preferences` are empty."""

    contrast: str
    components: pd.DataFrame  # component, layer, index, estimate, exact, direct: each kind in order of rank
    faithfulness: pd.DataFrame  # component, size, recovered, low, high, random, ablated, reverse_recovered
    shared: pd.DataFrame  # ranked_on, and the same for that other contrast's sets
    cases: pd.DataFrame  # pair_id, unit, held_out, m_a, m_b, rescaled
    preferences: pd.DataFrame  # one row: the shift and its test
    attention: pd.DataFrame  # layer, index, to_differing, to_others, other_heads
    examples: pd.DataFrame  # layer, index, example, position, token, differs, attention
    neurons: pd.DataFrame  # layer, index, kind ("fires" or "promotes"), token, value
    about: dict[str, Any]  # at, names, passed_over, skipped, several_tokens, model
    means: dict[str, Tensor] = field(repr=False)

    @property
    def origin(self) -> Signature:
        return Signature(**self.about["model"])

    def to_frame(self) -> pd.DataFrame:
        return self.by_contrast("components")

    def _ranked(self, component: str | None) -> pd.DataFrame:
        if self.components.empty:
            raise DialocError(
                f"{self.contrast} has no circuit, as there is no clear effect to explain. See its findings."
            )
        kinds = self.components["component"].unique().tolist()
        check_choice("component of this circuit", component or kinds[0], kinds)
        return self.components[self.components["component"] == (component or kinds[0])]

    def _chosen(self, ranked: pd.DataFrame, count: int, order: Any) -> Components:
        check_positive(count=count)
        if count > len(ranked):
            raise DialocError(f"There are only {len(ranked)} of these components, and not {count}.")
        members = ranked[["layer", "index"]].to_numpy()[order][:count]
        return Components(ranked["component"].iloc[0], list(map(tuple, members.tolist())), self.means, self.origin)

    def top(self, count: int, component: str | None = None) -> Components:
        """The first `count` of the ranking.

        Args:
            count: How many.
            component: "head" or "neuron". By default the heads, if they were searched.
        """
        return self._chosen(self._ranked(component), count, slice(None))

    def random(self, count: int, component: str | None = None, *, seed: int = 0) -> Components:
        """The control for `top`: as many, drawn from all at random.

        Args:
            count: How many.
            component: "head" or "neuron". By default the heads, if they were searched.
            seed: Chooses them.
        """
        in_place = self._ranked(component).sort_values(["layer", "index"])
        return self._chosen(in_place, count, np.random.default_rng(seed).permutation(len(in_place)))

    def _draw(self, axes: Axes) -> None:
        first = self.faithfulness["component"].head(1)
        draw_faithfulness(axes, self.faithfulness[self.faithfulness["component"].isin(first)])

    def _findings(self) -> Iterable[Finding]:
        return circuit_findings(self.by_contrast, {self.contrast: self.about})


def write(run: Run, circuits: Sequence[Circuit]) -> None:
    run.record["circuits"] = {each.contrast: each.about for each in circuits}
    run.record["skipped"] = {each.contrast: each.about["skipped"] for each in circuits}
    run.write_results(circuits, *_TABLES)
    stored.write_tensors(run, _MEANS, [each.means for each in circuits])


def load(path: str | Path, contrast: str | None = None) -> Circuit:
    """Opens a circuit from the run folder of `dialoc circuit`.

    Args:
        path: The folder.
        contrast: The contrast's name, if the run has several.
    """
    run, name = stored.open_run(path, "circuit", contrast)
    tables, means = stored.tables_of(run, name, _TABLES), stored.tensors_of(run, name, _MEANS)
    return Circuit(name, **tables, about=run.record["circuits"][name], means=means)
