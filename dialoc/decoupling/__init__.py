"""Online subspace decoupling (When Alignment Hurts, section 4.3), and its evaluation."""

from typing import TYPE_CHECKING

from dialoc.decoupling.recipe import Recipe
from dialoc.decoupling.tasks import Task
from dialoc.lazy import lazy_names

if TYPE_CHECKING:
    from dialoc.decoupling.evaluation import Evaluation, evaluate
    from dialoc.decoupling.penalty import Penalty
    from dialoc.decoupling.training import fine_tune

__all__ = ["Evaluation", "Penalty", "Recipe", "Task", "evaluate", "fine_tune"]

__getattr__ = lazy_names(__name__, evaluation=["Evaluation", "evaluate"], penalty=["Penalty"], training=["fine_tune"])
