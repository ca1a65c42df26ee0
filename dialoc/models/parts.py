"""The model's own modules around its heads and neurons, for what must be read off their weights."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from dialoc.models.architecture import POST_NORMS, Architecture, walk

BRANCH_OF = {"head": "attn", "neuron": "mlp"}


class Parts:
    """Made before a backend rewires the model."""

    def __init__(self, model: Any, architecture: Architecture) -> None:
        self._model = model
        self.branch_scale = architecture.branch_scale
        self.is_hybrid = any("mixer" in paths for paths in architecture.parts)
        *before, self.unembedding = (walk(model, path) for path in architecture.ending)
        ends_in_norm = len(before) == 1 and not isinstance(before[0], nn.Linear)
        self.final_norm: nn.Module | None = before[0] if ends_in_norm else None
        self.projections: dict[tuple[int, str], Any] = {}  # by layer and component
        self.blocks = architecture.blocks  # this and `paths` are in the plain model
        self.paths: dict[tuple[int, str], str] = {}  # of the projections
        self.post_norms: dict[tuple[int, str], nn.Module] = {}  # where a block norms a branch before it adds it
        self._attention: dict[int, nn.Module] = {}
        for layer, (block, paths) in enumerate(zip(walk(model, architecture.blocks), architecture.parts, strict=True)):
            for component in BRANCH_OF.keys() & paths.keys():
                self.projections[layer, component] = walk(block, paths[component])
                self.paths[layer, component] = f"{self.blocks}.{layer}.{paths[component]}"
                if (branch := paths.get(BRANCH_OF[component], "")) in POST_NORMS.values():
                    self.post_norms[layer, component] = walk(block, branch)
            if "head" in paths:
                self._attention[layer] = walk(block, paths["head"].rpartition(".")[0])

    def output_weight(self, layer: int, component: str) -> Float[Tensor, "d_model width"]:
        projection = self.projections[layer, component]
        return (projection.weight.T if isinstance(projection, Conv1D) else projection.weight).float()

    @contextmanager
    def watching_attention(self, layers: Iterable[int], keep: Any) -> Iterator[None]:
        """Calls `keep(layer, pattern)` in each pass. It is for a model that no bridge has taken over."""

        def on_output(layer: int, _: nn.Module, __: Any, output: Any) -> None:
            keep(layer, next(part for part in output[1:] if isinstance(part, Tensor) and part.ndim == 4))

        with ExitStack() as stack:
            stack.callback(self._model.set_attn_implementation, self._model.config._attn_implementation)
            self._model.set_attn_implementation("eager")  # a fused kernel never forms the pattern
            for layer in layers:
                stack.enter_context(self._attention[layer].register_forward_hook(partial(on_output, layer)))
            yield
