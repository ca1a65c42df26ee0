"""Does the model know the variety, and what does the variety cost its users?"""

from dialoc.behaviour.gaps import Gap, gap
from dialoc.behaviour.tasks import Answers, task

__all__ = ["Answers", "Gap", "gap", "task"]
