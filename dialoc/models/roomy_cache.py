"""A key-value cache with room to grow. Transformers' own copies all that it holds for each new token."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer

_ROOM = 32  # tokens


def _with_room(held: Tensor, new: Tensor, length: int) -> Tensor:
    memory = new.new_empty(*new.shape[:2], length + new.shape[2] + _ROOM, new.shape[3])
    if length:
        memory[:, :, :length] = held
    return memory


class _RoomyLayer(DynamicLayer):
    keys: Tensor
    values: Tensor
    _memory: list[Tensor]
    _own_keys: Tensor | None = None  # any others, such as those that are left when a row ends, lie elsewhere

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if self.keys is not self._own_keys or end > self._memory[0].shape[2]:
            self._memory = [_with_room(self.keys, key_states, start), _with_room(self.values, value_states, start)]
        for memory, new in zip(self._memory, (key_states, value_states), strict=True):
            memory[:, :, start:end] = new
        self.keys, self.values = (memory[:, :, :end] for memory in self._memory)
        self._own_keys = self.keys
        return self.keys, self.values


def make_roomy(cache: Any) -> None:
    """Layers of another kind, such as those with a sliding window, stay as they are."""
    for layer in cache.layers:
        if type(layer) is DynamicLayer:
            layer.__class__ = _RoomyLayer
