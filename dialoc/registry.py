"""The analyses that the menu, studies, `compare` and the report know. Each module declares one, as `ANALYSIS`."""

from importlib import import_module
from typing import Any

_BUILT_IN = (
    "gap",
    "replies",
    "task",
    "patching",
    "circuit",
    "route",
    "probes",
    "heads",
    "geometry",
    "sae",
    "steering",
    "remedies",
    "decoupling",
    "evaluate",
)
MODULES = [f"dialoc.experiments.{name}" for name in _BUILT_IN]


def analyses() -> dict[str, Any]:
    declared = (import_module(module).ANALYSIS for module in MODULES)
    return {analysis.name: analysis for analysis in declared}
