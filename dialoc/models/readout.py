"""From the last block's output to logits. It is a pass that skips every block, so any ending applies as it is."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dialoc import fast_paths
from dialoc.models import products
from dialoc.models.architecture import Architecture
from dialoc.models.passes import LOGITS, Backend, Pass
from dialoc.models.refusals import refusal


@dataclass
class Readout:
    backend: Backend
    architecture: Architecture
    device: torch.device
    dtype: torch.dtype
    bias: Float[Tensor, " vocab"] | None = None

    def __call__(self, residual: Float[Tensor, "... d_model"], tokens: Int[Tensor, " k"] | None = None) -> Tensor:
        narrow = self.dtype.itemsize < 4
        # A final norm that dialoc did not find still takes the model's own type.
        dtype = torch.float32 if narrow and len(self.architecture.ending) > 1 else self.dtype
        rows = residual.reshape(-1, 1, self.architecture.d_model).to(self.device, dtype)
        inputs = {"input_ids": torch.zeros(len(rows), 1, dtype=torch.long, device=self.device), "use_cache": False}
        forward = Pass(inputs, start=len(self.architecture.parts), residual=rows, float32_ending=narrow, tokens=tokens)
        with products.full_precision():
            logits = self.backend.run(forward)[LOGITS].float().reshape(*residual.shape[:-1], -1)
        if self.bias is None:
            return logits
        return logits + (self.bias[: logits.shape[-1]] if tokens is None else self.bias[tokens]).to(logits.device)

    @cached_property
    def _why_whole_vocabulary(self) -> str:
        """A few models cut or mask their logits by index, after the unembedding."""
        residual, tokens = torch.linspace(-1, 2, self.architecture.d_model)[None], torch.tensor([2, 0, 1])
        whole = self(residual)[:, tokens]

        def compare() -> None:
            torch.testing.assert_close(self(residual, tokens).cpu(), whole.cpu(), atol=1e-3, rtol=1e-3)

        return refusal("part of its unembedding", compare)

    def at(self, residual: Float[Tensor, "... d_model"], tokens: Int[Tensor, "... k"], most_rows: int) -> Tensor:
        cause = self._why_whole_vocabulary
        fast_paths.note("margins", "the whole vocabulary" if cause else "their own tokens", cause)
        distinct, columns = tokens.unique(return_inverse=True)
        if cause:
            parts = residual.reshape(-1, residual.shape[-1]).split(most_rows)
            logits = torch.cat([self(part)[:, distinct] for part in parts]).view(*residual.shape[:-1], -1)
        else:
            logits = self(residual, distinct)
        return logits.gather(-1, columns.to(logits.device).expand(*residual.shape[:-1], -1))
