"""Weights that are stored in 16 bits, and are float32 to everything that uses them.

Every bfloat16 or float16 number is a float32 number too, so widening a weight just before its use loses nothing.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dialoc.models.products import widened_product

aten: Any = torch.ops.aten


@dataclass
class _Memory:
    """The numbers behind a weight and all of its views."""

    values: Tensor  # flat


class Widened(Tensor):
    """A float32 tensor over 16-bit memory.

    Views and plain copies stay narrow, and arithmetic gives ordinary float32 tensors. Autograd keeps the narrow
    weight for the backward pass. Writing to one moves that weight to float32 memory, so an edit is never rounded.
    """

    _memory: _Memory
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def _over(memory: _Memory, view: Tensor, *, inference: bool = False) -> "Widened":
        offset = int(view.storage_offset() - memory.values.storage_offset())
        with torch.inference_mode(inference):
            wrapper = Tensor._make_wrapper_subclass(
                Widened, view.shape, view.stride(), offset, dtype=torch.float32, device=view.device
            )
        wrapper._memory = memory
        return wrapper

    @staticmethod
    def of(stored: Tensor) -> "Widened":
        stored = stored.contiguous()
        return Widened._over(_Memory(stored.view(-1)), stored)

    @property
    def stored(self) -> Tensor:
        values = self._memory.values
        return values.as_strided(self.shape, self.stride(), values.storage_offset() + self.storage_offset())

    def _writable(self) -> Tensor:
        with torch.inference_mode(False):
            self._memory.values = self._memory.values.float()
        return self.stored

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Under `inference_mode`, operators such as `linear` arrive whole.
        if (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
            return parts
        first = args[0]
        if func.is_view and func is not aten.view.dtype:
            views = func(first.stored, *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda v: cls._over(first._memory, v, inference=first.is_inference()), views)
        if func is aten.clone.default:
            return cls.of(first.stored.clone())
        if func is aten._to_copy.default and kwargs.get("dtype") in (None, torch.float32):
            return cls.of(func(first.stored, **kwargs | {"dtype": first.stored.dtype}))
        if func in (aten.cat.default, aten.stack.default) and all(isinstance(part, cls) for part in first):
            return cls.of(func([part.stored for part in first], *args[1:], **kwargs))
        if func is aten.embedding.default:
            return func(first.stored, *args[1:], **kwargs).float()
        if func is aten.mm.default and not isinstance(first, cls):
            return widened_product(first, args[1].stored.T)
        if func is aten.addmm.default and isinstance(args[2], cls) and not kwargs:
            return first + args[1] @ args[2]
        if func._schema.is_mutable:
            return _written(func, args, kwargs)
        args, kwargs = tree_map_only(cls, lambda weight: weight.stored.float(), (args, kwargs))
        return func(*args, **kwargs)

    # What follows are the ways out of a tensor that do not pass through the dispatcher.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.dtype != torch.float32:
            raise TypeError(f"This weight is float32, not {value.dtype}. Load the model with the dtype that you want.")
        wrapper = value if isinstance(value, Widened) else Widened.of(value.detach())
        Tensor.data.__set__(self, wrapper)  # type: ignore[attr-defined]
        self._memory = wrapper._memory

    def numpy(self, *, force: bool = False) -> Any:
        return self.stored.float().numpy(force=force)

    def tolist(self) -> Any:
        return self.stored.float().tolist()

    def data_ptr(self) -> int:
        return self._writable().data_ptr()

    def untyped_storage(self) -> Any:
        return self._writable().untyped_storage()

    def _ordinary(self) -> Tensor:
        values = self.stored.to(torch.float32, copy=True)
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._ordinary()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._ordinary())


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator that writes to some of its arguments."""
    arguments = func._schema.arguments
    written = {each.name for each in arguments if each.alias_info and each.alias_info.is_write}

    def unwrapped(name: str, value: Any) -> Any:
        return tree_map_only(Widened, lambda w: w._writable() if name in written else w.stored.float(), value)

    plain_args = [unwrapped(each.name, value) for each, value in zip(arguments, args, strict=False)]
    result = func(*plain_args, **{name: unwrapped(name, value) for name, value in kwargs.items()})
    return args[0] if result is plain_args[0] else result


def kept_narrow(stored: Tensor) -> Tensor:
    """A checkpoint's tensor, as float32 arithmetic should see it. Vectors are too small to be worth the trouble."""
    narrow = stored.dtype in (torch.bfloat16, torch.float16)
    return Widened.of(stored) if narrow and stored.ndim > 1 else stored
