from .last_token import LayerSweep as LayerSweep, layer_sweep as layer_sweep
from .positions import PositionMap as PositionMap, position_map as position_map
from .results import CueSweep as CueSweep, DecisionSweep as DecisionSweep, MetricSweep as MetricSweep
from .sweeps import answer_sweep as answer_sweep, cue_sweep as cue_sweep, decision_sweep as decision_sweep
