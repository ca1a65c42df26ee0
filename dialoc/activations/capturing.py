"""Captures a data set's activations, through the store."""

import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from dialoc import work
from dialoc.activations import pooling
from dialoc.activations import store as stores
from dialoc.contrasts import Contrast, Corpus
from dialoc.errors import DialocError, check_choice, check_index
from dialoc.models.hooked import HookedModel
from dialoc.models.layout import Batch, padded
from dialoc.models.pairs import MAX_TOKENS, tokenize_corpus, tokenize_pairs
from dialoc.models.points import point, residual_points

log = logging.getLogger(__name__)

Protocol = Literal["controlled", "paper"]
Sentence = tuple[int, ...]
EMBEDDINGS = point(0, "resid_pre")


@dataclass(frozen=True)
class TokenActivations:
    """Some or all tokens of one sentence."""

    ids: Int[Tensor, " token"]
    positions: Int[Tensor, " token"]
    values: Float[Tensor, "token point width"]
    ordinary: Bool[Tensor, "token point"]  # neither the first token nor a norm outlier


@dataclass(frozen=True, eq=False)
class Activations:
    """Float32, on the CPU. A side is `a` or `b` of a contrast, or a variety of a corpus."""

    data: Contrast | Corpus  # the usable rows
    sides: tuple[str, ...]
    points: tuple[str, ...]
    protocol: Protocol
    mean: Float[Tensor, "side sentence point width"]
    last: Float[Tensor, "side sentence point width"]
    token_counts: Int[Tensor, "side sentence"]
    outliers: Int[Tensor, "side sentence point"]  # tokens left out of `mean` for their norm
    skipped: dict[str, str]
    _tokens: Callable[[int, int], TokenActivations] | None = field(default=None, repr=False)

    @property
    def layers(self) -> dict[int, int]:
        """For each layer whose output was captured, its index on the `point` axis."""
        numbers = {name: int(name.split(".")[1]) for name in self.points}
        return {layer: index for index, (name, layer) in enumerate(numbers.items()) if name == point(layer)}

    @property
    def texts(self) -> list[Sequence[str]]:
        data = self.data
        return [data.texts_a, data.texts_b] if isinstance(data, Contrast) else list(data.columns.values())

    def index(self, layer: int) -> int:
        if layer not in self.layers:
            check_index("layer", layer, max(self.layers, default=0) + 1)
            raise DialocError(f"The output of layer {layer} was not captured.")
        return self.layers[layer]

    def tokens(self, side: int, sentence: int) -> TokenActivations:
        """Read from disk on each call."""
        if self._tokens is None:
            raise DialocError("Single tokens were not captured. Pass tokens=True to `capture`.")
        return self._tokens(side, sentence)

    def to_frame(self) -> pd.DataFrame:
        index = pd.MultiIndex.from_product([self.sides, self.points], names=["side", "point"])
        columns = {
            "mean_norm": self.mean.norm(dim=-1).mean(dim=1).flatten(),
            "last_norm": self.last.norm(dim=-1).mean(dim=1).flatten(),
            "outlier_tokens": self.outliers.sum(dim=1).flatten(),
        }
        return pd.DataFrame({name: values.numpy() for name, values in columns.items()}, index).reset_index()


