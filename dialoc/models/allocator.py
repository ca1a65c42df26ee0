"""Keeps freed memory in the process, where the C library allows it."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 256 * 2**20


def reuse_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, so a pass on the CPU faults in its activations anew
    at every layer. That costs about a sixth of a small model's time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _KEPT_BYTES)
