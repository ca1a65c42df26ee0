"""One way to make a model write side b, at one strength."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from dialoc import hooks
from dialoc.contrasts.text import running
from dialoc.errors import DialocError
from dialoc.hooks.selection import at
from dialoc.models import HookedModel
from dialoc.signature import Signature
from dialoc.steering import lora


def _scaled(heads: list[int], factor: float, activation: Tensor, hook: Any) -> Tensor:
    activation[:, :, heads] *= factor
    return activation


@dataclass(frozen=True, eq=False)
class Remedy:
    """Its `lead` goes before the prompt, and `applied` changes the model. A remedy has one of the two."""

    kind: str = "none"
    strength: float = 0.0
    variant: str = ""  # LoRA's: "all", "circuit" or "other"
    layers: Sequence[int] = ()  # those that it changes
    texts: Sequence[str] = field(default=(), repr=False)  # the strength says how many of them make the lead
    tensors: Mapping[str, Tensor] = field(default_factory=dict, repr=False)  # tokens, vector, heads; or an adapter's
    origin: Signature | None = field(default=None, repr=False)

    @property
    def lead(self) -> str:
        return running(*self.texts[: int(self.strength)])

    def heads_in(self, layer: int) -> list[int]:
        return [head for its_layer, head in self.tensors["heads"].tolist() if its_layer == layer]

    @contextmanager
    def _behind_hook(self, model: HookedModel, layer: int, change: AbstractContextManager[None]) -> Iterator[None]:
        """A hook that does nothing tells the model that it is not as it was, from that layer on."""
        with model.hooks(at(layer, "resid_pre", lambda activation, hook: None)), change:
            yield

    def applied(self, model: HookedModel) -> AbstractContextManager[Any]:
        """`with remedy.applied(model):` runs every pass inside the block under it.

        Args:
            model: The one that it was made for.
        """
        if self.origin and not self.origin.matches(model.signature):
            raise DialocError(f"This remedy was made for another model, {self.origin.name}.")
        if self.kind == "vector":
            return model.hooks(hooks.steer(self.tensors["vector"], self.layers, self.strength))
        if self.kind == "heads":
            scalings = {layer: partial(_scaled, self.heads_in(layer), self.strength) for layer in self.layers}
            return model.hooks(*(at(layer, "head", scale) for layer, scale in scalings.items()))
        if self.kind == "bias":
            return self._behind_hook(model, model.n_layers - 1, model.biasing(self.tensors["tokens"], self.strength))
        if self.kind == "lora":
            return self._behind_hook(model, min(self.layers), lora.adapting(model, self.tensors, self.strength))
        return nullcontext()
