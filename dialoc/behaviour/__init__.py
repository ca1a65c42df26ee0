"""Does the model know the variety, and what does the variety cost its users?"""

from dialoc.behaviour.gaps import Gap, gap

__all__ = ["Gap", "gap"]
