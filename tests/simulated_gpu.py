"""A device that computes on the CPU, but is as strict as a GPU about which tensors may meet. It counts its copies.

PyTorch cannot forget a device, so this is for a process of its own.
"""

from collections import Counter
from functools import partial

import torch
from torch.library import Library
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
DEVICE, CPU, aten = torch.device("sim", 0), torch.device("cpu"), torch.ops.aten
counts = Counter()
rules = {"float64": True}  # Apple's GPUs have none
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64 and not rules["float64"]:
            raise TypeError("This device has no float64.")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.held = values
        return tensor

    @property
    def is_mps(self):
        return not rules["float64"]

    def __repr__(self):
        return f"OnDevice({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, *args, **(kwargs or {})) if set(types) == {cls} else NotImplemented


def _check_together(func, args, kwargs):
    if func in _INDEXING:  # a GPU's tensor takes indices from the CPU, but not the other way round
        args = [args[0], *args[2:]] if isinstance(args[0], OnDevice) else args
    tensors = [each for each in tree_flatten((args, kwargs))[0] if isinstance(each, torch.Tensor)]
    if any(not isinstance(each, OnDevice) and each.ndim for each in tensors):
        raise RuntimeError(f"{func} is given tensors on two devices.")


def _on_cpu(value):
    if isinstance(value, OnDevice):
        return value.held
    return CPU if isinstance(value, torch.device) else value


def _run(func, *args, **kwargs):
    if func is aten.copy_.default:
        counts["bytes to the device"] += 0 if isinstance(args[1], OnDevice) else args[1].nbytes
        counts["copies from the device"] += not isinstance(args[0], OnDevice)
    elif func is not aten._to_copy.default:
        _check_together(func, args, kwargs)
    leaves = kwargs.get("device") == CPU
    counts["copies from the device"] += leaves or func is aten._local_scalar_dense.default
    result = func(*tree_map(_on_cpu, args), **tree_map(_on_cpu, kwargs))
    if func._schema.is_mutable:
        return kwargs.get("out", args[0] if args else None)
    return result if leaves else tree_map(lambda x: OnDevice(x) if isinstance(x, torch.Tensor) else x, result)


_kernels = Library("aten", "IMPL")
_FACTORIES = [aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.linspace.default]
for _factory in [*_FACTORIES, aten.arange.default, aten.arange.start, aten.arange.start_step]:
    _kernels.impl(_factory, partial(_run, _factory), "PrivateUse1")
_kernels.impl("_copy_from", lambda source, target, _=False: _run(aten.copy_.default, target, source), "PrivateUse1")
