"""Captures a data set's activations, through the store."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from torch import Tensor

from dialoc.activations import pooling
from dialoc.activations.capturer import Capturer, TokenActivations
from dialoc.contrasts import Contrast, Corpus
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.units import units_of
from dialoc.errors import DialocError, check_index
from dialoc.models.hooked import HookedModel
from dialoc.models.pairs import MAX_TOKENS, tokenize_corpus, tokenize_pairs
from dialoc.models.points import point, residual_points
from dialoc.protocols import Protocol, ProtocolName, protocol_of
from dialoc.results import Finding, Result
from dialoc.signature import Signature

EMBEDDINGS = point(0, "resid_pre")


@dataclass(frozen=True, eq=False)
class Activations(Result):
    """Float32, on the CPU. A side is `a` or `b` of a contrast, or a variety of a corpus."""

    data: Contrast | Corpus  # the usable rows
    sides: tuple[str, ...]
    points: tuple[str, ...]
    protocol: ProtocolName
    mean: Float[Tensor, "side sentence point width"]
    last: Float[Tensor, "side sentence point width"]
    token_counts: Int[Tensor, "side sentence"]
    outliers: Int[Tensor, "side sentence point"]  # tokens left out of `mean` for their norm
    skipped: dict[str, str]
    _tokens: Callable[[int, int], TokenActivations] | None = field(default=None, repr=False)
    origin: Signature | None = field(default=None, repr=False)  # the model

    @property
    def choices(self) -> Protocol:
        return protocol_of(self.protocol)

    @property
    def layers(self) -> dict[int, int]:
        """For each layer whose output was captured, its index on the `point` axis."""
        numbers = {name: int(name.split(".")[1]) for name in self.points}
        return {layer: index for index, (name, layer) in enumerate(numbers.items()) if name == point(layer)}

    @property
    def texts(self) -> list[Sequence[str]]:
        data = self.data
        return [data.texts_a, data.texts_b] if isinstance(data, Contrast) else list(data.columns.values())

    def units(self, side: int = 0, other: int = 1) -> list[str]:
        """Each row's unit, for a test between two sides."""
        data = self.data
        return units_of(data if isinstance(data, Contrast) else data.contrast(self.sides[side], self.sides[other]))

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

    def _draw(self, axes: Axes) -> None:
        for side, rows in self.to_frame().groupby("side", sort=False):
            axes.plot(rows["mean_norm"].to_numpy(), label=side)
        axes.set(xlabel="Hook point, in the order captured", ylabel="Norm of a sentence's mean")

    def _findings(self) -> Iterable[Finding]:
        return ()  # a capture claims nothing


def capture(
    model: HookedModel,
    data: "Pairs | Corpus",
    *,
    points: Sequence[str] | None = None,
    protocol: ProtocolName = "controlled",
    tokens: bool | int = False,
    seed: int = 0,
    store: bool = True,
    max_tokens: int = MAX_TOKENS,
) -> Activations:
    """Captures each sentence's mean and last-token activations.

    Args:
        model: The model. While any hook is active, the store is bypassed.
        data: A `Contrast`, a list of pairs of strings, a DataFrame of pairs, or a `Corpus`.
        points: The hook points; by default the first block's input and every block's output.
        protocol: The "paper" mean is over all tokens. The "controlled" one leaves out the first token, and tokens
            over 10 times the median norm at that point.
        tokens: Also keeps single tokens on disk: all of them, or this many from each sentence.
        seed: Chooses those tokens.
        store: Whether to read and write the activation store.
        max_tokens: Longer pairs are skipped and counted.
    """
    trims = protocol_of(protocol).trims_means
    if isinstance(data, Corpus):
        data, columns, skipped = tokenize_corpus(model, data, max_tokens)
    else:
        pairs = tokenize_pairs(model, as_contrast(data), max_tokens)
        data, columns, skipped = pairs.contrast, {"a": pairs.a, "b": pairs.b}, pairs.skipped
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
        if trims:
            kept = pooling.ordinary(entry["norms"], medians)
            mean[number] = entry["trimmed"] if torch.equal(kept, entry["kept"]) else capturer.mean_over(sentence, kept)
            outliers[number] = (~kept & ~entry["norms"].isnan())[:, 1:].sum(dim=1)

    shape = (len(columns), len(data))
    counts = torch.tensor([len(model.encoder.own(sentence)) for sentence in sentences])
    by_side = (values.unflatten(0, shape) for values in (mean, last, counts, outliers))

    def read_tokens(side: int, sentence: int) -> TokenActivations:
        return capturer.tokens(sentences[np.ravel_multi_index((side, sentence), shape)], medians)

    reader = read_tokens if tokens else None
    return Activations(data, tuple(columns), points, protocol, *by_side, skipped, reader, model.signature)  # type: ignore[call-arg]
