"""Plain PyTorch hooks, outside the backends."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from dialoc.errors import DialocError, check_choice
from dialoc.models.architecture import Architecture, walk
from dialoc.models.passes import hidden_of
from dialoc.models.points import point


class TorchHookWatch:
    """Notices hooks that were attached behind `HookedModel`'s back, through `model.native`."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._tables = [table for module in modules for table in (module._forward_hooks, module._forward_pre_hooks)]
        self._known = {key for table in self._tables for key in table}

    def changed(self) -> bool:
        # transformers installs observers of its own the first time that hidden states are asked for.
        return any(
            key not in self._known and not getattr(hook, "__module__", "").startswith("transformers.")
            for table in self._tables
            for key, hook in table.items()
        )


@contextmanager
def replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    previous = module.__dict__.get("forward")
    module.__dict__["forward"] = forward
    try:
        yield
    finally:
        del module.__dict__["forward"]
        if previous is not None:
            module.__dict__["forward"] = previous


def watchable(n_layers: int) -> dict[str, tuple[int, str]]:
    """The hook points that `watching` takes, with their layer and component."""
    return {point(n, part): (n, part) for n in range(n_layers) for part in ("resid_pre", "attn", "mlp", "resid")}


@contextmanager
def watching(model: Any, points: Sequence[str]) -> Iterator[dict[str, Tensor]]:
    """Hook points on a model that no backend has touched, as training needs: a bridged one cannot be saved.

    The hooks only keep references, so that they add nothing for gradient checkpointing to recompute.
    """
    model = getattr(model, "module", model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    architecture = Architecture.of(model)
    blocks, seen = walk(model, architecture.blocks), dict[str, Tensor]()
    known = watchable(len(blocks))
    shapes: list[Any] = []

    def keep_input(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        seen[name] = args[0] if args else kwargs["hidden_states"]

    def keep_output(name: str, _: nn.Module, __: Any, output: Any) -> None:
        seen[name] = hidden_of(output)

    def keep_branch(name: str, _: nn.Module, __: Any, output: Any) -> None:
        branch = hidden_of(output).reshape(shapes[-1])  # some models flatten the batch inside a block
        seen[name] = branch if architecture.branch_scale == 1 else architecture.branch_scale * branch

    def keep_shape(_: nn.Module, args: Any, kwargs: Any) -> None:
        shapes[:] = [(args[0] if args else kwargs["hidden_states"]).shape]

    with ExitStack() as stack:
        for name in points:
            check_choice("hook point", name, known)
            layer, component = known[name]
            block, parts = blocks[layer], architecture.parts[layer]
            if component == "resid_pre":
                stack.enter_context(block.register_forward_pre_hook(partial(keep_input, name), with_kwargs=True))
            elif component == "resid":
                stack.enter_context(block.register_forward_hook(partial(keep_output, name)))
            elif component in parts:
                stack.enter_context(block.register_forward_pre_hook(keep_shape, with_kwargs=True))
                stack.enter_context(walk(block, parts[component]).register_forward_hook(partial(keep_branch, name)))
            else:
                raise DialocError(f"This model has no {name}.")
        yield seen
