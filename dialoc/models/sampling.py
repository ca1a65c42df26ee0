"""Choosing the next token. The noise is a hash of a seed and the token, so each device makes the same by itself."""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

_LOW_BITS = 2**32 - 1


def _hashed(values: Tensor) -> Tensor:
    """Mixes 32 bits. They are held in 64, so that no product overflows."""
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        values = (values ^ (values >> shift)).mul_(factor).bitwise_and_(_LOW_BITS)
    return values ^ (values >> 15)


def seeds_for(prompts: int, seed: int) -> Int[Tensor, " prompt"]:
    """Each prompt has its own, so that batching cannot change what it samples."""
    return torch.randint(_LOW_BITS, (prompts,), generator=torch.Generator().manual_seed(seed))


def _race(weights: Float[Tensor, "row runner"], keys: Int[Tensor, " row"]) -> Int[Tensor, " row"]:
    """Of exponential clocks. Unlike a draw along the cumulative sum, rounding hardly ever changes its winner."""
    runners = _hashed(torch.arange(weights.shape[1], device=weights.device))
    uniform = _hashed(runners ^ keys[:, None]).float().add_(0.5).div_(2**32)
    return (weights / uniform.neg_().log1p_().neg_()).argmax(dim=-1)


def choose(
    logits: Float[Tensor, "row vocab"], temperature: float, seeds: Int[Tensor, " row"], step: int
) -> Int[Tensor, " row"]:
    """First a block of tokens and then one within it, so that few of them need noise."""
    if not temperature:
        return logits.argmax(dim=-1)
    size = math.isqrt(logits.shape[1])
    chances = pad((logits / temperature).softmax(dim=-1), (0, -logits.shape[1] % size)).unflatten(1, (-1, size))
    keys = _hashed(seeds ^ _hashed(torch.tensor(step))).to(logits.device)
    blocks = _race(chances.sum(dim=-1), keys)
    within = chances[torch.arange(len(blocks), device=logits.device), blocks]
    return blocks * size + _race(within, _hashed(_hashed(keys) ^ blocks))
