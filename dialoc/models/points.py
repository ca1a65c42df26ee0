"""Hook-point names, as HookedTransformer spelt them."""

from dataclasses import dataclass
from typing import Any

from dialoc.errors import check_choice

# In the order that a block computes them.
COMPONENTS = {
    "resid_pre": "hook_resid_pre",
    "head": "attn.hook_z",
    "attn": "hook_attn_out",
    "neuron": "mlp.hook_post",
    "mlp": "hook_mlp_out",
    "resid": "hook_resid_post",
}


def point(layer: int, component: str = "resid") -> str:
    check_choice("component", component, COMPONENTS)
    return f"blocks.{layer}.{COMPONENTS[component]}"


def pattern_point(layer: int) -> str:
    """Where each head attends: [batch, head, query, key]."""
    return f"blocks.{layer}.attn.hook_pattern"


def residual_points(n_layers: int) -> list[str]:
    """The first block's input, and every block's output."""
    return [point(0, "resid_pre"), *map(point, range(n_layers))]


def layer_of(name: str) -> int:
    return int(name.split(".")[1])


@dataclass(frozen=True)
class HookPoint:
    """The second argument of a hook, with the attributes of TransformerLens's."""

    name: str
    ctx: dict[str, Any]

    def layer(self) -> int:
        return layer_of(self.name)
