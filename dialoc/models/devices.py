"""Choosing a device, asking how much memory it has, and sizing a pass by that."""

import gc
import os

import torch

from dialoc import memory
from dialoc.errors import DialocError, check_choice

_TOKENS_ON_CPU, _FEWEST_TOKENS, _MOST_TOKENS = 2048, 128, 32_768
_SHARE_FOR_A_PASS = 0.5
_GRAPH_ON_CPU, _FEWEST_WITH_GRADIENTS = 3 * 2**29, 64  # bytes, and tokens


def pick_device(device: str) -> str:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if device == "auto":
        device = next(kind for kind, present in available.items() if present)
    if device == "cuda" and "LOCAL_RANK" in os.environ:
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    kind, _, index = device.partition(":")
    check_choice("device", kind, available)
    if not available[kind] or (index and not (index.isdigit() and int(index) < torch.cuda.device_count())):
        raise DialocError(f"This machine has no device {device!r}. Use --device cpu or --device auto.")
    return device


def total_memory(device: str) -> int:
    if device.startswith("cuda"):
        return torch.cuda.mem_get_info(torch.device(device).index)[1]
    return memory.total_ram()


def free_memory(device: str) -> int:
    """Bytes, after PyTorch has handed back what it keeps from earlier models."""
    if device == "cpu":
        return memory.free_ram()
    gc.collect()
    if device.startswith("cuda"):
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(torch.device(device).index)[0]
    torch.mps.empty_cache()
    return memory.free_ram()


def tokens_in_a_pass(device: str, bytes_a_token: int, *, with_gradients: bool = False) -> int:
    """As many as a GPU's free memory holds with room to spare. A CPU gains nothing from passes that leave its cache."""
    if device == "cpu" and with_gradients:
        return min(max(_GRAPH_ON_CPU // bytes_a_token, _FEWEST_WITH_GRADIENTS), _TOKENS_ON_CPU)
    if device == "cpu":
        return _TOKENS_ON_CPU
    fitting = int(_SHARE_FOR_A_PASS * free_memory(device) / bytes_a_token)
    return min(max(fitting, _FEWEST_TOKENS), _MOST_TOKENS)
