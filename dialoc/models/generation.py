"""Batched generation under hooks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from dialoc import work
from dialoc.errors import DialocError, check_positive
from dialoc.models.beginnings import Beginning
from dialoc.models.engine import Engine
from dialoc.models.layout import Batch, Tokens, padded
from dialoc.models.self_check import check_same, may_be_the_layout
from dialoc.models.tokens import continuation_text


@dataclass(frozen=True)
class Completion:
    text: str
    finished: bool  # False: cut off at `max_new_tokens`


def end_tokens(model: Any, tokenizer: Any) -> set[int]:
    listed = getattr(model.generation_config, "eos_token_id", None)
    return {*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id} - {None}


def _choose(logits: Float[Tensor, "row vocab"], temperature: float, generators: Sequence[torch.Generator]) -> list[int]:
    """Chooses on the logits' device. The noise is drawn on the CPU, so that every device samples the same text."""
    if temperature:
        noise = torch.stack([torch.empty(logits.shape[1]).exponential_(generator=own) for own in generators])
        logits = (logits / temperature).softmax(dim=-1) / noise.to(logits.device)
    return logits.argmax(dim=-1).tolist()


class _Rows:
    """The texts of a batch that are still being written."""

    def __init__(self, model: Engine, batch: Batch, cache: Any, cached_before: int = 0) -> None:
        self._model, self._ids, self._layout = model, batch.ids, batch.layout
        self._cache, self._cached_before = cache, cached_before
        self._unread = slice(None)

    def final(self) -> Float[Tensor, "row d_model"]:
        """The last block's output at each row's last token."""
        mask = pad(self._layout.real.long(), (self._cached_before, 0), value=1)
        inputs: dict[str, Any] = {"attention_mask": mask.to(self._model.device)}
        if self._cache is not None:
            inputs |= {"past_key_values": self._cache, "use_cache": True}
        batch = Batch(self._ids[:, self._unread], self._layout[:, self._unread], torch.empty(0))
        return self._model.final_residual(batch, lambda hidden: hidden[:, -1], inputs=inputs)

    def extend(self, tokens: Sequence[int], going: Bool[Tensor, " row"]) -> None:
        self._ids = torch.cat([self._ids, torch.tensor(tokens)[:, None]], dim=1)[going]
        self._layout = self._layout.grown()[going]
        if self._cache is not None:
            self._unread = slice(-1, None)
            if not going.all():
                self._cache.reorder_cache(going.nonzero()[:, 0].to(self._model.device))


class _Starter:
    """Runs prompts. Their common beginning is run once, for as long as that passes its check."""

    def __init__(self, model: Engine, prompts: Sequence[Tokens], room: int, use_cache: bool) -> None:
        self._model, self._prompts, self._room, self._call = model, prompts, room, object()
        self._caches = use_cache and not (model.has_raw_hooks or model.remote)
        self._beginning = Beginning(model, [ids[:-1] for ids in prompts], max(map(len, prompts), default=0) + room)
        self._shares, self._is_checked = self._caches and bool(self._beginning), False

    def _batch(self, indices: list[int], skipped: int) -> Batch:
        batch = padded([self._prompts[index][skipped:] for index in indices], indices, call=self._call, pad_left=True)
        return replace(batch, layout=replace(batch.layout, new_tokens=self._room))

    def _after_beginning(self, indices: list[int]) -> tuple[_Rows, Tensor]:
        skipped = len(self._beginning)
        batch = self._beginning.before(self._batch(indices, skipped))
        rows = _Rows(self._model, batch, self._beginning.cache(len(indices)), skipped)
        final = rows.final()
        if not self._is_checked:  # padding now lies inside the shortest prompt, which some models cannot pass over
            alone = self._model.final_residual(padded([self._prompts[indices[-1]]]), lambda x: x[0, -1].clone())
            check_same(self._model.dtype, final[-1], alone)
            self._is_checked = not batch.layout.real.all()
        return rows, final

    def start(self, indices: list[int]) -> tuple[_Rows, Float[Tensor, "row d_model"]]:
        """`indices` has the longest prompt first."""
        if self._shares:
            try:
                return self._after_beginning(indices)
            except Exception as error:
                if not may_be_the_layout(error):
                    raise
                self._shares = False
        rows = _Rows(self._model, self._batch(indices, 0), self._model.new_cache() if self._caches else None)
        return rows, rows.final()


def complete(
    model: Engine,
    prompts: Sequence[Tokens],
    *,
    max_new_tokens: int | Sequence[int] = 40,
    temperature: float = 0.0,
    seed: int = 0,
    stop: str | None = None,
    use_cache: bool = True,
    also_ends: Iterable[int] = (),
) -> list[Completion]:
    room = [max_new_tokens] * len(prompts) if isinstance(max_new_tokens, int) else max_new_tokens
    check_positive(max_new_tokens=min(room, default=1))
    if temperature < 0:
        raise DialocError(f"The temperature must be 0 or more, not {temperature}.")
    model.check_lengths(prompts, room)
    ends = end_tokens(model._model, model.tokenizer) | set(also_ends)
    # Each prompt has a generator of its own, so that batching cannot change what it samples.
    seeds = torch.randint(2**62, (len(prompts),), generator=torch.Generator().manual_seed(seed)).tolist()
    generators = [torch.Generator().manual_seed(value) for value in seeds]
    written: list[list[int]] = [[] for _ in prompts]
    finished = [False] * len(prompts)

    def text_of(index: int) -> str:
        return continuation_text(model.tokenizer, written[index])

    def extend(index: int, token: int) -> None:
        if token not in ends:
            written[index].append(token)
        finished[index] = token in ends or bool(stop and stop in text_of(index))

    # A step holds one token a row, so rows and not tokens set the cost here.
    size = 1 if model.has_raw_hooks else max(1, 4 * model.batch_tokens // max(map(len, prompts), default=1))
    starter = _Starter(model, prompts, max(room, default=0), use_cache)
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    for indices in work.track("Generating", [order[n : n + size] for n in range(0, len(order), size)]):
        rows, final = starter.start(indices)
        for step in range(max(room)):
            logits = model.readout(final)
            tokens = _choose(logits, temperature, [generators[index] for index in indices])
            for index, token in zip(indices, tokens, strict=True):
                extend(index, token)
            going = torch.tensor([not finished[index] and step + 1 < room[index] for index in indices])
            if not going.any():
                break
            indices = list(compress(indices, going))
            rows.extend(tokens, going)
            final = rows.final()
    texts = [text_of(index) for index in range(len(prompts))]
    return [Completion(text.split(stop)[0] if stop else text, done) for text, done in zip(texts, finished, strict=True)]
