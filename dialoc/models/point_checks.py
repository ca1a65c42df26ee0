"""Which hook points a model has, and which of them mean what they say."""

from collections.abc import Callable, Sequence
from functools import cached_property

from dialoc.errors import DialocError, check_index, unknown
from dialoc.models import products
from dialoc.models.points import COMPONENTS, layer_of, pattern_point, point


class PointChecks:
    def __init__(self, names: Sequence[str], n_layers: int, find_unsound: Callable[[], dict[str, str]]) -> None:
        self._names, self._n_layers, self._find_unsound = dict.fromkeys(names), n_layers, find_unsound
        with_heads = [layer for layer in range(n_layers) if point(layer, "head") in self._names]
        self.only_watched = set(map(pattern_point, with_heads)) - self._names.keys()  # they cannot be edited

    @cached_property
    def unsound(self) -> dict[str, str]:
        """By name, the reason."""
        with products.full_precision():
            return self._find_unsound()

    def has(self, name: str) -> bool:
        return name in self._names and name not in self.unsound

    def check(self, name: str, *, strictly: bool = False) -> None:
        """Only `strictly` must a neuron point be sound: a raw hook gets whatever the bridge has under that name."""
        if name not in self._names:
            if name.startswith("blocks.") and name.split(".")[1].lstrip("-").isdigit():
                check_index("layer", layer_of(name), self._n_layers)
                if name in (point(layer_of(name), part) for part in ("head", "attn", "neuron", "mlp")):
                    raise DialocError(f"This model has no {name}: that layer is of another kind.")
            raise unknown("hook point", name, self._names)
        is_checked = "hook_resid" not in name and (strictly or not name.endswith(COMPONENTS["neuron"]))
        if is_checked and (reason := self.unsound.get(name)):
            raise DialocError(f"This model cannot give {name}: {reason}.")

    def layers_with(self, component: str) -> list[int]:
        """A hybrid model has attention in only some."""
        layers = [layer for layer in range(self._n_layers) if point(layer, component) in self._names]
        if not layers:
            raise DialocError(f"This model has no {point(0, component)}, in that layer or any other.")
        return layers
