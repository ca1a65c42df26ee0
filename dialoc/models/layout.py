"""Where each token of each sentence lies in a batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from os.path import commonprefix
from typing import Self

import torch
from jaxtyping import Bool, Int
from torch import Tensor

Tokens = Sequence[int]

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

    def __getitem__(self, index: tuple[slice | Tensor, slice] | Tensor) -> Self:
        return replace(self, **{name: value[index] for name, value in self._tensors().items()})  # type: ignore[arg-type]

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: value.to(device) for name, value in self._tensors().items()})  # type: ignore[arg-type]

    def grown(self) -> Self:
        """With one generated token more in each row."""
        grown = {name: torch.cat([value, value[:, -1:]], dim=1) for name, value in self._tensors().items()}
        grown["positions"][:, -1] += 1
        return replace(self, **grown)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Batch:
    ids: Int[Tensor, "batch slot"]
    layout: Layout
    ends: Int[Tensor, "batch end"]  # the slots whose prediction matters
    visible: Bool[Tensor, "batch slot slot"] | None = None  # None: one causal sentence a row
    live: Sequence[int] | None = None  # for each block, how many leading slots it must compute

    def at_ends(self, activation: Tensor) -> Tensor:
        """[batch, slot, ...] -> [batch, end, ...]"""
        ends = self.ends.to(activation.device)
        return activation[torch.arange(len(ends), device=ends.device)[:, None], ends]


def padded(
    sentences: Sequence[Tokens], numbers: Sequence[int] | None = None, *, call: object = None, pad_left: bool = False
) -> Batch:
    """One sentence a row."""
    layout = replace(Layout.of([len(tokens) for tokens in sentences], numbers, pad_left=pad_left), call=call)
    ids = torch.zeros_like(layout.positions)
    ids[layout.real] = torch.tensor([token for tokens in sentences for token in tokens])
    return Batch(ids, layout, layout.last.int().argmax(dim=1, keepdim=True))


def shared_prefix(first: Tokens, second: Tokens) -> int:
    """How many leading tokens two sentences can have in common. Each keeps a last token of its own."""
    return len(commonprefix([list(first[:-1]), list(second[:-1])]))


def forked(pairs: Sequence[tuple[Tokens, Tokens]], births: Sequence[int], n_layers: int, *, share: bool) -> Batch:
    """One row for each (target, source): both sentences, then a fork of the target's last token for each birth.

    A birth is the first block in which that fork differs from the token it copies; `births` is ascending.
    The batch's ends are the target's last token, the source's, and the forks. With `share`, the tokens
    that both sentences begin with are laid out once.
    """
    shared = [shared_prefix(target, source) * share for target, source in pairs]
    text = max(len(target) + len(source) - n for (target, source), n in zip(pairs, shared, strict=True))
    width = text + len(births)
    ids, positions, lengths = torch.zeros(3, len(pairs), width, dtype=torch.long)
    visible = torch.eye(width, dtype=torch.bool).repeat(len(pairs), 1, 1)
    causal = torch.ones(width, width, dtype=torch.bool).tril()
    ends = []
    for row, ((target, source), n) in enumerate(zip(pairs, shared, strict=True)):
        middle = len(target)
        end = middle + len(source) - n
        ids[row, :end] = torch.tensor([*target, *source[n:]])
        positions[row, :end] = torch.tensor([*range(middle), *range(n, len(source))])
        lengths[row, :middle], lengths[row, middle:end] = middle, len(source)
        visible[row, :end, :end] = causal[:end, :end]
        visible[row, middle:end, n:middle] = False
        ids[row, text:], positions[row, text:], lengths[row, text:] = target[-1], middle - 1, middle
        visible[row, text:, : middle - 1] = True
        ends.append([middle - 1, end - 1, *range(text, width)])
    fork = (torch.arange(width) >= text).expand(len(pairs), -1)
    live = [text + sum(birth <= layer for birth in births) for layer in range(n_layers)]
    return Batch(ids, Layout(positions, lengths, lengths > 0, fork), torch.tensor(ends), visible, live)


def plan_batches(sizes: Sequence[int], budget: int) -> list[list[int]]:
    """Indices in batches of at most `budget` padded tokens, longest first. A batch has at least one row."""
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    batches: list[list[int]] = []
    padding = 0
    for index in order:
        width = sizes[batches[-1][0]] if batches else 0
        padding += width - sizes[index]
        if batches and width * (len(batches[-1]) + 1) <= budget and padding <= max(_PASS_COST, budget // 16):
            batches[-1].append(index)
        else:
            batches.append([index])
            padding = 0
    return batches
