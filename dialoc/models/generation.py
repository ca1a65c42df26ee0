"""Batched generation under hooks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from dialoc import fast_paths, work
from dialoc.errors import DialocError, check_positive
from dialoc.models import sampling
from dialoc.models.beginnings import Beginning
from dialoc.models.checked import CheckedPath
from dialoc.models.encoders import Encoder
from dialoc.models.engine import Engine
from dialoc.models.layout import Batch, Tokens, padded
from dialoc.models.roomy_cache import make_roomy
from dialoc.models.tokens import continuation_text


@dataclass(frozen=True)
class Completion:
    text: str
    finished: bool  # False: cut off at `max_new_tokens`


def end_tokens(generation_config: Any, tokenizer: Any) -> set[int]:
    """Those that the model's makers name."""
    listed = getattr(generation_config, "eos_token_id", None)
    return {*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id} - {None}


class _Rows:
    """The texts of a batch that are still being written."""

    def __init__(self, model: Engine, batch: Batch, cache: Any, cached_before: int = 0) -> None:
        self._model, self._ids, self._layout = model, batch.ids, batch.layout
        self._cache, self._cached_before = cache, cached_before
        self._unread = slice(None)
        if cache is not None:
            make_roomy(cache)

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
        self._uncached = "use_cache is off" * (not use_cache) or "the model is remote" * bool(model.remote)
        self._beginning = Beginning(model, [ids[:-1] for ids in prompts], max(map(len, prompts), default=0) + room)
        paths = "after their beginning", "each run whole"
        self._path = CheckedPath(model, "prompts", paths, model.refusals.of_caches)

    def _batch(self, indices: list[int], skipped: int) -> Batch:
        batch = padded([self._prompts[index][skipped:] for index in indices], indices, call=self._call, pad_left=True)
        return replace(batch, layout=replace(batch.layout, new_tokens=self._room))

    def _after_beginning(self, indices: list[int]) -> tuple[_Rows, Tensor]:
        skipped = len(self._beginning)
        batch = self._beginning.before(self._batch(indices, skipped))
        rows = _Rows(self._model, batch, self._beginning.cache(len(indices)), skipped)
        final = rows.final()
        shortest = self._prompts[indices[-1]]  # padding now lies inside it, which some models cannot pass over
        self._path.check_alone(shortest, len(shortest), final[-1], kind=bool(batch.layout.real.all()))
        return rows, final

    def _why_uncached(self, length: int) -> str:
        model = self._model
        is_rescaled_on_the_way = length <= model.rescaled_after < length + self._room
        return self._uncached or model.why_alone(length + self._room if is_rescaled_on_the_way else 0)

    def _whole(self, indices: list[int], cache: Any) -> tuple[_Rows, Tensor]:
        rows = _Rows(self._model, self._batch(indices, 0), cache)
        return rows, rows.final()

    def start(self, indices: list[int]) -> tuple[_Rows, Float[Tensor, "row d_model"]]:
        """`indices` has the longest prompt first."""
        cause = self._why_uncached(len(self._prompts[indices[0]]))
        fast_paths.note("generation", "without a cache" if cause else "with a cache", cause)
        whole = partial(self._whole, indices, None if cause else self._model.new_cache())
        if cause or not self._beginning:
            return whole()
        return self._path.run(partial(self._after_beginning, indices), whole)


def _plan(model: Engine, prompts: Sequence[Tokens], room: int) -> list[list[int]]:
    """A step holds one token a row, so the prompts and the cache limit the rows. The longest prompt is first."""
    longest = max(map(len, prompts))
    fitting = min(4 * model.batch_tokens // longest, 8 * model.batch_tokens // (longest + room))
    size = 1 if model.why_alone(longest + room) else max(1, fitting)
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    return [part.tolist() for part in np.array_split(order, math.ceil(len(order) / size))]


def complete(
    model: Engine,
    prompts: Sequence[Tokens],
    *,
    max_new_tokens: int | Sequence[int] = 40,
    temperature: float = 0.0,
    seed: int = 0,
    stop: str | None = None,
    use_cache: bool = True,
    encoder: Encoder | None = None,
    draws: Sequence[int] = (),
    kept_as: str = "",
) -> list[Completion]:
    """`encoder` is the one that made the prompts, and by default the model's. It knows what ends their text or turn.

    Prompts with the same number in `draws` are sampled with the same noise. By default each has its own.
    With a label in `kept_as`, a command keeps each finished batch, and divides them between its processes.
    """
    room = [max_new_tokens] * len(prompts) if isinstance(max_new_tokens, int) else max_new_tokens
    check_positive(max_new_tokens=min(room, default=1))
    if not 0 <= temperature < math.inf:
        raise DialocError(f"The temperature must be 0 or more, not {temperature}.")
    if not prompts:
        return []
    model.check_lengths(prompts, room)
    encoder = encoder or model.encoder
    ends = end_tokens(model.generation_config, model.tokenizer) | encoder.end_tokens
    stops = [text for text in (stop, encoder.end_text) if text]
    draws = list(draws or range(len(prompts)))
    seeds = sampling.seeds_for(max(draws) + 1, seed)[draws]
    starter = _Starter(model, prompts, max(room), use_cache)

    def text_of(tokens: np.ndarray) -> str:
        return continuation_text(model.tokenizer, tokens[tokens >= 0].tolist())

    def write(indices: list[int]) -> work.Step:
        written, finished = np.full((len(indices), max(room)), -1), np.zeros(len(indices), dtype=bool)
        (rows, final), live = starter.start(indices), list(range(len(indices)))
        for step in range(max(room)):
            parts = zip(final.split(model.readout_rows), seeds[indices][live].split(model.readout_rows), strict=True)
            chosen = [sampling.choose(model.readout(hidden), temperature, keys, step) for hidden, keys in parts]
            tokens = torch.cat(chosen).tolist()
            for row, token in zip(live, tokens, strict=True):
                written[row, step] = -1 if token in ends else token
                finished[row] = token in ends or any(text in text_of(written[row]) for text in stops)
            going = torch.tensor([not finished[row] and step + 1 < room[indices[row]] for row in live])
            if not going.any():
                break
            live = list(compress(live, going))
            rows.extend(tokens, going)
            final = rows.final()
        return {"written": written, "finished": finished}

    plan = _plan(model, prompts, max(room))
    if kept_as:
        done = work.in_batches(kept_as, plan, write, key=[prompts, room, draws, seed, temperature, stop])
    else:
        done = work.joined(write(indices) | {work.INDICES: indices} for indices in work.track("Generating", plan))
    texts = list(map(text_of, done["written"]))
    for ending in stops:
        texts = [text.split(ending)[0] for text in texts]
    return list(map(Completion, texts, done["finished"].tolist()))
