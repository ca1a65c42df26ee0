"""What a model cannot take. Each is tried on a few tokens, apart from the fast path that needs it.

So a fast path that raises can tell a model's limit, which these share, from a bug of its own, which they do not.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from dialoc.errors import DialocError, first_line, is_out_of_memory
from dialoc.models.architecture import Architecture
from dialoc.models.passes import Backend, Narrowing, Pass

_WIDTH = 5


def refusal(what: str, attempt: Callable[[], object]) -> str:
    """The cause in words, or nothing if the attempt ends well."""
    try:
        attempt()
    except Exception as error:  # each architecture fails in a way of its own
        if isinstance(error, DialocError) or is_out_of_memory(error):
            raise
        return f"the model takes no {what} ({first_line(error)[:80]})"
    return ""


def masked_inputs(architecture: Architecture, device: torch.device, dtype: torch.dtype, cached: int = 0) -> Any:
    """A causal 4D mask with position ids. The last position lies past any window, which has a mask of its own."""
    positions = torch.arange(cached, cached + _WIDTH, device=device).repeat(2, 1)
    if not cached and architecture.window and architecture.window < (architecture.max_positions or 0):
        positions[:, -1] = max(architecture.window, _WIDTH)
    visible = torch.ones(2, _WIDTH, cached + _WIDTH, dtype=torch.bool, device=device).tril(cached)
    mask = architecture.attention_mask(visible, positions, dtype)
    return {"input_ids": torch.ones_like(positions), "attention_mask": mask, "position_ids": positions}


class Refusals:
    def __init__(
        self,
        backend: Backend,
        architecture: Architecture,
        device: torch.device,
        dtype: torch.dtype,
        new_cache: Callable[[], Any],
    ) -> None:
        self._backend, self._architecture, self._new_cache = backend, architecture, new_cache
        self._device, self._dtype = device, dtype
        self.known: dict[str, str] = {}  # by job, why its fast path has given way

    def _run(self, inputs: dict[str, Any], narrowing: Narrowing | None = None) -> None:
        last_block = len(self._architecture.parts) - 1
        self._backend.run(Pass({"use_cache": False} | inputs, stop=last_block, narrowing=narrowing))

    def _ones(self, *shape: int) -> Tensor:
        return torch.ones(shape, dtype=torch.long, device=self._device)

    def _cached(self) -> dict[str, Any]:
        """Two rows that go on from copies of one row's cache."""
        cache = self._new_cache()
        self._run({"input_ids": self._ones(1, 2), "past_key_values": cache, "use_cache": True})
        cache = deepcopy(cache)
        cache.reorder_cache(0 * self._ones(2))
        return {"past_key_values": cache, "use_cache": True}

    def _masked(self, cached: int = 0) -> dict[str, Any]:
        return masked_inputs(self._architecture, self._device, self._dtype, cached)

    def of_masks(self) -> str:
        return refusal("4D mask with position ids", lambda: self._run(self._masked()))

    def of_forks(self) -> str:
        narrowing = Narrowing([_WIDTH - 1] * len(self._architecture.parts), _WIDTH, self._ones(2, 2))
        return self.of_masks() or refusal("rows that widen by layer", lambda: self._run(self._masked(), narrowing))

    def of_caches(self) -> str:
        inputs = {"input_ids": self._ones(2, 3), "attention_mask": self._ones(2, 5)}
        return refusal("tokens after a copied cache", lambda: self._run(inputs | self._cached()))

    def of_masks_after_caches(self) -> str:
        return self.of_masks() or refusal("4D mask after a cache", lambda: self._run(self._masked(2) | self._cached()))
