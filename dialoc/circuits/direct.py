"""What each head and neuron adds to a difference of two logits by itself, with every norm's scale frozen."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dialoc.models.hooked import HookedModel
from dialoc.models.parts import BRANCH_OF
from dialoc.models.passes import in_float32
from dialoc.models.points import point

Rows = Float[Tensor, "row d_model"]
_LARGE = 1e4  # an input beside which a norm's epsilon is nothing


@dataclass(frozen=True)
class FrozenNorm:
    """A norm as `gain * centred(x) / scale + shift`. That is read off its outputs, so any RMS or layer norm will do."""

    module: Any
    gain: Float[Tensor, " d_model"]
    shift: Float[Tensor, " d_model"]
    centres: bool

    @classmethod
    def of(cls, module: Any, model: HookedModel) -> Self:
        width, device = model.d_model, next((weight.device for weight in module.parameters()), model.device)
        probe = torch.linspace(1, 2, width, device=device) * (-1) ** torch.arange(width, device=device)
        probe = (probe - probe.mean()) / probe.std(correction=0)
        inputs = torch.stack([0 * probe, _LARGE * probe, torch.ones_like(probe)])
        shift, of_probe, of_ones = in_float32(module, inputs)
        return cls(module, (of_probe - shift) / probe, shift, torch.allclose(of_ones, shift, atol=1e-4))

    def _centred(self, rows: Rows) -> Rows:
        return rows - rows.mean(dim=-1, keepdim=True) if self.centres else rows

    def direction(self, rows: Rows) -> Rows:
        """Where the norm turns a change in its input, whatever the scale."""
        return self.gain * self._centred(rows.to(self.gain))

    def back(self, inputs: Rows, reading: Rows) -> Rows:
        """What reads the same off the norm's input as `reading` does off its output, at each row's own scale."""
        unscaled, outputs = self.direction(inputs), in_float32(self.module, inputs.to(self.gain)) - self.shift
        over_scale = (outputs * unscaled).sum(dim=-1) / unscaled.square().sum(dim=-1).clamp_min(1e-30)
        return self._centred(self.gain * reading.to(self.gain)) * over_scale[:, None]


class DirectPaths:
    """From heads and neurons to the logits, past all later layers."""

    def __init__(self, model: HookedModel) -> None:
        self._model, self._parts = model, model.parts
        norm: Any = self._parts.final_norm
        self._final = FrozenNorm.of(norm, model) if norm and model.weights() else None
        post_norms = self._parts.post_norms if self._final else {}
        self._post_norms = {key: FrozenNorm.of(norm, model) for key, norm in post_norms.items()}

    def exists(self, layer: int, component: str) -> bool:
        """Not where a norm follows the block's sum, so that no part reaches the end as it is."""
        return self._final is not None and self._model.points.has(point(layer, BRANCH_OF[component]))

    def reading(self, final: Rows, tokens: Int[Tensor, "row two"]) -> Rows:
        """The vectors that read the second token's logit less the first's off the last block's output."""
        if self._final is None:
            return torch.full_like(final, torch.nan)
        unembedding, logits = self._parts.unembedding, self._model.logits_of(final, tokens)
        tokens = tokens.to(unembedding.weight.device)
        rows = torch.nn.functional.embedding(tokens, unembedding.weight).float()
        normed = in_float32(self._final.module, final.to(self._final.gain)).to(rows)
        plain = (rows * normed[:, None]).sum(dim=-1) + (0 if unembedding.bias is None else unembedding.bias[tokens])
        # A model may scale or cap its logits, and that factor is frozen too. Near 0 the quotient is only noise.
        logits = logits.to(rows)
        usual = (logits * plain).sum() / plain.square().sum()
        scaled = rows * torch.where(plain.abs() > 0.01, logits / plain, usual)[..., None]
        return self._final.back(final, scaled[:, 1] - scaled[:, 0])

    def effects(self, layer: int, component: str, activation: Tensor, reading: Rows) -> Float[Tensor, "row index"]:
        """`activation` is [row, head, d_head] or [row, neuron]."""
        if not self.exists(layer, component):
            return torch.full(activation.shape[:2], torch.nan, device=activation.device)
        if norm := self._post_norms.get((layer, component)):
            reading = norm.back(self._parts.projections[layer, component](activation.flatten(1)).float(), reading)
        weight = self._parts.output_weight(layer, component)
        back = self._parts.branch_scale * (reading.to(weight.device) @ weight)
        return by_index(activation.to(back) * back.view_as(activation))

    def promoted(self, layer: int, neuron: int) -> Float[Tensor, " vocab"] | None:
        """How a rise in the neuron moves the logits, up to a positive factor."""
        if self._final is None or not self.exists(layer, "neuron"):
            return None
        written = self._parts.output_weight(layer, "neuron")[:, neuron] + 0
        if norm := self._post_norms.get((layer, "neuron")):
            written = norm.direction(written)
        return self.logits_along(written)

    def logits_along(self, direction: Float[Tensor, " d_model"]) -> Float[Tensor, " vocab"] | None:
        """How a step along a direction of the residual moves the logits by itself, up to a positive factor."""
        if self._final is None:
            return None
        logits = self._model.unembed(self._final.direction(direction))[: len(self._model.tokenizer)]
        return logits - logits.mean()


def by_index(values: Tensor) -> Float[Tensor, "row index"]:
    """Summed within each head."""
    return values.sum(dim=-1) if values.ndim == 3 else values
