"""How compactly each variety is encoded, and at what angle to the others."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
import scipy.linalg
import torch
from jaxtyping import Float
from matplotlib.axes import Axes
from scipy.special import log_expit
from torch import Tensor

from dialoc import work
from dialoc.activations import Activations
from dialoc.errors import DialocError
from dialoc.inference import Units
from dialoc.probes.curves import check_sample
from dialoc.probes.folds import fit_logistic
from dialoc.probes.geometry_claims import compresses
from dialoc.probes.geometry_view import draw_compression
from dialoc.probes.variational import VariationalProbe, fit_variational_probe
from dialoc.protocols import Protocol
from dialoc.results import Finding, Result
from dialoc.results.drawing import colours

_BLOCK_ENDS = (0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.0)
_STRENGTHS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)


@dataclass(frozen=True)
class Codelengths(Result):
    table: pd.DataFrame  # variety, labels (real or shuffled), the probe's measures, and the online code's
    angles: pd.DataFrame  # first, second, degrees. A variety against itself is a refit: the noise in an angle
    probes: dict[str, VariationalProbe]

    def to_frame(self) -> pd.DataFrame:
        return self.table

    def _draw(self, axes: Axes) -> None:
        draw_compression(axes, self.table, colours(self.table["variety"]))

    def _findings(self) -> Iterable[Finding]:
        return [compresses(self.table, self.angles)]


def subspace_angles(first: Float[Tensor, "width ..."], second: Float[Tensor, "width ..."]) -> list[float]:
    """Principal angles in degrees between two spans, smallest first. Two vectors have one.

    Args:
        first: A vector, or a matrix whose columns span a subspace.
        second: Another, of the same width.
    """
    spans = [each.double().reshape(len(each), -1).numpy() for each in (first, second)]
    return sorted(np.degrees(scipy.linalg.subspace_angles(*spans)).tolist())


def online_codelength(
    x: Float[np.ndarray, "example width"], labels: np.ndarray, groups: np.ndarray, seed: int
) -> float:
    """Bits to send two-class labels block by block, each under a probe fitted on the blocks before it.

    A group lies within one block. Sender and receiver both use the regularisation that has cost least so far.
    """
    random, block = np.random.default_rng(seed), np.empty(len(groups))
    shuffled = Units(groups).shuffled(lambda count: random.permutation(count).argsort())
    for rank, rows in enumerate(shuffled.values()):
        block[rows] = np.searchsorted(np.array(_BLOCK_ENDS) * len(shuffled), rank, side="right")
    bits, spent = 0.0, np.zeros(len(_STRENGTHS))
    for number in np.unique(block):
        seen, sent = block < number, block == number
        costs = np.full(len(_STRENGTHS), float(sent.sum()))
        # A probe that has seen almost nothing of one class would bet everything on the other.
        if np.bincount(labels[seen], minlength=2).min() >= 2:
            for index, strength in enumerate(_STRENGTHS):
                weights, _ = fit_logistic(x[seen], labels[seen], standardise=False, c=strength)
                midpoint = np.mean([x[seen & (labels == label)].mean(axis=0) for label in (0, 1)], axis=0)
                costs[index] = -log_expit((2 * labels[sent] - 1) * ((x[sent] - midpoint) @ weights)).sum() / math.log(2)
        bits += costs[spent.argmin()]
        spent += costs
    return float(bits)


class _Tokens:
    """The captured tokens, which stay on disk until a probe needs some."""

    def __init__(self, acts: Activations) -> None:
        self._acts = acts
        self.addresses: list[np.ndarray] = []  # for each side, rows of (side, sentence, token)
        count, total, squares = 0, torch.zeros((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)
        for side in range(len(acts.sides)):
            found = []
            for sentence in range(len(acts.data)):
                tokens = acts.tokens(side, sentence)
                usable = tokens.ordinary.all(dim=1) | (not acts.choices.trims_means)
                found += [(side, sentence, int(token)) for token in usable.nonzero()[:, 0]]
                values = tokens.values[usable].double()
                count, total, squares = count + len(values), total + values.sum(0), squares + values.square().sum(0)
            self.addresses.append(np.array(found))
        if min(map(len, self.addresses)) < 10:
            raise DialocError("A codelength needs at least 10 tokens of each variety. Capture more.")
        self._centre = (total / count).float()
        self._scale = (squares / count - (total / count).square()).clamp_min(1e-12).sqrt().float()

    def units(self, side: int) -> np.ndarray:
        return np.array(self._acts.units(side, 0 if side else 1))

    def load(self, addresses: np.ndarray) -> Float[Tensor, "example point width"]:
        values = torch.empty(len(addresses), *self._centre.shape)
        for side, sentence in np.unique(addresses[:, :2], axis=0):
            rows = np.flatnonzero((addresses[:, 0] == side) & (addresses[:, 1] == sentence))
            values[rows] = self._acts.tokens(side, sentence).values[addresses[rows, 2]]
        # One scale for all varieties, or their probes' weights would not share a space.
        return values.sub_(self._centre).div_(self._scale) if self._acts.choices.standardises else values


def _held_out_p(x: Float[np.ndarray, "example width"], labels: np.ndarray, units: np.ndarray, seed: int) -> float:
    """Does a probe that is fitted on half of the units read the labels of the others?

    A codelength alone cannot say: a sentence's tokens share their label, so remembering sentences compresses too.
    """
    held = Units(units, seed=seed).held_out_half()
    if len(set(labels[~held])) < 2:
        return math.nan
    weights, _ = fit_logistic(x[~held], labels[~held], standardise=False, c=_STRENGTHS[2])
    scores = pd.DataFrame({"unit": units[held], "label": labels[held], "score": x[held] @ weights})
    means = scores.groupby(["unit", "label"])["score"].mean().unstack().reindex(columns=[0, 1]).dropna()
    return Units(means.index, seed=seed).lead_p(means[1] - means[0])


def _fit(
    tokens: _Tokens, side: int, size: int, protocol: Protocol, seed: int, shuffled: bool
) -> tuple[VariationalProbe, float, float]:
    """The probe, the online code's bits, and the p of `_held_out_p`."""
    random = np.random.default_rng([seed, side])
    rest = np.concatenate([each for other, each in enumerate(tokens.addresses) if other != side])
    addresses = np.concatenate([random.permutation(each)[:size] for each in (rest, tokens.addresses[side])])
    labels, sentences = np.repeat([0, 1], size), addresses[:, 1]
    if shuffled:
        labels = random.permutation(labels)
    hidden = tokens.load(addresses)
    probe = fit_variational_probe(
        hidden, torch.from_numpy(labels), groups=sentences.tolist(), epochs=protocol.probe_epochs, seed=seed
    )
    # The plain mean of the layers, since the probe's own mix has seen every label.
    plain = hidden.mean(dim=1).numpy()
    online = online_codelength(plain, labels, sentences, seed) if protocol.online_code else math.nan
    return probe, online, _held_out_p(plain, labels, tokens.units(side)[sentences], seed)


