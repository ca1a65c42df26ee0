"""One model interface over two backends."""

from typing import TYPE_CHECKING

from dialoc.lazy import lazy_names

if TYPE_CHECKING:
    from dialoc.models.chat import LocalChat
    from dialoc.models.hooked import HookedModel
    from dialoc.models.loading import load_model

__all__ = ["HookedModel", "LocalChat", "load_model"]

__getattr__ = lazy_names(__name__, chat=["LocalChat"], hooked=["HookedModel"], loading=["load_model"])
