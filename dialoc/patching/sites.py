"""What one patch replaces."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from dialoc.errors import DialocError, check_choice
from dialoc.models.hooked import HookedModel
from dialoc.models.points import point


@dataclass(frozen=True)
class Site:
    layer: int
    component: str = "resid"
    head: int | None = None  # or a neuron's number; None for the whole activation

    @property
    def name(self) -> str:
        return point(self.layer, self.component)

    @property
    def first_block(self) -> int:
        """The first block that must compute this site's fork."""
        return self.layer + (self.component == "resid")

    @property
    def parts(self) -> dict[str, list[int] | None]:
        """By hook point, the heads or neurons to replace."""
        return {self.name: None if self.head is None else [self.head]}


@dataclass(frozen=True)
class SiteSet:
    """Heads or neurons that are patched together."""

    component: str
    members: tuple[tuple[int, int], ...]  # layer and number

    @property
    def layer(self) -> int:
        return min(layer for layer, _ in self.members)

    @property
    def first_block(self) -> int:
        return self.layer

    @property
    def parts(self) -> dict[str, list[int] | None]:
        by_layer = defaultdict(list)
        for layer, index in self.members:
            by_layer[layer].append(index)
        return {point(layer, self.component): indices for layer, indices in by_layer.items()}


def sites_of(model: HookedModel, component: str) -> list[Site]:
    check_choice("component", component, ("resid", "attn", "mlp", "head"))
    heads = range(model.n_heads) if component == "head" else [None]
    return [Site(layer, component, head) for layer in model.layers_with(component) for head in heads]


def site_table(sites: Sequence[Site]) -> pd.DataFrame:
    return pd.DataFrame([(site.layer, site.head) for site in sites], columns=["layer", "head"]).dropna(axis=1)


def check_whole_layers(sites: pd.DataFrame) -> None:
    if "head" in sites:
        raise DialocError("A sweep over heads has no commit layer. Read its curves instead.")
