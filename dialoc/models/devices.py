"""Choosing a device, and asking how much memory it has."""

import gc
import os

import psutil
import torch

from dialoc.errors import DialocError, check_choice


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
    return psutil.virtual_memory().total


def free_memory(device: str) -> int:
    """Bytes, after PyTorch has handed back what it keeps from earlier models."""
    if device == "cpu":
        return psutil.virtual_memory().available
    gc.collect()
    if device.startswith("cuda"):
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(torch.device(device).index)[0]
    torch.mps.empty_cache()
    return psutil.virtual_memory().available
