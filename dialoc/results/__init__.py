"""Run folders, and the figures and findings drawn from their tables."""

from dialoc.results.runs import Run, load_run

__all__ = ["Run", "load_run"]
