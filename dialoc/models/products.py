"""Float32 matrix products, by the fastest exact routine that this machine has."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from dialoc import fast_paths

_FEW_ROWS, _MANY_ROWS = 64, 200
_SMALL_WEIGHT = 2**16  # elements; below this, calling oneDNN costs more than it saves
_CACHED_KERNELS = 32
_LOUD_BIAS = 50
# Elements to widen at a time. With few rows the widening is most of the work, so a slice should stay in the cache.
_SLICE_FOR_FEW_ROWS, _SLICE = 2**21, 2**25


def _is_slice(weight: Tensor) -> bool:
    """As of a fused weight, such as GPT-2's for queries, keys and values."""
    return not (weight.is_contiguous() or weight.T.is_contiguous())


def _onednn_product(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight, None, "none", [], "")


def _onednn_works() -> bool:
    """The operator is not public, so any release of PyTorch may drop or change it."""
    rows = torch.linspace(-1, 1, 8 * 32).reshape(8, 32)
    weight = torch.linspace(1, 2, 16 * 32).reshape(16, 32)
    try:
        return torch.allclose(_onednn_product(rows, weight), rows @ weight.T, atol=1e-4)
    except (AttributeError, RuntimeError, TypeError):
        return False


def cpu_name() -> str:
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)
    return capabilities().get("cpu_name", "")


@cache
def uses_onednn() -> bool:
    """PyTorch's default, MKL, keeps its best kernels for Intel's CPUs. Elsewhere oneDNN is faster.

    The choice is by make and not by timing, so that one machine always gives the same digits.
    """
    if not torch.backends.mkl.is_available() or "Intel" in cpu_name():
        return False
    # Two caches keep a kernel for each of the last 1,024 shapes, and a sweep has new shapes at every layer.
    # Left so, they add gigabytes. Each reads its size once, when it is first used.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(_CACHED_KERNELS))
    return _onednn_works()


def _suits_onednn(rows: Tensor, weight: Tensor) -> bool:
    plain = type(weight) in (Tensor, nn.Parameter) and rows.dtype == weight.dtype == torch.float32
    if not (plain and rows.is_cpu and len(rows) > 1 and weight.numel() >= _SMALL_WEIGHT):
        return False
    if len(rows) < _FEW_ROWS and _is_slice(weight):
        return False  # its copy would cost more than oneDNN saves
    if len(rows) >= _MANY_ROWS and torch.backends.cpu.get_cpu_capability() == "AVX2":
        return False  # MKL has no better kernel to hold back there, and is up to twice as fast on many rows
    needs_gradient = torch.is_grad_enabled() and (rows.requires_grad or weight.requires_grad)
    return uses_onednn() and not needs_gradient and not torch.is_autocast_enabled("cpu")


def product(rows: Float[Tensor, "row inner"], weight: Float[Tensor, "out inner"]) -> Float[Tensor, "row out"]:
    if not _suits_onednn(rows, weight):
        return rows @ weight.T
    whole = weight.clone() if _is_slice(weight) else weight  # oneDNN's kernel for a slice is a hundred times slower
    return _onednn_product(rows, whole)


def widened_product(rows: Float[Tensor, "row inner"], stored: Float[Tensor, "out inner"]) -> Float[Tensor, "row out"]:
    """The float32 product with a 16-bit weight, of which only a slice is ever held in float32."""
    # What a graph keeps would settle in the gap that each large slice leaves, and the heap would grow by gigabytes.
    is_small = rows.is_cpu and (len(rows) < _FEW_ROWS or rows.requires_grad)
    elements = _SLICE_FOR_FEW_ROWS if is_small else _SLICE
    step = max(1, elements // stored.shape[1])
    if step >= len(stored):
        return product(rows, stored.float())
    result = rows.new_empty(len(rows), len(stored))
    for start in range(0, len(stored), step):
        result[:, start : start + step] = product(rows, stored[start : start + step].float())
    return result


class _AutocastProduct(torch.autograd.Function):
    """With a frozen 16-bit weight. Autocast itself would keep a copy of each such weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, stored: Tensor) -> Tensor:
        ctx.save_for_backward(stored)
        return rows @ stored.to(rows.dtype).T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        (stored,) = ctx.saved_tensors
        return gradient @ stored.to(gradient.dtype), None


def _with_any_weight(rows: Tensor, weight: Tensor) -> Tensor:
    device = rows.device.type
    if hasattr(weight, "stored") and not weight.requires_grad and torch.is_autocast_enabled(device):
        return _AutocastProduct.apply(rows.to(torch.get_autocast_dtype(device)), weight.stored)
    return product(rows, weight)


def _affine(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = hidden.reshape(-1, hidden.shape[-1])
    result = _with_any_weight(rows, weight).unflatten(0, hidden.shape[:-1] or (1,))
    result = result[0] if hidden.ndim == 1 else result
    return result if bias is None else result.add_(bias)


class _FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _affine(input, self.weight, self.bias)


class _FastConv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return _affine(x, self.weight.T, self.bias)


class _FusedGELU(NewGELUActivation):
    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.gelu(input, approximate="tanh")  # the same formula, in one sweep over memory and not eight


def _is_loud(layer: nn.Module) -> bool:
    """Sums with a huge bias, as in Qwen's first layer, keep few digits. Left alone, they round as in transformers."""
    bias = getattr(layer, "bias", None)
    return bias is not None and not bias.is_meta and bool(bias.abs().max() > _LOUD_BIAS)


def use_fast_products(model: nn.Module) -> None:
    """Sends a float32 model's linear layers through `product`. Their weights and names stay as they are."""
    if next(model.parameters()).is_cpu:
        cause = "" if uses_onednn() else "it is the faster on this CPU, or this PyTorch has no other"
        fast_paths.note("products", "PyTorch's default" if cause else "oneDNN", cause)
    faster: dict[type, type] = {nn.Linear: _FastLinear, Conv1D: _FastConv1D, NewGELUActivation: _FusedGELU}
    for module in model.modules():
        if type(module) in faster and not _is_loud(module):
            module.__class__ = faster[type(module)]


@contextmanager
def full_precision() -> Iterator[None]:
    """Turns off TF32 and its like, which round a float32 product's inputs. The caller's settings come back."""
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv]
    rounding = [(switch, switch.fp32_precision) for switch in switches if switch.fp32_precision in ("tf32", "bf16")]
    for switch, _ in rounding:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        for switch, setting in rounding:
            switch.fp32_precision = setting
