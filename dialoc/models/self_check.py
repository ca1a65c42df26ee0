"""Not every model computes a row of several sentences as it would each sentence alone."""

import torch
from torch import Tensor

from dialoc.errors import DialocError, is_out_of_memory

_TOLERANCE = {torch.float32: 2e-4, torch.float64: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


class _RowUnsound(Exception):
    pass


def check_same(dtype: torch.dtype, value: Tensor, expected: Tensor) -> None:
    error = (value.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    if float(error.max()) > _TOLERANCE[dtype]:
        raise _RowUnsound(f"relative error {float(error.max()):.1e}")


def may_be_the_layout(error: Exception) -> bool:
    """Models that take no 4D mask or position ids fail in many ways, so only known other causes are ruled out."""
    return not (isinstance(error, DialocError) or is_out_of_memory(error))