def codelengths(acts: Activations, *, anchor: str | None = None, most_tokens: int = 1000, seed: int = 0) -> Codelengths:
    """Probes each variety's tokens against equally many from the rest.

    Args:
        acts: A capture made with `tokens`.
        anchor: The variety of the two controls, shuffled labels and a refit with another seed; by default the first.
        most_tokens: The most tokens of each variety. More give a steadier figure, and take longer.
        seed: Seeds every random choice, resampling included.
    """
    check_sample(acts, 5, "A codelength", sides=None)
    tokens = _Tokens(acts)
    size = min(most_tokens, *map(len, tokens.addresses))
    first = acts.sides.index(anchor) if anchor else 0
    fits: Sequence[tuple[int, str]] = [
        *((side, "real") for side in range(len(acts.sides))),
        (first, "refit"),
        (first, "shuffled"),
    ]
    probes, refits, rows = dict[str, VariationalProbe](), dict[str, VariationalProbe](), []
    for side, kind in work.track("Variational probes", fits):
        probe, online, p = _fit(tokens, side, size, acts.choices, seed + (kind == "refit"), kind == "shuffled")
        row = {"variety": acts.sides[side], "labels": kind, **probe.to_frame().iloc[0]}
        row["examples"] = probe.examples  # a whole number, which the row above has made a float
        rows.append(row | {"online_codelength": online, "online_compression": 2 * size / online, "p": p})
        if kind != "shuffled":
            (probes if kind == "real" else refits)[acts.sides[side]] = probe
    pairs = [(x, y, probes[y]) for x, y in combinations(probes, 2)] + [(x, x, probe) for x, probe in refits.items()]
    angles = [(x, y, subspace_angles(probes[x].direction, other.direction)[0]) for x, y, other in pairs]
    return Codelengths(pd.DataFrame(rows), pd.DataFrame(angles, columns=["first", "second", "degrees"]), probes)
