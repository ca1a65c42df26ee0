"""The mixed precision that `auto` stands for."""

from pathlib import Path
from typing import Any

import torch

from dialoc import upgrades
from dialoc.decoupling.progress import STATE_FILE, Progress
from dialoc.models.sources import ModelSource

_CPU_BFLOAT16 = ("amx_bf16", "avx512_bf16")
_NARROWEST_FOR_CPU = 256  # a narrower model spends little of its time on products, so it may as well be exact


def gains_from_bfloat16(device: str, width: int) -> bool:
    """Where the hardware multiplies in it. Emulated, as on a T4 or most CPUs, it is slower than float32."""
    if device.startswith("cuda"):
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)
    native = device == "cpu" and any(capabilities().get(name) for name in _CPU_BFLOAT16)
    return native and width >= _NARROWEST_FOR_CPU


def resolve_precision(precision: str, device: str, config: Any) -> str:
    if precision != "auto":
        return precision
    return "bfloat16" if gains_from_bfloat16(device, config.get_text_config().hidden_size) else "float32"


def precision_of(begun: Progress, precision: str, device: str) -> str:
    """Of a run that has begun."""
    gpu_allows_bfloat16 = device.startswith("cuda") and torch.cuda.is_bf16_supported()
    return upgrades.training_precision(begun.precision, precision, gpu_allows_bfloat16)


def precision_for(folder: Path, precision: str, source: ModelSource) -> Any:
    """For all runs under `folder`. Begun on another machine, they keep its precision, so that the arms stay alike."""
    earlier = next(folder.glob(f"*/seed-*/**/{STATE_FILE}"), None)
    if earlier and precision == "auto":
        return precision_of(Progress.read(earlier.parent), precision, source.device)
    return resolve_precision(precision, source.device, source.config)
