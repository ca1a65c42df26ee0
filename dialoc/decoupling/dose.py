"""The penalty's share of the gradient, `|grad(lambda * penalty)| / |grad(LM)|`: a dose that carries between models."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from dialoc import ranks
from dialoc.decoupling.objective import Objective
from dialoc.decoupling.schedule import Part
from dialoc.errors import DialocError

CALIBRATION_STEPS = 3
NEXT_TO_NOTHING = 0.005
_LOSS_SCALE = 256  # or float16 would round small gradients to 0


def is_measured(step: int) -> bool:
    """Steps count from 1. A measurement costs nearly two steps, and the share changes fastest at the start."""
    return step in (1, 10, 50, 100) or step % 500 == 0


def _gradient_norm(trained: Any, objective: Objective, parts: Sequence[Part], term: str) -> float:
    """Of the whole step, over all passes and processes. One term at a time needs no more memory than training does."""
    for part in parts:
        part.seed_dropout()
        loss = getattr(objective.terms(trained, part, penalty_gradient=term == "penalty"), term)
        if loss.requires_grad:
            (_LOSS_SCALE * loss).backward()
    weights = [weight for weight in trained.parameters() if weight.requires_grad]
    squares = 0.0
    for weight in weights:
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
        squares += float(torch.linalg.vector_norm(ranks.added_up(gradient), dtype=torch.float32)) ** 2
        weight.grad = None
    return math.sqrt(squares) / _LOSS_SCALE


@torch.enable_grad()
def share_at_lambda_one(trained: Any, objective: Objective, parts: Sequence[Part]) -> float:
    """Call it between steps. `trained` must not be under DDP, and `parts` are this process's passes of one step."""
    trained.train()
    penalty, lm = (_gradient_norm(trained, objective, parts, term) for term in ("penalty", "lm_loss"))
    return penalty / lm if lm else math.nan


def check_has_gradient(shares: Sequence[float], arm: str) -> None:
    if not all(map(math.isfinite, shares)):
        raise DialocError(f"The gradient of the {arm} arm is not finite before training. Try --precision float32.")
    if not any(shares):
        raise DialocError(
            f"The penalty of the {arm} arm has no gradient, so no lambda can make it act. Its loss must be computed "
            "from hook points that a trained weight comes before. With LoRA, the first block's input is not one."
        )


def weight_for(share: float, shares_at_one: Sequence[float]) -> float:
    """The lambda that gives `share`, going by the geometric mean over the first steps' batches."""
    logs = [math.log(measured) for measured in shares_at_one if measured]
    return share / math.exp(sum(logs) / len(logs))
