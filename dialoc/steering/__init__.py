"""Steering a model toward a variety, and erasing the variety, with what each costs."""

from dialoc.steering.trials import Steering, sweep

__all__ = ["Steering", "sweep"]
