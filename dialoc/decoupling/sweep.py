"""Training every system of a comparison, and choosing doses on validation data."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from dialoc import work
from dialoc.decoupling.acting import Inspector, acting_table
from dialoc.decoupling.angles import correlations
from dialoc.decoupling.arms import BASELINE, arm_of
from dialoc.decoupling.claims import falls
from dialoc.decoupling.evaluation import Evaluation, Judge
from dialoc.decoupling.progress import Progress, Unaimed
from dialoc.decoupling.systems import Systems, controls_of, families_of
from dialoc.decoupling.tasks import Task
from dialoc.decoupling.training import train_source
from dialoc.errors import DialocError
from dialoc.models import HookedModel
from dialoc.models.naming import locate
from dialoc.models.sources import ModelSource
from dialoc.models.weights import load_weights
from dialoc.results.frames import having

log = logging.getLogger(__name__)


@dataclass
class Sweep:
    """After `run`, `scored` names the systems that may be scored on test data, each trained with every seed."""

    source: ModelSource
    task: Task
    systems: Systems
    seeds: Sequence[int]
    folder_of: Callable[[str, int], Path]  # of a system and a seed
    open_model: Callable[[ModelSource], HookedModel]
    release_model: Callable[[], None]
    every_dose: bool  # whether the doses that were not chosen get all seeds and test scores too
    resampling_seed: int = 0

    runs: dict[tuple[str, int], Progress] = field(default_factory=dict)
    scored: list[str] = field(default_factory=list)
    unaimed: dict[str, str] = field(default_factory=dict)  # the systems that were not trained, with the reason
    _shared: dict[Any, Any] = field(default_factory=dict)
    _inspections: dict[tuple[str, int], tuple[work.Step, work.Step]] = field(default_factory=dict)
    _probes: dict[tuple[str, int], work.Step] = field(default_factory=dict)
    _doses: list[pd.DataFrame] = field(default_factory=list)

    def trained(self, name: str, seed: int) -> ModelSource:
        return replace(self.source, checkpoint=locate(str(self.folder_of(name, seed).absolute() / "model")))

    def _is_given_up(self, name: str) -> bool:
        return name in self.unaimed or any(
            progress.diverged for (system, _), progress in self.runs.items() if system == name
        )

    def _family_of(self, name: str) -> list[str]:
        """With its other doses, which have the same first probe."""
        return next((family for family in families_of(self.systems) if name in family), [name])

    def _train(self, name: str, seeds: Sequence[int]) -> None:
        is_swept = name != BASELINE.name and any(len(family) > 1 for family in families_of(self.systems))
        for seed in seeds:
            if (name, seed) in self.runs or self._is_given_up(name):
                continue
            self.release_model()
            recipe, folder = replace(self.systems[name], seed=seed), self.folder_of(name, seed)
            try:
                progress = train_source(self.source, self.task, recipe, folder, self._shared, may_diverge=is_swept)
            except Unaimed as error:
                if BASELINE.name not in self.systems:  # there would be nothing to report
                    raise
                log.warning("%s", error)
                self.unaimed |= dict.fromkeys(self._family_of(name), error.reason)
                return
            if progress.diverged:
                log.warning("%s diverged with seed %d: %s. The other doses go on.", name, seed, progress.diverged)
            self.runs[name, seed] = progress

    def _inspect(self, name: str, seed: int) -> tuple[work.Step, work.Step] | None:
        """The measures of a system's model and of the baseline's, both with the system's loss and aim."""
        recipe = replace(self.systems[name], seed=seed)
        aim = self.runs[name, seed].kept_aim(recipe.refresh_every)
        if aim is None or BASELINE.name not in self.systems:
            return None

        def measure(measured: str, baseline: work.Step | None = None) -> work.Step:
            def compute(_: str) -> work.Step:
                self.release_model()
                inspector = Inspector(load_weights(source), self.source.tokenizer(), self.task, recipe)
                if (measured, seed) not in self._probes:
                    self._probes[measured, seed] = inspector.fresh_probe()
                return inspector.penalties(aim, baseline) | self._probes[measured, seed]

            source = self.trained(measured, seed)
            (step,) = work.steps("Measuring the penalty", [name], compute, key=[seed, measured, source.revision])
            return step

        if (name, seed) not in self._inspections:
            baseline = measure(BASELINE.name)
            self._inspections[name, seed] = measure(name, baseline), baseline
        return self._inspections[name, seed]

    def _acting(self, name: str, seeds: Sequence[int]) -> pd.DataFrame:
        inspections = [measures for seed in seeds if (measures := self._inspect(name, seed))]
        if len(inspections) < len(seeds):
            return pd.DataFrame()
        return acting_table(self.task, *zip(*inspections, strict=True)).assign(system=name)  # type: ignore[arg-type]

    def _dose_labels(self, name: str) -> dict[str, Any]:
        seed, recipe = self.seeds[0], self.systems[name]
        labels = {"system": name, "arm": arm_of(recipe.arm).name, "seed": seed}
        return labels | {"penalty_share": recipe.share, "penalty_weight": self.runs[name, seed].penalty_weight}

    def _on_validation(self, name: str, doses: int) -> pd.DataFrame:
        """A row of `doses.csv` for each direction. All of it is from the first seed."""
        seed = self.seeds[0]
        self._train(name, [seed])
        if name in self.unaimed:
            return pd.DataFrame()
        progress, labels = self.runs[name, seed], self._dose_labels(name)
        if progress.diverged:
            return pd.DataFrame([labels])
        judge = Judge(replace(self.task, test=self.task.validation), self.resampling_seed)
        source = self.trained(name, seed)
        scores = judge.translating(partial(self.open_model, source), key=["validation", source.revision]).scores
        labels["validation_loss"] = progress.kept["validation_loss"]
        acting = pd.DataFrame() if name == BASELINE.name else self._acting(name, [seed])
        if len(acting):
            ratios = acting.set_index("measure")["value"]
            labels |= {"penalty_ratio": ratios["all"], "sentences_ratio": ratios.get("sentences", math.nan)}
            labels["acts"] = {True: "yes", False: "no", None: ""}[falls(acting, doses)]
        return pd.DataFrame(
            [labels | row for row in scores[["source", "target", "chrf", "low", "high"]].to_dict("records")]
        )

    def _choose(self, family: Sequence[str]) -> list[str]:
        """The dose with the best chrF++ among those whose penalty acts, or among all if none does."""
        table = pd.concat([self._on_validation(name, len(family)) for name in family], ignore_index=True)
        if table.empty:
            return []
        table = having(table, ["acts", "chrf"])
        ranking = (
            table.assign(acts=table["acts"].eq("yes"))
            .groupby("system", sort=False)
            .agg({"acts": "all", "chrf": "mean"})
        )
        chosen = []
        for name in ranking.sort_values(["acts", "chrf"], ascending=False, kind="stable").index:
            self._train(name, self.seeds)
            if not self._is_given_up(name):
                chosen = [name]
                break
        self._doses.append(table.assign(chosen=table["system"].isin(chosen), doses=len(family)))
        return chosen

    def run(self) -> None:
        families, baseline = families_of(self.systems), [BASELINE.name] * (BASELINE.name in self.systems)
        for name in baseline:
            self._train(name, self.seeds[:1])
            if any(len(family) > 1 for family in families):
                self._doses.append(self._on_validation(name, 1).assign(chosen=False, doses=1))
        wanted = set(baseline)
        for family in families:
            for name in self._choose(family) if len(family) > 1 else family:
                wanted |= {name, *controls_of(self.systems, name)}
        names = [name for name in self.systems if self.every_dose or name in wanted]
        for name in [name for family in [baseline, *families] for name in family if name in names]:
            self._train(name, self.seeds)
        aimed = [name for family in families for name in family if name not in self.unaimed]
        needed = {*baseline, *aimed, *(control for name in aimed for control in controls_of(self.systems, name))}
        names = [name for name in names if name in needed]
        for name in names:
            self._train(name, self.seeds)
        self.scored = [name for name in names if not self._is_given_up(name)]
        if not any(name in self.scored for family in [baseline, *families] for name in family):
            raise DialocError("Every dose diverged. Lower them, or --learning-rate, or use --precision float32.")

    def tables(self) -> dict[str, pd.DataFrame]:
        """Those that hold no text of the corpus. An empty one is left out."""
        frames: dict[str, list[pd.DataFrame]] = {"doses": self._doses, "acting": []}
        frames["untrained"] = [pd.DataFrame(list(self.unaimed.items()), columns=["system", "reason"])]
        order = sorted(self.runs, key=lambda run: (self.seeds.index(run[1]), list(self.systems).index(run[0])))
        for table in ("steps", "refreshes", "tracking", "validation"):
            rows = [
                {"system": name, "seed": seed} | row
                for name, seed in order
                for row in getattr(self.runs[name, seed], table)
            ]
            frames[table] = [pd.DataFrame(rows).astype({"seed": "Int64"})] if rows else []
        for family in families_of(self.systems):
            for name in family:
                seeds = [seed for seed in self.seeds if (name, seed) in self.runs]
                if not self._is_given_up(name):
                    frames["acting"].append(self._acting(name, seeds).assign(doses=len(family)))
        tables = {name: pd.concat(parts, ignore_index=True) for name, parts in frames.items() if any(map(len, parts))}
        tables["steps"] = having(tables["steps"], ["gradient_share"]).astype({"gradient_share": float})
        if "tracking" in tables and len(by_variety := correlations(tables["tracking"], tables["refreshes"])):
            tables["correlations"] = by_variety
        if "doses" in tables:
            reasons = {name: progress.diverged for (name, _), progress in self.runs.items() if progress.diverged}
            lost_controls = [self._dose_labels(name) for name in reasons if name not in set(tables["doses"]["system"])]
            doses = pd.concat([tables["doses"], pd.DataFrame(lost_controls)], ignore_index=True)
            doses = doses.astype({"penalty_share": float, "penalty_weight": float, "doses": "Int64"})
            diverged = [reasons.get(name, "") for name in doses["system"]]
            tables["doses"] = doses.assign(chosen=doses["chosen"].eq(True), diverged=diverged)
        return tables

    def on_test(
        self, judge: Judge, also: Callable[[ModelSource, dict[str, Any]], None] = lambda source, labels: None
    ) -> list[tuple[dict[str, Any], Evaluation]]:
        """The translations of every system, with its labels. `also` is called while each model is in memory."""
        models = [(self.source, {"system": "untuned", "arm": "untuned"})]
        models += [(self.trained(name, seed), self._labels(name, seed)) for seed in self.seeds for name in self.scored]
        results = [({"system": "copy", "arm": "copy"}, judge.copying())]
        for source, labels in models:
            results.append((labels, judge.translating(partial(self.open_model, source), key=source.revision)))
            also(source, labels)
        return results

    def _labels(self, name: str, seed: int) -> dict[str, Any]:
        """The columns that describe a run in `scores.csv`."""
        recipe, progress = self.systems[name], self.runs[name, seed]
        arm = arm_of(recipe.arm).name
        return {
            "system": name,
            "arm": arm,
            "seed": seed,
            "penalty_weight": progress.penalty_weight,
            "refresh_every": recipe.refresh_every if arm in ("online", "random") else None,
            "validation_loss": progress.kept["validation_loss"],
            "penalty_share": recipe.share or math.nan,
        }
