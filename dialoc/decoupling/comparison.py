"""Arms against their controls, from Python."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes

from dialoc.decoupling.arms import BASELINE, Arm, arm_of, control_of
from dialoc.decoupling.evaluation import Judge, stacked
from dialoc.decoupling.precision import precision_for
from dialoc.decoupling.recipe import Recipe
from dialoc.decoupling.score_claims import arm_findings
from dialoc.decoupling.score_view import draw_scores
from dialoc.decoupling.sweep import Sweep
from dialoc.decoupling.systems import comparisons, systems_of
from dialoc.decoupling.tasks import Task
from dialoc.decoupling.training import claim_folder
from dialoc.errors import DialocError
from dialoc.models import HookedModel
from dialoc.models.loading import open_source
from dialoc.models.pairs import MAX_TOKENS
from dialoc.models.sources import ModelSource, resolve
from dialoc.results import Finding, Result


@dataclass(frozen=True)
class ArmComparison(Result):
    tables: dict[str, pd.DataFrame]  # those of `dialoc decoupling`, by name, but for `distances`
    models: dict[tuple[str, int], Path]  # by system and seed, the folder of each model that was scored

    def to_frame(self) -> pd.DataFrame:
        return self.tables["scores"]

    def _draw(self, axes: Axes) -> None:
        draw_scores(axes, self.tables["scores"])

    def _findings(self) -> Iterable[Finding]:
        return arm_findings(self.tables)


class _OneModel:
    """Keeps the last model that was opened, and no other."""

    def __init__(self) -> None:
        self._held: dict[str, HookedModel] = {}
        self.release = self._held.clear

    def open(self, source: ModelSource) -> HookedModel:
        if source.revision not in self._held:
            self.release()
            self._held[source.revision] = open_source(source, "lens", None)
        return self._held[source.revision]


def compare_arms(
    model: str | Path,
    task: Task,
    arms: Sequence[Arm | str],
    recipe: Recipe,
    folder: str | Path,
    *,
    shares: Sequence[float] = (),
    seeds: Sequence[int] = (0, 1, 2),
    device: str = "auto",
) -> ArmComparison:
    """Trains each arm, its control and the baseline, and says whether the arm's penalty acts and whether it helps.

    The same call resumes. It trains nothing twice, but it scores the models anew.

    Args:
        model: An alias, a hub id or a folder.
        task: The splits and the directions, from `Task.of`.
        arms: Your own, or the names of dialoc's.
        recipe: The training settings. Its arm and seed are not used.
        folder: Where to keep the runs.
        shares: Doses, in place of the recipe's. One is chosen on validation data, and only that one is tested.
        seeds: Each arm is trained once with each. The first also serves to choose the dose.
        device: "auto" takes a GPU if there is one.
    """
    if not len(arms) or not len(seeds):
        raise DialocError("A comparison needs at least one arm and one seed.")
    source, folder, seeds = resolve(str(model), device=device), Path(folder), list(dict.fromkeys(map(int, seeds)))
    task, _ = task.suited_to(source, MAX_TOKENS)
    controls = [control for arm in arms if (control := control_of(arm_of(arm)))]
    asked = systems_of(recipe, [BASELINE, *arms, *controls], shares=list(map(float, shares)))
    precision = precision_for(folder, recipe.precision, source)
    systems = {name: replace(its_recipe, precision=precision) for name, its_recipe in asked.items()}

    @cache
    def folder_of(name: str, seed: int) -> Path:
        claim_folder(source, task, replace(asked[name], seed=seed), folder / name / f"seed-{seed}")
        return folder / name / f"seed-{seed}"

    memory, judge = _OneModel(), Judge(task)
    sweep = Sweep(source, task, systems, seeds, folder_of, memory.open, memory.release, every_dose=False)
    sweep.run()
    scores, outputs = stacked(sweep.on_test(judge))
    tests = judge.compare(outputs, comparisons({name: systems[name] for name in sweep.scored}))
    models = {run: folder_of(*run) / "model" for run in product(sweep.scored, seeds)}
    return ArmComparison({"scores": scores, "tests": tests, "outputs": outputs, **sweep.tables()}, models)
