"""Which examples each process sees at each step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dialoc.decoupling.packing import penalised_count
from dialoc.decoupling.recipe import Recipe
from dialoc.decoupling.tasks import Example


@dataclass(frozen=True)
class Share:
    """One pass's examples, and the totals of the whole optimizer step that its losses are divided by."""

    examples: list[Example]
    counts: bool  # False for a stand-in: every process must make every pass, even at an epoch's ragged end
    labels: int
    penalised: int


class Schedule:
    """Every pass of the whole run, in order. A step's examples depend only on the seed and the step's size,
    so all arms see the same data, however it is divided between processes and accumulated passes."""

    def __init__(self, examples: Sequence[Example], recipe: Recipe, processes: int) -> None:
        self._examples, self._recipe = examples, recipe
        self._passes = recipe.accumulate * processes
        self._size = recipe.batch_size * self._passes
        self.steps_per_epoch = -(-len(examples) // self._size)
        self.steps = recipe.max_steps or recipe.epochs * self.steps_per_epoch

    def __len__(self) -> int:
        return self.steps * self._passes

    def __getitem__(self, index: int) -> Share:
        step, part = divmod(index, self._passes)
        epoch, place = divmod(step, self.steps_per_epoch)
        order = np.random.default_rng([self._recipe.seed, epoch]).permutation(len(self._examples))
        chosen = [self._examples[number] for number in order[place * self._size : (place + 1) * self._size]]
        own = chosen[part * self._recipe.batch_size : (part + 1) * self._recipe.batch_size]
        labels = sum(len(example.answer) for example in chosen)
        penalised = sum(penalised_count(example, self._recipe.penalty_tokens) for example in chosen)
        return Share(own or chosen[:1], bool(own), labels, penalised)
