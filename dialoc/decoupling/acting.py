"""Did the penalty act? An arm's loss on validation pairs, in the model that paid it and in the baseline's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dialoc import work
from dialoc.contrasts.units import units_of
from dialoc.decoupling.arms import Aim
from dialoc.decoupling.claims import PROBE
from dialoc.decoupling.monitor import VALIDATION_BATCH
from dialoc.decoupling.objective import Objective, probed_points
from dialoc.decoupling.packing import ExampleBatch, Scorer
from dialoc.decoupling.probing import Prober
from dialoc.decoupling.recipe import Recipe
from dialoc.decoupling.tasks import Task
from dialoc.inference import Units

MOST_PAIRS = 200


class Inspector:
    """Measures one plain Hugging Face model. Each measure has a sum for each validation pair."""

    def __init__(self, model: Any, tokenizer: Any, task: Task, recipe: Recipe) -> None:
        self._model, self._rows = model.eval(), task.validation[:MOST_PAIRS]
        self._examples = task.examples(self._rows, tokenizer)
        self._objective = Objective(model, Scorer(model, self._examples), recipe)
        self._prober = Prober(model, tokenizer, task, recipe, probed_points(model, recipe))

    def _by_example(self, hidden: Mapping[str, Tensor], batch: ExampleBatch, marks: Tensor) -> Tensor:
        values = self._objective.values(hidden, batch).float().cpu()
        return values if self._objective.arm.per == "example" else marks.float() @ values

    def _by_pair(self, sums: Sequence[Tensor]) -> np.ndarray:
        return torch.cat(list(sums)).view(-1, len(self._rows)).sum(dim=0).double().numpy()

    @torch.no_grad()
    def penalties(self, aim: Aim, baseline: work.Step | None = None) -> work.Step:
        """The loss on `all` penalised tokens, on those of the `sentences`, and on those at the `baseline`'s norms."""
        objective, found = self._objective, {}
        objective.aim(aim)
        sums: dict[str, list[Tensor]] = {"all": [], "sentences": [], "same_norms": []}
        for start in range(0, len(self._examples), VALIDATION_BATCH):
            batch = objective.scorer.pack(self._examples[start : start + VALIDATION_BATCH])
            _, hidden = objective.run(self._model, batch)
            held = batch.holds.nonzero()[:, 1]
            norms = torch.stack([states.float().norm(dim=-1) for states in hidden.values()]).cpu()
            found[f"norms {start}"] = norms[:, held].numpy()
            penalised = batch.marks(objective.tokens)
            sentences = penalised & (batch.marks("source") | batch.marks("translation"))
            sums["all"].append(self._by_example(hidden, batch, penalised))
            sums["sentences"].append(self._by_example(hidden, batch, sentences))
            if baseline:
                scales = torch.ones_like(norms)
                scales[:, held] = torch.tensor(baseline[f"norms {start}"]) / norms[:, held].clamp_min(1e-30)
                rows = zip(hidden.items(), scales.to(self._model.device), strict=True)
                hidden = {point: states * scale[:, None] for (point, states), scale in rows}
            sums["same_norms"].append(self._by_example(hidden, batch, sentences))
        if objective.arm.per == "example":  # such a loss cannot be told token by token
            del sums["sentences"]
        return {measure: self._by_pair(by_batch) for measure, by_batch in sums.items()} | ({} if baseline else found)

    def fresh_probe(self) -> work.Step:
        return {PROBE: self._prober.fresh_accuracy(len(self._rows))}


def _rows(task: Task, penalised: Sequence[work.Step], baseline: Sequence[work.Step]) -> Iterator[dict[str, Any]]:
    units = Units(units_of(task.validation[:MOST_PAIRS].contrast(*task.routes[0])))
    for measure in [name for name in ("all", "sentences", "same_norms", PROBE) if name in penalised[0]]:
        ours, theirs = (np.stack([step[measure] for step in steps]) for steps in (penalised, baseline))
        if measure == PROBE:
            value, low, high = units.mean((ours - theirs).mean(axis=0))
            worst = (ours - theirs).mean(axis=1).max()
        else:
            value, low, high = units.ratio(ours.mean(axis=0), theirs.mean(axis=0))
            worst = (ours.sum(axis=1) / theirs.sum(axis=1)).max()
        row = {"measure": measure, "value": value, "low": low, "high": high, "worst_seed": worst}
        yield row | {"own": ours.mean(), "baseline": theirs.mean(), "seeds": len(penalised), "units": units.count}


def acting_table(task: Task, penalised: Sequence[work.Step], baseline: Sequence[work.Step]) -> pd.DataFrame:
    """From each seed's measures. `value` is a loss as a share of the baseline's, or a difference in accuracy."""
    return pd.DataFrame(_rows(task, penalised, baseline))
