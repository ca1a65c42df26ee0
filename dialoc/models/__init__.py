"""One model interface over two backends."""

from dialoc.models.chat import LocalChat
from dialoc.models.hooked import HookedModel
from dialoc.models.loading import load_model

__all__ = ["HookedModel", "LocalChat", "load_model"]
