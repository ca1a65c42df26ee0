"""The activations of one training pass, as an arm's loss is given them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from dialoc.errors import DialocError, check_choice


def projection_sizes(
    hidden: Sequence[Float[Tensor, "... d_model"]], basis: Float[Tensor, "d_model rank"], mix: Float[Tensor, " point"]
) -> Float[Tensor, "..."]:
    """`|h P|`, where `h` is the mix of `hidden`, and `P` projects on the orthonormal `basis`."""
    device = hidden[0].device
    # Projecting before mixing keeps no copy of the activations.
    with torch.autocast(device.type, enabled=False):
        weighted = basis.to(device) * mix.to(device)[:, None, None]
        parts = [states.to(device).float() @ columns for states, columns in zip(hidden, weighted, strict=True)]
        return torch.stack(parts).sum(dim=0).norm(dim=-1)


@dataclass(frozen=True)
class Seen:
    """The tokens of all examples of a pass stand in one list. An example is a prompt and its translation."""

    hidden: Mapping[str, Float[Tensor, "token d_model"]]
    source: Bool[Tensor, "example token"]  # the sentence to translate, without the prompt around it
    target: Bool[Tensor, "example token"]  # its translation, without the token that ends it
    basis: Float[Tensor, "d_model rank"]
    mix: Mapping[str, float]
    run_alone: Callable[[int], Float[Tensor, "example vocab"]]  # from 0 for the source, or 1 for the target
    asked: set[str] = field(default_factory=set, repr=False, compare=False)  # the methods that the loss has called

    def __getitem__(self, point: str) -> Float[Tensor, "token d_model"]:
        if point not in self.hidden:
            raise DialocError(f"The loss reads {point}, which is not among its arm's points.")
        return self.hidden[point].float()

    def mean(self, point: str, sentence: Literal["source", "target"]) -> Float[Tensor, "example d_model"]:
        """Each example's mean over the tokens of one of its two sentences."""
        check_choice("sentence", sentence, ("source", "target"))
        marks = getattr(self, sentence).to(self[point])
        return marks @ self[point] / marks.sum(dim=1, keepdim=True).clamp_min(1)

    def logits(self, sentence: Literal["source", "target"]) -> Float[Tensor, "example vocab"]:
        """For the token after one of each example's two sentences, read as a text of its own. It takes a pass."""
        check_choice("sentence", sentence, ("source", "target"))
        return self.run_alone(int(sentence == "target"))

    def projection(self) -> Float[Tensor, " token"]:
        """The decoupling penalty of each token, on what the arm is aimed at."""
        self.asked.add("projection")
        hidden = [self.hidden[point] for point in self.mix]
        return projection_sizes(hidden, self.basis, torch.tensor(list(self.mix.values())))
