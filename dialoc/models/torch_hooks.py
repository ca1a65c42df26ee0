"""Notices hooks that were attached behind `HookedModel`'s back, through `model.native`."""

from collections.abc import Iterable

from torch import nn


class TorchHookWatch:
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
