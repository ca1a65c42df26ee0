"""Activations of whole data sets, computed once and kept on disk."""

from dialoc.activations.capturing import Activations, capture

__all__ = ["Activations", "capture"]