class Capturer:
    """Computes what the store lacks for one model and set of hook points."""

    def __init__(self, model: HookedModel, points: Sequence[str], tokens: bool | int, seed: int, store: bool) -> None:
        for name in points:
            model.check_point(name)
        self._model, self._points, self._sample, self._seed = model, list(points), tokens, seed
        about = {"model": model.name, "dtype": str(model.dtype), "points": self._points}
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
        if self._sample is True:
            return torch.arange(len(sentence))
        order = np.random.default_rng([self._seed, *sentence]).permutation(len(sentence))
        return torch.from_numpy(np.sort(order[: self._sample]))

    def _read(self, batch: Batch, slots: Tensor | None, name: str, activation: Tensor) -> tuple[Tensor, ...]:
        if activation.shape[:2] != batch.ids.shape or activation.ndim < 3:
            raise DialocError(f"{name} has no single activation for each token, so it cannot be captured.")
        activation, real = activation.flatten(2).float(), batch.layout.real
        norms = pooling.token_norms(activation, real)
        # The data set's median is not known yet. A sentence's own nearly always picks the same tokens.
        guess = pooling.ordinary(norms, norms.nanmedian(dim=1).values)
        means = pooling.masked_mean(activation, real), pooling.masked_mean(activation, guess)
        read = (*means, batch.at_ends(activation)[:, 0], norms.nan_to_num(), guess)
        return read if slots is None else (*read, replace(batch, ends=slots).at_ends(activation))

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

        missing = [sentence for sentence in dict.fromkeys(sentences) if not stored(sentence)]
        self.check_room(missing)
        for number, (indices, batch) in enumerate(work.track(label, self._model.batches(missing))):
            chosen = [self._positions(missing[index]) for index in indices] if self._sample else None
            slots = torch.nn.utils.rnn.pad_sequence(chosen, batch_first=True) if chosen else None
            # Stored sentences are left out, so a row's number no longer says which text it is.
            batch = replace(batch, layout=replace(batch.layout, sentences=None))
            found = self._model.run(batch, {name: partial(self._read, batch, slots, name) for name in self._points})
            mean, trimmed, last, norms, guess, *values = self._stacked(found)  # type: ignore[arg-type]
            if number == 0 and mean.shape[-1] > self._model.d_model:
                self.check_room(missing, mean.shape[-1])
            for row, index in enumerate(indices):
                size = len(missing[index])
                entry = {"mean": mean[row], "trimmed": trimmed[row], "last": last[row]}
                self._pooled.put(missing[index], entry | {"norms": norms[row, :, :size], "kept": guess[row, :, :size]})
                if chosen:
                    own = values[0][row, :, : len(chosen[row])].transpose(0, 1)
                    self._per_token.put(missing[index], {"positions": chosen[row], "values": own})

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
            name: lambda activation, mask=mask: pooling.masked_mean(activation.flatten(2), mask[None])[0]
            for name, mask in zip(self._points, kept, strict=True)
        }
        found = self._model.run(padded([sentence]), reads)  # type: ignore[arg-type]
        mean = torch.stack([found[name].cpu() for name in self._points])
        self._trimmed.put(key, {"mean": mean})
        return mean

    def medians(self, sentences: Sequence[Sentence]) -> Float[Tensor, " point"]:
        # Filled in place: thousands of small tensors between large freed ones would fragment the heap.
        norms, end = torch.empty(len(self._points), sum(map(len, sentences))), 0
        for sentence in sentences:
            norms[:, end : (end := end + len(sentence))] = self.pooled(sentence)["norms"]
        return norms.median(dim=1).values

    def tokens(self, sentence: Sentence, medians: Float[Tensor, " point"]) -> TokenActivations:
        entry = self._entry(self._per_token, sentence)
        positions, values = entry["positions"], entry["values"]
        usual = (values.norm(dim=-1) <= pooling.OUTLIER_FACTOR * medians) & (positions[:, None] > 0)
        return TokenActivations(torch.tensor(sentence)[positions], positions, values, usual)


def capture(
    model: HookedModel,
    data: Contrast | Corpus,
    *,
    points: Sequence[str] | None = None,
    protocol: Protocol = "controlled",
    tokens: bool | int = False,
    seed: int = 0,
    store: bool = True,
    max_tokens: int = MAX_TOKENS,
) -> Activations:
    """Mean and last-token activations at `points`: by default the first block's input and every block's output.

    The `paper` mean is over all tokens. The `controlled` one leaves out the first token, and tokens over 10
    times the median norm at that point. `tokens` also keeps single tokens on disk: all, or a seeded number
    from each sentence. The store is bypassed while any hook is active.
    """
    check_choice("protocol", protocol, ("controlled", "paper"))
    if isinstance(data, Contrast):
        pairs = tokenize_pairs(model, data, max_tokens)
        data, columns, skipped = pairs.contrast, {"a": pairs.a, "b": pairs.b}, pairs.skipped
    else:
        data, columns, skipped = tokenize_corpus(model, data, max_tokens)
    points = [points] if isinstance(points, str) else points or residual_points(model.n_layers)
    points = tuple(dict.fromkeys(points))
    sentences = [tuple(ids) for column in columns.values() for ids in column]
    capturer = Capturer(model, points, tokens, seed, store)
    capturer.fill(sentences, f"Capturing {data.name}")

    medians = capturer.medians(sentences)
    mean, last = torch.empty(2, len(sentences), *capturer.pooled(sentences[0])["mean"].shape)
    outliers = torch.zeros(len(sentences), len(points), dtype=torch.long)
    for number, sentence in enumerate(sentences):
        entry = capturer.pooled(sentence)
        mean[number], last[number] = entry["mean"], entry["last"]
        if protocol == "controlled":
            kept = pooling.ordinary(entry["norms"], medians)
            mean[number] = entry["trimmed"] if torch.equal(kept, entry["kept"]) else capturer.mean_over(sentence, kept)
            outliers[number] = (~kept[:, 1:]).sum(dim=1)

    shape = (len(columns), len(data))
    counts = torch.tensor([len(sentence) for sentence in sentences])
    by_side = (values.unflatten(0, shape) for values in (mean, last, counts, outliers))

    def read_tokens(side: int, sentence: int) -> TokenActivations:
        return capturer.tokens(sentences[np.ravel_multi_index((side, sentence), shape)], medians)

    return Activations(data, tuple(columns), points, protocol, *by_side, skipped, read_tokens if tokens else None)  # type: ignore[call-arg,arg-type]
