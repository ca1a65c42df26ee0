"""Mechanistic interpretability of close language varieties."""

from typing import TYPE_CHECKING

from dialoc.errors import DialocError
from dialoc.lazy import lazy_names

if TYPE_CHECKING:
    from dialoc.activations import capture
    from dialoc.contrasts import Contrast, Corpus, Pair, load_contrast, load_corpus
    from dialoc.models import HookedModel, load_model

__all__ = [
    "Contrast",
    "Corpus",
    "DialocError",
    "HookedModel",
    "Pair",
    "capture",
    "load_contrast",
    "load_corpus",
    "load_model",
]

__getattr__ = lazy_names(
    __name__,
    activations=["capture"],
    contrasts=["Contrast", "Corpus", "Pair", "load_contrast", "load_corpus"],
    models=["HookedModel", "load_model"],
)
