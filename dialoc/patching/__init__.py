"""Activation patching: where does a model commit to one side of a contrast?"""

from dialoc.patching.last_token import LayerSweep, layer_sweep

__all__ = ["LayerSweep", "layer_sweep"]
