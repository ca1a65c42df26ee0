"""The SAELens architectures that dialoc trains."""

from typing import Any

import torch
from sae_lens import (
    BatchTopKTrainingSAE,
    BatchTopKTrainingSAEConfig,
    JumpReLUTrainingSAE,
    JumpReLUTrainingSAEConfig,
    StandardTrainingSAE,
    StandardTrainingSAEConfig,
    TopKTrainingSAE,
    TopKTrainingSAEConfig,
)
from torch import Tensor

PAPER_L1 = 5e-3


class PaperSAE(StandardTrainingSAE):
    """DIA-LOC's: ReLU, an encoder bias, and decoder directions of unit norm."""

    def paper_loss(self, rows: Tensor) -> Tensor:
        """Both means are over all elements. SAELens would sum over dimensions, which weighs sparsity 8 times more."""
        features = self.encode(rows)
        return (self.decode(features) - rows).square().mean() + PAPER_L1 * features.abs().mean()

    @torch.no_grad()
    def post_optimizer_step(self) -> None:
        self.W_dec /= self.W_dec.norm(dim=1, keepdim=True)


def untrained(architecture: str, k: int, steps: int, **shape: Any) -> Any:
    if architecture == "relu":
        return PaperSAE(StandardTrainingSAEConfig(decoder_init_norm=1.0, apply_b_dec_to_input=False, **shape))
    if architecture == "jumprelu":
        # The quadratic penalty pulls L0 toward k, so that no coefficient needs tuning for each model.
        sparsity = {"jumprelu_sparsity_loss_mode": "quadratic", "target_l0": k, "l0_warm_up_steps": steps // 5}
        threshold = {"jumprelu_init_threshold": 0.5, "jumprelu_bandwidth": 0.5, "jumprelu_ste_to_input": True}
        return JumpReLUTrainingSAE(JumpReLUTrainingSAEConfig(decoder_init_norm=0.5, **sparsity, **threshold, **shape))
    if architecture == "batchtopk":
        return BatchTopKTrainingSAE(BatchTopKTrainingSAEConfig(k=k, topk_threshold_lr=0.05, **shape))
    return TopKTrainingSAE(TopKTrainingSAEConfig(k=k, **shape))
