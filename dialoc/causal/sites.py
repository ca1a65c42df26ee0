"""What one patch replaces: a hook point, a span of tokens, and a part of the vector."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from dialoc.causal.cases import LAST, Case
from dialoc.errors import DialocError, check_choice, check_index
from dialoc.models import HookedModel
from dialoc.models.points import point


@dataclass(frozen=True)
class Site:
    """A place to patch. For another part of the vector, such as a subspace, subclass it and override `mix`.

    Args:
        layer: The layer.
        component: "resid", "resid_pre", "attn", "mlp", "head" or "neuron".
        index: A head or a neuron, or a tuple of them. By default the whole activation.
        span: "last" for the last token, or the name of one of the cases' spans.
    """

    layer: int
    component: str = "resid"
    index: int | tuple[int, ...] | None = None
    span: str = LAST

    @property
    def point(self) -> str:
        return point(self.layer, self.component)

    def for_cases(self, cases: Sequence[Case]) -> Site:
        """The site that patches these cases, a row each. Override it where a patch depends on the case."""
        return self

    def mix(self, target: Tensor, source: Tensor) -> Tensor:
        """The patched activation. Both are float32 copies with a row for each token: `[row, ...]`."""
        if self.index is None:
            return source
        indices = list(self.index) if isinstance(self.index, tuple) else [self.index]
        for index in (min(indices), max(indices)):
            check_index(self.component, index, target.shape[1])
        target[:, indices] = source[:, indices]
        return target


@dataclass(frozen=True)
class Ablation(Site):
    """A site that takes a fixed value, and not the source's.

    Args:
        value: The whole activation of one token, such as its mean. By default zero.
    """

    value: Tensor | None = field(default=None, compare=False, repr=False)

    def mix(self, target: Tensor, source: Tensor) -> Tensor:
        value = source.zero_() if self.value is None else source.copy_(self.value)
        return Site.mix(self, target, value)  # `super()` does not survive the journey to a remote model


Sites = Sequence[Site | Sequence[Site]]  # several in a tuple are patched together


class Joint:
    """The sites of one patch."""

    def __init__(self, given: Site | Sequence[Site]) -> None:
        self.members = [given] if isinstance(given, Site) else list(given)
        self.layer = min(site.layer for site in self.members)
        # The first block that must compute the patched run.
        self.first_block = min(site.layer + (site.component == "resid") for site in self.members)
        self.points = list(dict.fromkeys(site.point for site in self.members))
        self.is_last = all(site.span == LAST for site in self.members)

    @property
    def can_splice(self) -> bool:
        """Whether it takes a span's whole residual, so that the span may have another length in the source."""
        site, *others = self.members
        return not others and type(site) is Site and site.component == "resid" and site.index is None

    def for_cases(self, cases: Sequence[Case]) -> Joint:
        return Joint([site.for_cases(cases) for site in self.members])

    @property
    def labels(self) -> dict[str, Any]:
        """Its row in a table of sites."""
        if len(self.members) > 1:
            return {"layer": self.layer, "members": len(self.members)}
        return {name: value for name, value in vars(self.members[0]).items() if isinstance(value, str | int | float)}

    def mix(self, name: str, target: Tensor, source: Tensor) -> Tensor:
        for site in self.members:
            target = mixed(site, target, source) if site.point == name else target
        return target


def mixed(site: Site, target: Tensor, source: Tensor) -> Tensor:
    result = site.mix(target.float().clone(), source.float().clone())  # it may edit them in place
    if getattr(result, "shape", None) != target.shape:
        raise DialocError(f"{type(site).__name__}.mix must return a tensor of shape {tuple(target.shape)}.")
    return result.to(target)


def sites_of(model: HookedModel, component: str = "resid") -> list[Site]:
    """The last token in each layer that has the component, or each of its heads.

    Args:
        model: The model.
        component: "resid", "attn", "mlp" or "head".
    """
    check_choice("component", component, ("resid", "attn", "mlp", "head"))
    heads = range(model.n_heads) if component == "head" else [None]
    return [Site(layer, component, head) for layer in model.points.layers_with(component) for head in heads]
