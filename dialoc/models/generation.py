"""Batched generation under hooks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import DynamicCache

from dialoc import work
from dialoc.errors import DialocError, check_positive
from dialoc.models.layout import Batch, Tokens, padded

if TYPE_CHECKING:
    from dialoc.models.hooked import HookedModel


@dataclass(frozen=True)
class Completion:
    text: str
    finished: bool  # False: cut off at `max_new_tokens`


def chat_tokens(tokenizer: Any, message: str) -> list[int]:
    """A user's message in the model's chat template, up to where the reply begins."""
    turn = [{"role": "user", "content": message}]
    text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False, enable_thinking=False)
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def end_tokens(model: Any, tokenizer: Any) -> set[int]:
    listed = getattr(model.generation_config, "eos_token_id", None)
    return {*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id} - {None}


def complete(
    model: "HookedModel",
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
        # Decoded after the prompt's last token, as some tokenizers drop a space at the start of a text.
        lead = list(prompts[index][-1:])
        before, after = model.tokenizer.batch_decode([lead, lead + written[index]], skip_special_tokens=True)
        return after.removeprefix(before)

    def extend(index: int, logits: Tensor) -> int:
        if temperature:
            token = int(torch.multinomial((logits / temperature).softmax(-1), 1, generator=generators[index]))
        else:
            token = int(logits.argmax())
        if token not in ends:
            written[index].append(token)
        finished[index] = token in ends or bool(stop and stop in text_of(index))
        return token

    # A step holds one token a row, so rows and not tokens set the cost here.
    rows = 1 if model.has_raw_hooks else max(1, 4 * model.batch_tokens // max(map(len, prompts), default=1))
    call = object()
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    for indices in work.track("Generating", [order[n : n + rows] for n in range(0, len(order), rows)]):
        batch = padded([prompts[index] for index in indices], indices, call=call, pad_left=True)
        ids, layout = batch.ids, replace(batch.layout, new_tokens=max(room))
        cache = (
            DynamicCache(config=model._model.config)
            if use_cache and not (model.has_raw_hooks or model.remote)
            else None
        )
        for step in range(max(room)):
            fresh = slice(-1 if step and cache is not None else 0, None)
            inputs = {"attention_mask": layout.real.long().to(model.device)}
            if cache is not None:
                inputs |= {"past_key_values": cache, "use_cache": True}  # type: ignore[dict-item]
            current = Batch(ids[:, fresh], layout[:, fresh], batch.ends)
            logits = model.readout(model.final_residual(current, lambda hidden: hidden[:, -1], inputs=inputs)).cpu()
            tokens = torch.tensor([extend(index, row) for index, row in zip(indices, logits, strict=True)])
            going = torch.tensor([not finished[index] and step + 1 < room[index] for index in indices])
            if not going.any():
                break
            ids, layout = torch.cat([ids, tokens[:, None]], dim=1)[going], layout.grown()[going]
            indices = list(compress(indices, going))
            if cache is not None and not going.all():
                cache.batch_select_indices(going.nonzero()[:, 0].to(model.device))
    texts = [text_of(index) for index in range(len(prompts))]
    return [Completion(text.split(stop)[0] if stop else text, done) for text, done in zip(texts, finished, strict=True)]
