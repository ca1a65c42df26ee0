"""Online subspace decoupling (When Alignment Hurts, section 4.3), and its evaluation."""

from typing import TYPE_CHECKING

from dialoc.decoupling.arms import Arm
from dialoc.decoupling.recipe import Recipe
from dialoc.decoupling.tasks import Task
from dialoc.lazy import lazy_names

if TYPE_CHECKING:
    from dialoc.decoupling.comparison import ArmComparison, compare_arms
    from dialoc.decoupling.evaluation import Evaluation, evaluate
    from dialoc.decoupling.penalty import Penalty
    from dialoc.decoupling.training import fine_tune

__all__ = ["Arm", "ArmComparison", "Evaluation", "Penalty", "Recipe", "Task", "compare_arms", "evaluate", "fine_tune"]

__getattr__ = lazy_names(
    __name__,
    comparison=["ArmComparison", "compare_arms"],
    evaluation=["Evaluation", "evaluate"],
    penalty=["Penalty"],
    training=["fine_tune"],
)
