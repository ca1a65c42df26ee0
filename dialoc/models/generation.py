"""Batched generation under hooks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import DynamicCache

from dialoc import work
from dialoc.errors import DialocError, check_positive
from dialoc.models.engine import Engine
from dialoc.models.layout import Batch, Tokens, padded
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
    rows = 1 if model.has_raw_hooks else max(1, 4 * model.batch_tokens // max(map(len, prompts), default=1))
    call = object()
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    for indices in work.track("Generating", [order[n : n + rows] for n in range(0, len(order), rows)]):
        batch = padded([prompts[index] for index in indices], indices, call=call, pad_left=True)
        ids, layout = batch.ids, replace(batch.layout, new_tokens=max(room))
        cached = use_cache and not (model.has_raw_hooks or model.remote)
        cache = DynamicCache(config=model._model.config) if cached else None
        for step in range(max(room)):
            fresh = slice(-1 if step and cache is not None else 0, None)
            inputs = {"attention_mask": layout.real.long().to(model.device)}
            if cache is not None:
                inputs |= {"past_key_values": cache, "use_cache": True}  # type: ignore[dict-item]
            current = Batch(ids[:, fresh], layout[:, fresh], batch.ends)
            logits = model.readout(model.final_residual(current, lambda hidden: hidden[:, -1], inputs=inputs))
            tokens = _choose(logits, temperature, [generators[index] for index in indices])
            for index, token in zip(indices, tokens, strict=True):
                extend(index, token)
            going = torch.tensor([not finished[index] and step + 1 < room[index] for index in indices])
            if not going.any():
                break
            ids = torch.cat([ids, torch.tensor(tokens)[:, None]], dim=1)[going]
            layout = layout.grown()[going]
            indices = list(compress(indices, going))
            if cache is not None and not going.all():
                cache.reorder_cache(going.nonzero()[:, 0].to(model.device))
    texts = [text_of(index) for index in range(len(prompts))]
    return [Completion(text.split(stop)[0] if stop else text, done) for text, done in zip(texts, finished, strict=True)]
