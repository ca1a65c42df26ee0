"""Online subspace decoupling (When Alignment Hurts, section 4.3), and its evaluation."""

from dialoc.decoupling.evaluation import Evaluation, evaluate
from dialoc.decoupling.penalty import Penalty
from dialoc.decoupling.tasks import Task

__all__ = ["Evaluation", "Penalty", "Task", "evaluate"]
