"""Plain PyTorch hooks, outside the backends."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from dialoc.errors import check_choice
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

    def keep_input(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        seen[name] = args[0] if args else kwargs["hidden_states"]

    def keep_output(name: str, _: nn.Module, __: Any, output: Any) -> None:
        seen[name] = hidden_of(output)

    with ExitStack() as stack:
        for name in points:
            check_choice("hook point", name, known)
            layer, component = known[name]
            module = (
                blocks[layer] if "resid" in component else walk(blocks[layer], architecture.parts[layer][component])
            )
            if component == "resid_pre":
                stack.enter_context(module.register_forward_pre_hook(partial(keep_input, name), with_kwargs=True))
            else:
                stack.enter_context(module.register_forward_hook(partial(keep_output, name)))
        yield seen
