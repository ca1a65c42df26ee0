"""The processes of one command under `accelerate launch` or `torchrun`. Alone, each call does the obvious."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

T = TypeVar("T")


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def own() -> int:
    return int(os.environ.get("RANK", 0))


_devices: set[str] = set()


def use_device(device: str) -> None:
    """Says, before the processes first meet, where they will compute. They ask for NCCL only if that is a GPU."""
    _devices.add(device.partition(":")[0])


def _joined() -> Any:
    import torch  # not needed by a single process that only reads text

    if not torch.distributed.is_initialized():
        backend = "gloo"
        if _devices & {"auto", "cuda"} and torch.cuda.is_available():
            backend = "cpu:gloo,cuda:nccl"
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        # The others may wait long while the first process fits probes or draws.
        torch.distributed.init_process_group(backend, timeout=timedelta(hours=6))
    return torch.distributed


def gathered(value: T) -> list[T]:
    """Every process's value. It also makes each wait for all."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    _joined().all_gather_object(values, value)
    return values


def added_up(tensor: T) -> T:
    """Replaces a tensor's values with their sum over the processes."""
    if count() > 1:
        _joined().all_reduce(tensor)
    return tensor


def wait() -> None:
    gathered(None)


def from_first(compute: Callable[[], T]) -> T:
    """Computed by the first process alone, and handed to all."""
    return gathered(compute() if own() == 0 else None)[0]  # type: ignore[return-value]
