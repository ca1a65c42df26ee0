"""Hooks that test an SAE and its features. They compose with those of `dialoc.hooks`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from numbers import Integral
from typing import Any

from jaxtyping import Float
from torch import Tensor

from dialoc.errors import check_index
from dialoc.hooks.selection import Positions, layout_aware, layout_of, select
from dialoc.models.hooked import Hook
from dialoc.sae.loading import check_usable, check_width, takes_every_token


def on_known_tokens(sae: Any, change: Callable[[Float[Tensor, "slot width"]], Tensor], positions: Positions) -> Hook:
    """A chat template's opening is left alone. So are first tokens and norm outliers, unless the SAE knows them."""

    def apply(activation: Tensor, hook: Any) -> Tensor:
        flat = activation.flatten(2).clone()
        check_width(sae, flat.shape[-1])
        layout = layout_of(activation, hook)
        chosen = select(activation, hook, positions) & (layout.positions >= layout.opening)
        if not takes_every_token(sae):
            ordinary = flat.float().norm(dim=-1) <= (sae.cfg.metadata.outlier_norm or math.inf)
            chosen = chosen & ordinary & (layout.positions > 0)
        flat[chosen] = change(flat[chosen].to(sae.device).float()).to(flat)
        return flat.view_as(activation)

    check_usable(sae)
    apply.check_model = partial(check_usable, sae)  # type: ignore[attr-defined]
    return sae.cfg.metadata.hook_name, layout_aware(apply)


def splice(sae: Any, *, positions: Positions = "all") -> Hook:
    """Replaces the activation with the SAE's reconstruction.

    Args:
        sae: An SAELens SAE, from `train` or `load`.
        positions: "all", "last", indices, a slice or a mask.
    """
    return on_known_tokens(sae, lambda x: sae.decode(sae.encode(x)), positions)


def clamp_features(sae: Any, values: Mapping[int, float], *, positions: Positions = "all") -> Hook:
    """Sets features to fixed values. The reconstruction error is kept, so nothing else changes.

    Args:
        sae: An SAELens SAE, from `train` or `load`.
        values: The value for each feature, by its number.
        positions: "all", "last", indices, a slice or a mask.
    """
    for feature in values:
        check_index("feature", feature, sae.cfg.d_sae)

    def change(x: Tensor) -> Tensor:
        error = x - sae.decode(sae.encode(x))
        features = sae.encode(x)  # again: an SAE that normalises its input can decode only once for each encoding
        for feature, value in values.items():
            features[:, feature] = value
        return sae.decode(features) + error

    return on_known_tokens(sae, change, positions)


def ablate_features(sae: Any, features: int | Iterable[int], *, positions: Positions = "all") -> Hook:
    """`clamp_features` to 0.

    Args:
        sae: An SAELens SAE, from `train` or `load`.
        features: A feature's number, or several.
        positions: "all", "last", indices, a slice or a mask.
    """
    listed = [features] if isinstance(features, Integral) else features
    return clamp_features(sae, dict.fromkeys(listed, 0.0), positions=positions)  # type: ignore[arg-type]
