"""The two terms of the training loss."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from dialoc.decoupling.arms import Aim, arm_of
from dialoc.decoupling.packing import ExampleBatch, Scorer
from dialoc.decoupling.recipe import Recipe
from dialoc.decoupling.schedule import Part
from dialoc.decoupling.seen import Seen
from dialoc.direction import orthonormal
from dialoc.errors import DialocError
from dialoc.models.points import residual_points
from dialoc.models.torch_hooks import watching


class Terms(NamedTuple):
    """One pass's part of a step. Both losses are divided by the whole step's counts, so the parts simply add up."""

    lm_loss: Tensor
    penalty: Tensor  # before lambda
    at_first_tokens: Tensor  # the arm's loss, summed over each example's first token...
    at_all_tokens: Tensor  # ...and over all tokens


def probed_points(model: Any, recipe: Recipe) -> list[str]:
    return list(dict.fromkeys(recipe.points or residual_points(model.config.get_text_config().num_hidden_layers)))


class Objective:
    """`model` is the plain Hugging Face model. A `wrapped` one may be under LoRA, autocast and DDP."""

    def __init__(self, model: Any, scorer: Scorer, recipe: Recipe) -> None:
        self.arm, self.scorer, self.tokens = arm_of(recipe.arm), scorer, recipe.penalty_tokens
        self._model, self._mixed = model, probed_points(model, recipe)
        self._asked: set[str] = set()
        self._watched = list(dict.fromkeys([*self._mixed, *self.arm.points]))
        with watching(model, self._watched):  # refuses an unknown hook point now
            pass

    def aim(self, aim: Aim) -> None:
        self._basis = orthonormal(torch.tensor(aim.subspace, dtype=torch.float32))
        self._mix = dict(zip(self._mixed, aim.mix.tolist(), strict=True))

    def run(self, wrapped: Any, batch: ExampleBatch) -> tuple[Float[Tensor, " label"], dict[str, Tensor]]:
        """The language-model losses, and the [token, d_model] activations at the watched points."""
        with watching(self._model, self._watched) as hidden:
            losses = self.scorer.losses(wrapped, batch)
        return losses, {point: states.flatten(0, 1) for point, states in hidden.items()}

    def values(self, hidden: Mapping[str, Tensor], batch: ExampleBatch) -> Tensor:
        """The arm's loss, for each token or each example."""

        @cache
        def run_alone(side: int) -> Tensor:
            return self.scorer.logits_after([example.alone[side] for example in batch.examples])

        spans = batch.marks("source"), batch.marks("translation")
        seen = Seen(hidden, *spans, self._basis, self._mix, run_alone, self._asked)
        with torch.autocast(self._model.device.type, enabled=False):
            values = self.arm.loss(seen)
        count = batch.ids.numel() if self.arm.per == "token" else len(batch.examples)
        if not isinstance(values, Tensor) or values.shape != (count,):
            given = f"the shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise DialocError(
                f"The loss of {self.arm.name} must give one value for each {self.arm.per} ({count} here), not {given}."
            )
        if bool((values < -1e-4).any()):  # "a fifth below the baseline's" would mean nothing
            raise DialocError(f"The loss of {self.arm.name} is below 0. Shift it, so that 0 is its best value.")
        return values

    @torch.no_grad()
    def projects(self, wrapped: Any, part: Part) -> bool:
        """Whether the arm's loss uses what it is aimed at."""
        self.terms(wrapped, part)
        return "projection" in self._asked

    def terms(self, wrapped: Any, part: Part, *, penalty_gradient: bool = True) -> Terms:
        batch = self.scorer.pack(part.examples)
        losses, hidden = self.run(wrapped, batch)
        with torch.set_grad_enabled(penalty_gradient and torch.is_grad_enabled()):
            values = self.values(hidden, batch)
        if self.arm.per == "example":
            penalty, first, every = values.sum() / part.step_examples, torch.zeros(()), torch.zeros(())
        else:
            penalty = (values * batch.marks(self.tokens).sum(dim=0).to(values)).sum() / part.step_penalised
            counted = values.detach().cpu() * batch.marks("all").sum(dim=0)
            first, every = counted[batch.positions.flatten() == 0].sum(), counted.sum()
        terms = Terms(losses.sum() / part.step_labels, penalty, first, every)
        return Terms(*(0 * term for term in terms)) if part.is_stand_in else terms
