"""A batch of examples without padding, in which a prompt's shared beginning is computed once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from dialoc.decoupling.tasks import Example
from dialoc.models.architecture import Architecture

_ROW_TOKENS = 768  # attention's cost grows with the square of a row


@dataclass(frozen=True)
class Packed:
    """A slot that several examples share counts once for each of them."""

    examples: Sequence[Example]
    ids: Int[Tensor, "row slot"]
    positions: Int[Tensor, "row slot"]
    visible: Bool[Tensor, "row slot slot"] | None  # None: one example a row
    holds: Bool[Tensor, "example token"]  # tokens are the slots of all rows, in one list
    scored: Int[Tensor, " label"]  # the tokens that predict an answer's token
    labels: Int[Tensor, " label"]

    def marks(self, span: str) -> Bool[Tensor, "example token"]:
        """The tokens of each example's `Example.span`."""
        spans = [example.span(span) for example in self.examples]
        starts, stops = torch.tensor([[own.start, own.stop] for own in spans]).T[..., None]
        return self.holds & (starts <= self.positions.flatten()) & (self.positions.flatten() < stops)


def _lay_out(examples: Sequence[Example], full: float) -> tuple[list[list[int]], dict[int, tuple[int, list[int]]]]:
    """Rows of tokens, each closed once it holds `full`; and by an example's number, its row and its tokens' slots."""
    rows: list[list[int]] = []
    paths: dict[int, tuple[int, list[int]]] = {}
    previous = 0
    for number in sorted(range(len(examples)), key=lambda number: examples[number].prompt):
        example = examples[number]
        shared: list[int] = []
        if rows and len(rows[-1]) < full:
            shared = paths[previous][1][: len(commonprefix([examples[previous].prompt, example.prompt]))]
        else:
            rows.append([])
        start = len(rows[-1])
        rows[-1] += (example.prompt + example.answer)[len(shared) :]
        paths[number] = len(rows) - 1, [*shared, *range(start, len(rows[-1]))]
        previous = number
    return rows, paths


def pack(examples: Sequence[Example], *, share: bool) -> Packed:
    rows, paths = _lay_out(examples, math.inf if share else 0)
    if share and (total := len(rows[0])) > _ROW_TOKENS:
        # Rows of equal length, since all are padded to the longest. The margin is for each row's own prefix.
        margin = min(len(example.prompt) for example in examples)
        rows, paths = _lay_out(examples, total / math.ceil(total / _ROW_TOKENS) + margin)
    width = max(map(len, rows))
    ids = torch.tensor([row + [0] * (width - len(row)) for row in rows])
    positions, holds = torch.zeros_like(ids), torch.zeros(len(examples), ids.numel(), dtype=torch.bool)
    visible = torch.eye(width, dtype=torch.bool).repeat(len(rows), 1, 1) if share else None
    scored, labels = [], []
    for number, (row, path) in paths.items():
        example, slots = examples[number], torch.tensor(path)
        positions[row, slots] = torch.arange(len(path))
        holds[number, row * width + slots] = True
        if visible is not None:
            visible[row, slots[:, None], slots] = torch.ones(len(path), len(path), dtype=torch.bool).tril()
        scored += [row * width + slot for slot in path[len(example.prompt) - 1 : -1]]
        labels += example.answer
    return Packed(examples, ids, positions, visible, holds, torch.tensor(scored), torch.tensor(labels))


class Scorer:
    """The language-model loss of packed examples, with logits only where an answer's token is predicted."""

    def __init__(self, model: Any, examples: Sequence[Example]) -> None:
        self._model, self._architecture = model, Architecture.of(model)
        self._head = model.get_output_embeddings()
        # Some architectures ignore position ids or take no 4D mask. They get one padded example a row.
        by_length = sorted(examples, key=lambda example: len(example.prompt) + len(example.answer))
        sample = [by_length[0], by_length[-1]]
        with torch.no_grad():
            expected = self.losses(model.eval(), pack(sample, share=False))
            try:
                gap = float((self.losses(model, pack(sample, share=True)) - expected).abs().max())
            except (RuntimeError, ValueError, TypeError, IndexError):
                gap = float("inf")
        self.share = gap < (1e-3 if model.dtype == torch.float32 else 0.2)

    def losses(self, wrapped: Any, batch: Packed) -> Float[Tensor, " label"]:
        """`wrapped` is the model under any LoRA, mixed-precision and distributed wrappers."""
        device = self._model.device
        inputs: dict[str, Any] = {
            "input_ids": batch.ids.to(device),
            "attention_mask": batch.holds.any(dim=0).view_as(batch.ids).long().to(device),
        }
        if batch.visible is not None:
            inputs["position_ids"] = positions = batch.positions.to(device)
            inputs["attention_mask"] = self._architecture.attention_mask(
                batch.visible.to(device), positions, self._model.dtype
            )
        scored = batch.scored.to(device)
        with self._head.register_forward_pre_hook(lambda _, args: (args[0].flatten(0, 1)[scored][None],)):
            logits = wrapped(**inputs, use_cache=False).logits[0]
        return torch.nn.functional.cross_entropy(logits.float(), batch.labels.to(device), reduction="none")
