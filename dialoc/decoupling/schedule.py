"""Which examples each process sees at each step."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch

from dialoc.decoupling.recipe import Recipe
from dialoc.decoupling.tasks import Example

# On a CPU, a pass of one sentence spends most of its time reading the weights. This many tokens take little memory.
JOINED_TOKENS = 512


@dataclass(frozen=True)
class Part:
    """One pass's examples, and the totals of the whole optimizer step that its losses are divided by."""

    examples: list[Example]  # none: the pass is left out
    step_examples: int
    step_labels: int
    step_penalised: int
    is_stand_in: bool = False  # all processes must meet in a step's last pass, even at an epoch's ragged end
    dropout_seed: int = 0

    def seed_dropout(self) -> None:
        """Dropout then depends on nothing that a resumed run, a refresh or a measurement could have done otherwise."""
        torch.manual_seed(self.dropout_seed)


class Schedule:
    """Every pass of the whole run, in order. A step's examples depend only on the seed and the step's size,
    so all arms see the same data, however it is divided between processes and accumulated passes."""

    def __init__(self, examples: Sequence[Example], recipe: Recipe, processes: int, *, joins: bool = False) -> None:
        """With `joins`, a process makes its passes of a step as one, where they hold few tokens."""
        self._examples, self._recipe, self._processes, self._joins = examples, recipe, processes, joins
        self._passes = recipe.accumulate * processes
        self._size = recipe.batch_size * self._passes
        self.steps_per_epoch = -(-len(examples) // self._size)
        self.steps = recipe.max_steps or recipe.epochs * self.steps_per_epoch

    def __len__(self) -> int:
        return self.steps * self._passes

    def _passes_of(self, chosen: list[Example], process: int) -> list[list[Example]]:
        size = self._recipe.batch_size
        return [chosen[start : start + size] for start in range(process * size, self._size, self._processes * size)]

    def __getitem__(self, index: int) -> Part:
        step, place_in_step = divmod(index, self._passes)
        turn, process = divmod(place_in_step, self._processes)
        epoch, place = divmod(step, self.steps_per_epoch)
        order = np.random.default_rng([self._recipe.seed, epoch]).permutation(len(self._examples))
        chosen = [self._examples[number] for number in order[place * self._size : (place + 1) * self._size]]
        passes, is_last = self._passes_of(chosen, process), turn == self._recipe.accumulate - 1
        examples, together = passes[turn], list(chain(*passes))
        if self._joins and sum(len(example.span("all")) for example in together) <= JOINED_TOKENS:
            examples = together if is_last else []
        is_stand_in = is_last and not examples
        labels = sum(len(example.answer) for example in chosen)
        penalised = sum(len(example.span(self._recipe.penalty_tokens)) for example in chosen)
        seed = int(np.random.SeedSequence([self._recipe.seed, process, step + 1, turn + 1]).generate_state(1)[0])
        return Part(chosen[:1] if is_stand_in else examples, len(chosen), labels, penalised, is_stand_in, seed)

    def parts(self, step: int, process: int) -> list[Part]:
        """One process's passes in a step. Steps count from 0."""
        first = step * self._passes
        parts = [self[index] for index in range(first + process, first + self._passes, self._processes)]
        return [part for part in parts if part.examples]
