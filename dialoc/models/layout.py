"""Where each token of each sentence lies in a batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.functional import pad

Tokens = Sequence[int]
Sentence = tuple[int, ...]

# What one more pass costs on a CPU, in tokens: the time to stream the weights through the cache.
_PASS_COST = 48


@dataclass(frozen=True)
class Layout:
    """What each slot of a batch holds. Hooks find it in `hook.ctx["layout"]`.

    A fork is a copy of a sentence's last token, and has that token's position.
    """

    positions: Int[Tensor, "batch slot"]
    lengths: Int[Tensor, "batch slot"]  # of the slot's sentence; in generation, of its prompt
    real: Bool[Tensor, "batch slot"]  # not padding
    fork: Bool[Tensor, "batch slot"]
    sentences: Int[Tensor, "batch slot"] | None = None  # index among the texts of the call
    call: object = None  # the same for all batches of one call
    new_tokens: int = 0  # how far generation may go past `lengths`
    opening: int = 0  # how many tokens of a chat template stand before each text

    @property
    def last(self) -> Bool[Tensor, "batch slot"]:
        """Slots whose prediction is read: a sentence's last token, its forks, and every generated token."""
        return self.real & (self.positions >= self.lengths - 1)

    @classmethod
    def of(cls, lengths: Sequence[int], sentences: Sequence[int] | None = None, *, pad_left: bool = False) -> Self:
        """One sentence a row."""
        width = max(lengths)
        length = torch.tensor(lengths)[:, None].expand(-1, width)
        positions = torch.arange(width) - (width - length) * pad_left
        real = (positions >= 0) & (positions < length)
        numbers = None if sentences is None else torch.tensor(sentences)[:, None].expand(-1, width)
        return cls(positions * real, length, real, torch.zeros_like(real), numbers)

    def _tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def __getitem__(self, index: tuple[slice | Tensor, slice | Tensor] | Tensor) -> Self:
        return replace(self, **{name: value[index] for name, value in self._tensors().items()})  # type: ignore[arg-type]

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: value.to(device) for name, value in self._tensors().items()})  # type: ignore[arg-type]

    def grown(self) -> Self:
        """With one generated token more in each row."""
        grown = {name: torch.cat([value, value[:, -1:]], dim=1) for name, value in self._tensors().items()}
        grown["positions"][:, -1] += 1
        return replace(self, **grown)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Sight:
    """Which slots of its row each slot sees. It is small, and the square mask is built from it on the device."""

    anchors: Int[Tensor, "batch slot"]  # the last token of a text that a slot sees, or -1
    seen_until: Int[Tensor, "batch slot"]  # a token is part of the texts of the slots from it up to this one
    chains: Int[Tensor, " slot"]  # a slot also sees itself, and the earlier ones with its number
    cached: int = 0  # how many tokens stand before the row, in a cache

    def visible(self, device: torch.device) -> Bool[Tensor, "batch slot seen"]:
        anchors, seen_until, chains = (values.to(device) for values in (self.anchors, self.seen_until, self.chains))
        slots = torch.arange(len(chains), device=device)
        in_text = (slots <= anchors[:, :, None]) & (anchors[:, :, None] < seen_until[:, None, :])
        visible = in_text | (chains[:, None] == chains).tril()
        return pad(visible, (self.cached, 0), value=True) if self.cached else visible


@dataclass(frozen=True)
class Batch:
    ids: Int[Tensor, "batch slot"]
    layout: Layout
    ends: Int[Tensor, "batch end"]  # the slots whose prediction matters
    sight: Sight | None = None  # None: one causal sentence a row
    live: Sequence[int] | None = None  # for each block, how many slots it must compute
    parents: Int[Tensor, "batch fork"] | None = None  # the slot that each fork copies; the forks end the row

    def at_ends(self, activation: Tensor) -> Tensor:
        """[batch, slot, ...] -> [batch, end, ...]"""
        ends = self.ends.to(activation.device)
        return activation[torch.arange(len(ends), device=ends.device)[:, None], ends]


def padded(
    sentences: Sequence[Tokens],
    numbers: Sequence[int] | None = None,
    *,
    call: object = None,
    pad_left: bool = False,
    prompts: Sequence[int] | None = None,
) -> Batch:
    """One sentence a row. Hooks see a sentence's tokens past its length in `prompts` as generated ones."""
    layout = replace(Layout.of([len(tokens) for tokens in sentences], numbers, pad_left=pad_left), call=call)
    if prompts is not None:
        lengths = torch.tensor(prompts)[:, None].expand_as(layout.lengths)
        layout = replace(layout, lengths=lengths, new_tokens=int((layout.lengths - lengths).max()))
    ids = torch.zeros_like(layout.positions)
    ids[layout.real] = torch.tensor([token for tokens in sentences for token in tokens])
    return Batch(ids, layout, layout.last.int().argmax(dim=1, keepdim=True))


def plan_batches(sizes: Sequence[int], budget: int, alone_after: float = math.inf) -> list[list[int]]:
    """Indices in batches of at most `budget` padded tokens, longest first. A row over `alone_after` shares none."""
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    batches: list[list[int]] = []
    padding = 0
    for index in order:
        width = sizes[batches[-1][0]] if batches else 0
        padding += width - sizes[index]
        fits = batches and width <= alone_after and width * (len(batches[-1]) + 1) <= budget
        if fits and padding <= max(_PASS_COST, budget // 16):
            batches[-1].append(index)
        else:
            batches.append([index])
            padding = 0
    return batches
