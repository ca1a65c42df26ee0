"""The decoupling penalty: equation 1 of When Alignment Hurts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from dialoc.decoupling.seen import projection_sizes
from dialoc.direction import orthonormal
from dialoc.errors import DialocError
from dialoc.models.points import residual_points
from dialoc.models.torch_hooks import watching


class Penalty:
    """The mean over tokens of `|h P|`, with `h` a mix of hook points and `P` the projection on a subspace.

    `model` is a plain Hugging Face or PEFT model. `points` defaults to the first block's input and every
    block's output. In a training loop:

        penalty.aim(probe.direction, probe.mix)
        with penalty.watching():
            loss = model(**batch).loss
        loss = loss + 1e-4 * penalty(batch["attention_mask"])
    """

    def __init__(self, model: Any, points: Sequence[str] | None = None) -> None:
        self._model = model
        config = getattr(model, "module", model).config.get_text_config()
        self._width = config.hidden_size
        self.points = list(points or residual_points(config.num_hidden_layers))
        self._seen: dict[str, Tensor] = {}
        self._aim: tuple[Tensor, Tensor] | None = None
        with self.watching():  # refuses an unknown hook point now
            pass

    def aim(self, subspace: Float[Tensor, "d_model ..."], mix: Float[Tensor, " point"] | None = None) -> None:
        """Sets a direction, or the columns that span a subspace, and each point's weight (by default equal).

        Neither takes gradients from the penalty.
        """
        mix = torch.full((len(self.points),), 1 / len(self.points)) if mix is None else mix
        if len(subspace) != self._width or mix.shape != (len(self.points),):
            raise DialocError(
                f"The penalty takes a direction of width {self._width} and {len(self.points)} mix weights, "
                f"not {len(subspace)} and {mix.numel()}."
            )
        self._aim = orthonormal(subspace), mix.detach().float().cpu()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wraps the forward pass whose activations the penalty is then computed from."""
        with watching(self._model, self.points) as self._seen:
            yield

    def projections(self) -> Float[Tensor, "batch position"]:
        """`|h P|` for each token of the watched pass, which is then let go."""
        if self._aim is None or len(self._seen) < len(set(self.points)):
            raise DialocError("Call `aim`, and run the model inside `with penalty.watching():`, before each use.")
        seen, self._seen = self._seen, {}
        return projection_sizes([seen[name] for name in self.points], *self._aim)

    def __call__(self, mask: Float[Tensor, "batch position"]) -> Tensor:
        """The mean over the tokens that `mask` marks, such as an attention mask."""
        projections = self.projections()
        mask = mask.to(projections)
        return (projections * mask).sum() / mask.sum().clamp_min(1)
