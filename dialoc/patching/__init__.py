"""Activation patching: where does a model commit to one side of a contrast?"""

from dialoc.patching.answers import MetricSweep, answer_sweep
from dialoc.patching.cues import CueSweep, cue_sweep
from dialoc.patching.decisions import DecisionSweep, decision_sweep
from dialoc.patching.last_token import LayerSweep, layer_sweep
from dialoc.patching.positions import PositionMap, position_map

__all__ = [
    "CueSweep",
    "DecisionSweep",
    "LayerSweep",
    "MetricSweep",
    "PositionMap",
    "answer_sweep",
    "cue_sweep",
    "decision_sweep",
    "layer_sweep",
    "position_map",
]
