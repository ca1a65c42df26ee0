"""For many passes over the same batches that differ only from some block on, as under steering or ablation."""

from collections.abc import Callable
from dataclasses import dataclass, field

from jaxtyping import Float
from torch import Tensor

from dialoc.models.layout import Batch

Start = tuple[int, Float[Tensor, "batch slot d_model"]]  # a block, and the output of the block before it


@dataclass
class KeptInputs:
    """A batch's input is held for one block at a time, so passes are best made in order of layer."""

    settled: int  # how many groups of hooks were active at first. They are the same in every pass
    _by_batch: dict[tuple[object, ...], Start] = field(default_factory=dict)

    def start(self, batch: Batch, layer: int, run_up_to_it: Callable[[Start | None], Tensor]) -> Start | None:
        if not layer:
            return None
        parts = [batch.ids, batch.layout.positions, batch.layout.lengths, batch.layout.real]
        parts += [batch.sight.anchors, batch.sight.seen_until] if batch.sight else []
        key = (batch.ids.shape, *(part.numpy().tobytes() for part in parts))
        kept = self._by_batch.get(key)
        if kept is None or kept[0] != layer:
            self._by_batch[key] = layer, run_up_to_it(kept if kept and kept[0] < layer else None)
        return self._by_batch[key]
