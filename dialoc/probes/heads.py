"""P5: which attention heads carry the distinction to the last layer?"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations, compress, product
from typing import Any, Literal, overload

import numpy as np
import pandas as pd
import torch
from einops import rearrange, reduce
from jaxtyping import Float
from matplotlib.axes import Axes
from scipy.stats import false_discovery_control, hypergeom
from torch import Tensor

from dialoc import work
from dialoc.causal.metrics import Metric, checked_metric
from dialoc.contrasts import Contrast
from dialoc.contrasts.corpus import independent_groups
from dialoc.contrasts.holdout import hold_out
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.units import is_new, units_of
from dialoc.errors import DialocError, check_choice, check_index, check_positive
from dialoc.inference import Units
from dialoc.models import HookedModel
from dialoc.models.pairs import MAX_TOKENS, TokenPairs, tokenize_pairs
from dialoc.models.points import point
from dialoc.probes.ablation import Ablator
from dialoc.probes.curves import check_varies
from dialoc.probes.folds import fit_logistic, make_folds, out_of_fold, pair_accuracy, side_labels
from dialoc.probes.head_claims import head_findings
from dialoc.probes.head_metrics import MetricEffects, at_every_token, at_last_token, metric_effects
from dialoc.probes.head_view import draw_heads
from dialoc.protocols import PAPER, Protocol, ProtocolName, protocol_of
from dialoc.results import Finding, Result
from dialoc.results.sides import languages_of

Ablation = Literal["zero", "mean"]
Head = tuple[int, int]


@dataclass(frozen=True)
class HeadEffects(Result):
    """A negative change means that the probe does worse without the head."""

    contrast: str
    table: pd.DataFrame  # layer, head, method, delta_accuracy, delta_margin, low, high, q, p; a screen's attribution
    clean_accuracy: float
    clean_margin: float
    pairs: int  # behind the exact values
    skipped: dict[str, str]
    units: int = 0  # held out from the probe behind the column `p`
    margin_p: float = math.nan  # of that probe reading the side at all
    languages: tuple[str, ...] = field(default=(), kw_only=True)

    def top(self, count: int = 10) -> list[Head]:
        """The heads whose loss costs the most margin; for a screen, by its own ranking of all heads."""
        ranked = self.table.nsmallest(count, "attribution" if "attribution" in self.table else "delta_margin")
        return list(zip(ranked["layer"], ranked["head"], strict=True))

    def clean_frame(self) -> pd.DataFrame:
        row = {"contrast": self.contrast, "accuracy": self.clean_accuracy, "margin": self.clean_margin}
        return pd.DataFrame([row | {"pairs": self.pairs, "units": self.units, "margin_p": self.margin_p}])

    def _draw(self, axes: Axes) -> None:
        draw_heads(axes, self.to_frame())

    def _findings(self) -> Iterable[Finding]:
        return head_findings(self.to_frame(), self.clean_frame())


class _Probing:
    """A set of pairs, its clean run, and the probes that are frozen on that run."""

    def __init__(self, model: HookedModel, pairs: TokenPairs, protocol: Protocol, seed: int) -> None:
        contrast = self.contrast = pairs.contrast
        self._key, self._seed = [pairs.a, pairs.b], seed
        self.scaled = protocol.standardises
        groups = independent_groups(contrast)
        self._groups, self._folds = Units(groups, seed=seed), make_folds(groups, protocol, seed, contrast.name)
        self.labels = side_labels(len(contrast))
        self.ablator = Ablator(model, pairs, protocol)
        clean = self.ablator.clean
        by_side = rearrange(clean, "(side pair) width -> side pair width", side=2)
        check_varies(by_side, f"{contrast.name}, layer {model.n_layers - 1}")
        self._held_out, self._held_out_weights = np.zeros(len(contrast), dtype=bool), np.zeros(clean.shape[1])
        # A row's margin is `slopes . row + offsets`: its held-out logit, positive for the right side.
        self.slopes, self._offsets = np.empty(clean.shape), np.empty(len(clean))
        for train, test in self._folds:
            self.freeze(test, *fit_logistic(clean[train], self.labels[train], standardise=self.scaled))

    def freeze(self, rows: np.ndarray | slice, weights: np.ndarray, intercept: float) -> None:
        signs = 2 * self.labels[rows] - 1
        self.slopes[rows], self._offsets[rows] = signs[:, None] * weights, signs * intercept

    def test_with(self, fitted_on: Contrast, weights: np.ndarray) -> None:
        """The test takes this probe, on the pairs that differ in other words than those it was fitted on."""
        seen = {pair.text_a for pair in fitted_on}
        unseen = np.array([pair.text_a not in seen for pair in self.contrast])
        self._held_out, self._held_out_weights = unseen & is_new(self.contrast, fitted_on), weights

    def test_on_half(self) -> None:
        """Folds would not do for the test: each is trained on the others, so their errors are not independent."""
        first = ~Units(units_of(self.contrast), seed=self._seed).held_out_half()
        if (rows := np.tile(first, 2)).any():
            weights, _ = fit_logistic(self.ablator.clean[rows], self.labels[rows], standardise=self.scaled)
            self.test_with(self.contrast.with_pairs(compress(self.contrast, first)), weights)

    def _measures(self, pooled: np.ndarray) -> work.Step:
        logits = out_of_fold(pooled, self.labels, self._folds, standardise=self.scaled)
        by_row = (self.slopes * pooled).sum(axis=1) + self._offsets
        margins = reduce(by_row, "(side pair) -> pair", "mean", side=2)
        of_a, of_b = rearrange(pooled @ self._held_out_weights, "(side pair) -> side pair", side=2)
        return {"accuracy": pair_accuracy(logits, self.labels), "margin": margins, "lean": of_b - of_a}

    def exact(self, heads: Iterable[Head], means: dict[int, Tensor] | None, skipped: dict[str, str]) -> HeadEffects:
        heads, clean = sorted(heads), self._measures(self.ablator.clean)
        label, key = f"Ablating heads on {self.contrast.name}", [self._key, means is None]
        with self.ablator.model.keeping_inputs():
            steps = list(work.steps(label, heads, lambda at: self._measures(self.ablator.ablated(*at, means)), key=key))
        changes = np.stack([step["margin"] - clean["margin"] for step in steps], axis=1)
        mean, low, high = self._groups.bootstrap(changes)
        # A change within rounding error is no evidence, however regular it is.
        moved = np.abs(changes).max(axis=0) > 1e-4 * np.abs(clean["margin"]).mean()
        p = np.ones(len(heads))
        p[moved] = self._groups.t_p(changes[:, moved])
        held = self._held_out
        units = Units(units_of(list(compress(self.contrast, held))) if held.any() else [], seed=self._seed)
        losses = np.stack([clean["lean"] - step["lean"] for step in steps], axis=1) * moved
        table = pd.DataFrame(heads, columns=["layer", "head"]).assign(
            method="exact",
            delta_accuracy=[step["accuracy"].mean() - clean["accuracy"].mean() for step in steps],
            delta_margin=mean,
            low=low,
            high=high,
            q=false_discovery_control(p),
            p=units.lead_p(losses[held]),
        )
        accuracy, margin = (float(clean[name].mean()) for name in ("accuracy", "margin"))
        parts = table, accuracy, margin, len(self.contrast), skipped, units.count, units.lead_p(clean["lean"][held])
        return HeadEffects(self.contrast.name, *parts, languages=languages_of(self.contrast))


def _means(ablator: Ablator, ablation: Ablation | None, protocol: Protocol) -> dict[int, Tensor] | None:
    ablation = ablation or protocol.ablation
    check_choice("ablation", ablation, ("zero", "mean"))
    return ablator.head_means if ablation == "mean" else None


def _heads_of(model: HookedModel, layers: Iterable[int] | None) -> list[Head]:
    layers = model.points.layers_with("head") if layers is None else list(dict.fromkeys(layers))
    for layer in layers:
        model.points.check(point(layer, "head"))
    return list(product(layers, range(model.n_heads)))


@overload
def ablate_heads(model: HookedModel, contrast: Pairs, *, metric: Metric, **options: Any) -> MetricEffects: ...
@overload
def ablate_heads(model: HookedModel, contrast: Pairs, *, metric: None = None, **options: Any) -> HeadEffects: ...
def ablate_heads(  # type: ignore[misc]
    model: HookedModel,
    contrast: Pairs,
    *,
    heads: Iterable[Head] | None = None,
    metric: Metric | None = None,
    positions: Literal["all", "last"] = "all",
    protocol: ProtocolName = "controlled",
    ablation: Ablation | None = None,
    seed: int = 0,
    max_tokens: int = MAX_TOKENS,
) -> HeadEffects | MetricEffects:
    """Ablates heads one at a time, without recomputing the layers below.

    `delta_accuracy` refits P4 on the last layer; `delta_margin` uses probes frozen on the clean run, with an
    interval and a false-discovery rate `q`. The finding rests on `p`, from a probe that is fitted on half of the
    pairs and tested on the others.

    Args:
        model: The model, with any active hooks.
        contrast: A `Contrast`, a list of pairs of strings, or a DataFrame.
        heads: Pairs of layer and head; by default all.
        metric: `metric(logits, pair)` gives one number for the last token's logits, in place of the probe. The
            result is then a `MetricEffects`.
        positions: With a metric, "last" ablates at the last token alone. That takes one pass for all heads.
        protocol: "paper" makes the paper's choices, and "controlled" mends their weaknesses.
        ablation: "zero" or "mean"; by default the protocol's choice.
        seed: Seeds every random choice, resampling included.
        max_tokens: Longer pairs are skipped and counted.
    """
    contrast = as_contrast(contrast)
    choices = protocol_of(protocol)
    heads = _heads_of(model, None) if heads is None else list(dict.fromkeys(heads))
    check_positive(heads=len(heads))
    for layer, head in heads:
        model.points.check(point(layer, "head"))
        check_index("head", head, model.n_heads)
    pairs = tokenize_pairs(model, contrast, max_tokens)
    check_choice("positions", positions, ("all", "last") if metric is not None else ("all",))
    if metric is not None:
        checked_metric(metric)
        ablator = Ablator(model, pairs, choices)
        ablate = at_last_token if positions == "last" else partial(at_every_token, ablator)
        values = ablate(model, pairs, sorted(heads), _means(ablator, ablation, choices), metric)
        return metric_effects(pairs, sorted(heads), values, metric, seed)
    probing = _Probing(model, pairs, choices, seed)
    probing.test_on_half()
    return probing.exact(heads, _means(probing.ablator, ablation, choices), pairs.skipped)


def head_means(model: HookedModel, contrast: Pairs) -> Float[Tensor, "layer head d_head"]:
    """Each head's mean output over both sides, first tokens aside: the `mean` of `hooks.ablate_head`.

    Args:
        model: The model, with any active hooks.
        contrast: A `Contrast`, a list of pairs of strings, or a DataFrame.
    """
    contrast = as_contrast(contrast)
    means = Ablator(model, tokenize_pairs(model, contrast), PAPER).head_means
    no_heads = torch.full_like(next(iter(means.values())), torch.nan)
    return torch.stack([means.get(layer, no_heads).cpu() for layer in range(model.n_layers)])


def screen_heads(
    model: HookedModel,
    contrast: Pairs,
    *,
    held_out: "Pairs | None" = None,
    top: int = 15,
    layers: Iterable[int] | None = None,
    protocol: ProtocolName = "controlled",
    ablation: Ablation | None = None,
    seed: int = 0,
    max_tokens: int = MAX_TOKENS,
) -> HeadEffects:
    """Ranks all heads by gradient attribution, then ablates the best ones exactly on other pairs.

    The margin there is that of a probe fitted on the first pairs, so nothing about the test has seen its own.

    Args:
        model: The model, with any active hooks.
        contrast: The pairs to rank on. A `Contrast`, a list of pairs of strings, or a DataFrame.
        held_out: The pairs to test on; by default a seeded half of `contrast`.
        top: How many heads to ablate exactly.
        layers: Only the heads of these layers.
        protocol: "paper" makes the paper's choices, and "controlled" mends their weaknesses.
        ablation: "zero" or "mean"; by default the protocol's choice.
        seed: Seeds every random choice, resampling included.
        max_tokens: Longer pairs are skipped and counted.
    """
    contrast = as_contrast(contrast)
    choices = protocol_of(protocol)
    check_positive(top=top)
    heads = _heads_of(model, layers)
    if held_out is None:
        ((contrast, held_out),) = hold_out([contrast], 0.5, seed, by_words=True)
    held_out = as_contrast(held_out)
    if min(len(contrast), len(held_out)) < 5:
        raise DialocError(f"The screen needs 5 pairs in each half for its folds; {contrast.name} has too few pairs.")
    chosen_on, tested_on = (tokenize_pairs(model, part, max_tokens) for part in (contrast, held_out))
    choosing, testing = (_Probing(model, pairs, choices, seed) for pairs in (chosen_on, tested_on))
    means = _means(choosing.ablator, ablation, choices)
    estimates = choosing.ablator.attribution(choosing.slopes, means, f"Screening heads on {contrast.name}")
    table = pd.DataFrame(heads, columns=["layer", "head"]).assign(attribution=[estimates[head] for head in heads])
    weights, intercept = fit_logistic(choosing.ablator.clean, choosing.labels, standardise=choosing.scaled)
    testing.freeze(slice(None), weights, intercept)
    testing.test_with(chosen_on.contrast, weights)
    best = sorted(heads, key=lambda head: estimates[head])[:top]
    exact = testing.exact(best, means, chosen_on.skipped | tested_on.skipped)
    table = table.merge(exact.table, how="left")[[*exact.table, "attribution"]]
    table = table.fillna({"method": "attribution", "delta_margin": table["attribution"]})
    return replace(exact, contrast=contrast.name, table=table)


def head_overlap(effects: Sequence[HeadEffects], *, top: int = 10) -> pd.DataFrame:
    """For each two contrasts, how many of their top heads they share, against chance (DIA-LOC's H2).

    Args:
        effects: One result for each contrast, all on the same heads.
        top: How many heads of each to compare.
    """
    rows = []
    for first, second in combinations(effects, 2):
        if set(first.top(len(first.table))) != set(second.top(len(second.table))):
            raise DialocError(f"{first.contrast} and {second.contrast} were measured on different heads.")
        total, count = len(first.table), min(top, len(first.table))
        shared = len(set(first.top(count)) & set(second.top(count)))
        chance = hypergeom(total, count, count)
        rows.append((first.contrast, second.contrast, count, shared, count * count / total, chance.sf(shared - 1)))
    return pd.DataFrame(rows, columns=["first", "second", "top", "shared", "expected", "p"])
