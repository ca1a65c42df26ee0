"""Sparse autoencoders on SAELens: train one, judge it, and read and test its features."""

from dialoc.sae.differences import Differences, differences, feature_overlap
from dialoc.sae.feature_hooks import ablate_features, clamp_features, splice
from dialoc.sae.loading import load
from dialoc.sae.reading import Readings, read_features
from dialoc.sae.scoring import Quality, quality
from dialoc.sae.training import Recipe, train

__all__ = [
    "Differences",
    "Quality",
    "Readings",
    "Recipe",
    "ablate_features",
    "clamp_features",
    "differences",
    "feature_overlap",
    "load",
    "quality",
    "read_features",
    "splice",
    "train",
]
