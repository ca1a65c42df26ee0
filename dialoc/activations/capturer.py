"""Computes the activations that the store lacks, and reads them back."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from dialoc import files, work
from dialoc.activations import store as stores
from dialoc.activations.pooling import OUTLIER_FACTOR, masked_mean, ordinary, token_norms
from dialoc.errors import DialocError
from dialoc.models.hooked import HookedModel
from dialoc.models.layout import Batch, padded

Sentence = tuple[int, ...]


@dataclass(frozen=True)
class TokenActivations:
    """Some or all tokens of one sentence."""

    ids: Int[Tensor, " token"]
    positions: Int[Tensor, " token"]
    values: Float[Tensor, "token point width"]
    ordinary: Bool[Tensor, "token point"]  # neither the first token nor a norm outlier


def _read(batch: Batch, is_own: Tensor, slots: Tensor | None, name: str, activation: Tensor) -> tuple[Tensor, ...]:
    if activation.shape[:2] != batch.ids.shape or activation.ndim < 3:
        raise DialocError(f"{name} has no single activation for each token, so it cannot be captured.")
    activation = activation.flatten(2).float()
    norms = token_norms(activation, is_own)
    # The data set's median is not known yet. A sentence's own nearly always picks the same tokens.
    guess = ordinary(norms, norms.nanmedian(dim=1).values)
    means = masked_mean(activation, is_own), masked_mean(activation, guess)
    read = (*means, batch.at_ends(activation)[:, 0], norms.nan_to_num(), guess)
    return read if slots is None else (*read, replace(batch, ends=slots).at_ends(activation))


class Capturer:
    """Computes what the store lacks for one model and set of hook points."""

    def __init__(self, model: HookedModel, points: Sequence[str], tokens: bool | int, seed: int, store: bool) -> None:
        for name in points:
            model.points.check(name)
        self._model, self._points, self._sample, self._seed = model, list(points), tokens, seed
        about = {"model": model.name, "dtype": str(model.dtype), "points": self._points}
        if model.encoder.opening or model.encoder.closing:
            about["template"] = files.digest([model.encoder.opening, model.encoder.closing])
        self._scratch = None
        if store and not model.hooked and (weights := model.weights()):
            folder = stores.root()
            about |= {"weights": stores.fingerprint(weights).hex(), "config": model.config_digest()}
        else:
            files_root = stores.root().with_name("scratch")
            files_root.mkdir(parents=True, exist_ok=True)
            self._scratch = tempfile.TemporaryDirectory(dir=files_root)  # lasts as long as this object
            folder = Path(self._scratch.name)
        self._pooled = stores.Shelf(folder, about | {"pooling": "mean and last"})
        self._trimmed = stores.Shelf(folder, about | {"pooling": "mean of chosen tokens"})
        kind = "every token" if tokens is True else f"{tokens} tokens a sentence, seed {seed}"
        self._per_token = stores.Shelf(folder, about | {"pooling": kind})

    def _positions(self, sentence: Sentence) -> Tensor:
        of_text = self._model.encoder.own(sentence)
        if self._sample is True:
            return torch.tensor(of_text)
        order = of_text.start + np.random.default_rng([self._seed, *sentence]).permutation(len(of_text))
        return torch.from_numpy(np.sort(order[: self._sample]))

    def _stacked(self, found: Mapping[str, Sequence[Tensor]]) -> list[Tensor]:
        if len({found[name][0].shape for name in self._points}) > 1:
            raise DialocError("These hook points differ in width. Capture each width in a call of its own.")
        parts = zip(*(found[name] for name in self._points), strict=True)
        return [torch.stack([tensor.cpu() for tensor in part], dim=1) for part in parts]

    def check_room(self, sentences: Sequence[Sentence], width: int | None = None) -> None:
        new = [s for s in sentences if s not in self._pooled or (self._sample and s not in self._per_token)]
        vectors = sum(3 + (len(self._positions(sentence)) if self._sample else 0) for sentence in new)
        self._pooled.check_room(4 * vectors * len(self._points) * (width or self._model.d_model))

    def fill(self, sentences: Sequence[Sentence], label: str) -> None:
        def stored(sentence: Sentence) -> bool:
            return bool(self._pooled.get(sentence) and (not self._sample or self._per_token.get(sentence)))

        def missing_batches() -> list[list[Sentence]]:
            missing = [sentence for sentence in dict.fromkeys(sentences) if not stored(sentence)]
            self._model.check_lengths(missing)
            self.check_room(missing)
            return [[missing[index] for index in indices] for indices in self._model.plan(list(map(len, missing)))]

        todo = work.track(label, missing_batches()) if self._scratch else work.divide(label, missing_batches)
        for number, some in enumerate(todo):
            batch = padded(some)
            chosen = [self._positions(sentence) for sentence in some] if self._sample else None
            slots = torch.nn.utils.rnn.pad_sequence(chosen, batch_first=True) if chosen else None
            is_own = self._model.encoder.own_slots(batch)
            found = self._model.run(batch, {name: partial(_read, batch, is_own, slots, name) for name in self._points})
            mean, trimmed, last, norms, guess, *values = self._stacked(found)
            norms = torch.where(is_own[:, None], norms, torch.nan)
            if number == 0 and mean.shape[-1] > self._model.d_model:
                self.check_room(sentences, mean.shape[-1])
            for row, sentence in enumerate(some):
                size = len(sentence)
                entry = {"mean": mean[row], "trimmed": trimmed[row], "last": last[row]}
                self._pooled.put(sentence, entry | {"norms": norms[row, :, :size], "kept": guess[row, :, :size]})
                if chosen:
                    by_token = values[0][row, :, : len(chosen[row])].transpose(0, 1)
                    self._per_token.put(sentence, {"positions": chosen[row], "values": by_token})

    def _entry(self, shelf: stores.Shelf, sentence: Sentence) -> dict[str, Tensor]:
        entry = shelf.get(sentence)
        if entry is None:
            raise DialocError("The activation store changed while it was in use. Repeat the command.")
        return entry

    def pooled(self, sentence: Sentence) -> dict[str, Tensor]:
        return self._entry(self._pooled, sentence)

    def mean_over(self, sentence: Sentence, kept: Bool[Tensor, "point position"]) -> Float[Tensor, "point width"]:
        key = [sentence, kept.tolist()]
        if entry := self._trimmed.get(key):
            return entry["mean"]
        reads = {
            name: lambda activation, mask=mask: masked_mean(activation.flatten(2), mask[None])[0]
            for name, mask in zip(self._points, kept, strict=True)
        }
        found = self._model.run(padded([sentence]), reads)
        mean = torch.stack([found[name].cpu() for name in self._points])
        self._trimmed.put(key, {"mean": mean})
        return mean

    def medians(self, sentences: Sequence[Sentence]) -> Float[Tensor, " point"]:
        # Filled in place: thousands of small tensors between large freed ones would fragment the heap.
        norms, end = torch.empty(len(self._points), sum(map(len, sentences))), 0
        for sentence in sentences:
            start, end = end, end + len(sentence)
            norms[:, start:end] = self.pooled(sentence)["norms"]
        return norms.nanmedian(dim=1).values

    def tokens(self, sentence: Sentence, medians: Float[Tensor, " point"]) -> TokenActivations:
        entry = self._entry(self._per_token, sentence)
        positions, values = entry["positions"], entry["values"]
        usual = (values.norm(dim=-1) <= OUTLIER_FACTOR * medians) & (positions[:, None] > 0)
        return TokenActivations(torch.tensor(sentence)[positions], positions, values, usual)
