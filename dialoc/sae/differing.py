"""Which features differ between the sides of a contrast, and do contrasts share them? (DIA-LOC, section 4.5)"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from matplotlib.axes import Axes
from scipy.stats import false_discovery_control, t as student

from dialoc import files, stats, work
from dialoc.contrasts import Pair
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.errors import DialocError
from dialoc.models import HookedModel
from dialoc.models.pairs import MAX_TOKENS, tokenize_pairs
from dialoc.results import Finding, Result
from dialoc.results.sides import languages_of
from dialoc.sae.claims import difference_findings
from dialoc.sae.held_out import COLUMNS, confirm_features
from dialoc.sae.loading import encode, stream_for, takes_every_token, takes_means
from dialoc.sae.view import draw_effects
from dialoc.stats import SIGNIFICANT

_DRAWS = 100


@dataclass(frozen=True)
class Differences(Result):
    """A difference is side b's mean activation minus side a's. Rank 1 is the largest in size."""

    contrast: str
    table: pd.DataFrame  # feature, difference, low, high, rank, mean_a, mean_b, effect_size, q
    swapped: Float[np.ndarray, "draw feature"]  # the differences with sides exchanged at random
    halves: Float[np.ndarray, "half draw feature"]  # and within random halves of the pairs
    skipped: dict[str, str]
    # Features picked on half of the pairs, and measured on the rest: feature, difference, low, high, p.
    held_out: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=COLUMNS, dtype=float))
    units: int = 0  # in that rest
    languages: tuple[str, ...] = field(default=(), kw_only=True)

    def summary(self) -> pd.DataFrame:
        sizes, swapped = self.table["difference"].abs(), np.abs(self.swapped)
        row = {"contrast": self.contrast, "max_difference": sizes.max(), "max_swapped": swapped.max(axis=1).mean()}
        row |= {"mean_difference": sizes.mean(), "mean_swapped": swapped.mean()}
        row |= {"significant": int((self.table["q"] < SIGNIFICANT).sum()), "units": self.units}
        row |= {"picked": len(self.held_out), "confirmed": int((self.held_out["p"] < SIGNIFICANT).sum())}
        # Of equals, the first is the one that was steadiest where it was picked.
        best = self.held_out.sort_values("p", kind="stable").head(1).reset_index(drop=True)
        return pd.DataFrame([row]).join(best.add_prefix("held_out_"))

    def _draw(self, axes: Axes) -> None:
        draw_effects(axes, self.to_frame())

    def _findings(self) -> Iterable[Finding]:
        return difference_findings(self.summary())


def paired_differences(
    name: str, pairs: Iterable[Float[np.ndarray, "side feature"]], count: int, seed: int, skipped: dict[str, str]
) -> Differences:
    """Every statistic is a weighted sum over pairs, so no pair is kept."""
    if count < 4:
        raise DialocError(f"Differential features need at least 4 pairs, and {name} has {count}.")
    # Seeded by the name too, or two contrasts would have the same pairs exchanged.
    random = np.random.default_rng([seed, int(files.digest(name)[:8], 16)])
    first_half = random.permuted(np.tile(np.arange(count) % 2, (_DRAWS, 1)), axis=1)
    sides, squares, in_first = (np.zeros(()) for _ in range(3))
    for pair, members in zip(pairs, first_half.T, strict=True):
        change = pair[1].astype(np.float64) - pair[0]
        sides, squares, in_first = sides + pair, squares + change**2, in_first + members[:, None] * change
    total = sides[1] - sides[0]
    difference = total / count
    spread = np.sqrt(np.maximum(squares - total * difference, 0) / (count - 1))
    active = squares > 0
    effect = np.divide(difference, np.maximum(spread, 1e-12), out=np.zeros_like(spread), where=active)
    q = np.ones(len(effect))
    if active.any():
        q[active] = false_discovery_control(2 * student.sf(np.abs(effect[active]) * count**0.5, count - 1))
    reach = student.ppf(0.975, count - 1) * spread / count**0.5
    table = pd.DataFrame(
        {"feature": range(len(q)), "difference": difference, "low": difference - reach, "high": difference + reach}
    )
    table["rank"] = table["difference"].abs().rank(ascending=False, method="first").astype(int)
    table = table.assign(mean_a=sides[0] / count, mean_b=sides[1] / count, effect_size=effect, q=q)
    halves = np.stack([in_first / (count // 2), (total - in_first) / (count - count // 2)])
    return Differences(name, table, (2 * in_first - total) / count, halves, skipped)


def differences(
    model: HookedModel, sae: Any, contrast: Pairs, *, seed: int = 0, store: bool = True, max_tokens: int = MAX_TOKENS
) -> Differences:
    """Averages each feature over a sentence and then over a side. `effect_size` is the paired Cohen's d, and
    `q` the false-discovery rate of its t-test among the features that fire. The finding rests on `held_out`.

    Args:
        model: The model, with any active hooks.
        sae: An SAELens SAE, from `train` or `load`.
        contrast: A `Contrast`, a list of pairs of strings, or a DataFrame.
        seed: Seeds every random choice, resampling included.
        store: Whether to read and write the activation store.
        max_tokens: Longer pairs are skipped and counted.
    """
    contrast = as_contrast(contrast)
    usable = tokenize_pairs(model, contrast, max_tokens)
    stream = stream_for(model, sae, usable.contrast.texts_a + usable.contrast.texts_b, store)

    def sentence(text: str) -> torch.Tensor:
        features = encode(sae, stream.rows(text, every_token=takes_every_token(sae), mean=takes_means(sae)))
        return features.sum(dim=0) / max(len(features), 1)

    tracked = work.track(f"Encoding {contrast.name}", usable.contrast)
    pairs = (torch.stack([sentence(pair.text_a), sentence(pair.text_b)]).numpy() for pair in tracked)
    found = paired_differences(contrast.name, pairs, len(usable.contrast), seed, usable.skipped)

    def change_in(pair: Pair) -> np.ndarray:
        return (sentence(pair.text_b).double() - sentence(pair.text_a)).numpy()

    held_out, units = confirm_features(usable.contrast, change_in, seed)
    return replace(found, held_out=held_out, units=units, languages=languages_of(contrast))


def _top(differences: np.ndarray, count: int) -> set[int]:
    """Features that never differ are in no top list, however short that makes it."""
    return {n for n in np.argsort(-np.abs(differences), kind="stable")[:count].tolist() if differences[n]}


def _iou(ours: set[int], theirs: set[int]) -> float:
    return len(ours & theirs) / max(len(ours | theirs), 1)


def feature_overlap(results: Sequence[Differences], *, top: int = 100) -> pd.DataFrame:
    """Intersection over union of two contrasts' top features, beside the same with sides swapped at random.

    A contrast against itself is its split halves: the most overlap that its noise allows.

    Args:
        results: One result of `differences` for each contrast, all from one SAE.
        top: How many features of each to compare.
    """
    rows = []
    for first, second in [*combinations(results, 2), *((result, result) for result in results)]:
        if first is second:
            value = float(np.mean([_iou(_top(x, top), _top(y, top)) for x, y in zip(*first.halves, strict=True)]))
            control, p = np.array([np.nan]), np.nan
        else:
            value = _iou(*(_top(result.table["difference"].to_numpy(), top) for result in (first, second)))
            swapped = [[_top(draw, top) for draw in result.swapped] for result in (first, second)]
            control = np.array(list(map(_iou, *swapped)))
            reached = [_iou(ours, theirs) >= value for ours, theirs in product(*swapped)]
            p = (1 + sum(reached)) / (1 + len(reached))
        rows.append((first.contrast, second.contrast, top, value, control.mean(), *stats.interval(control), p))
    return pd.DataFrame(rows, columns=["first", "second", "top", "iou", "swapped", "swapped_low", "swapped_high", "p"])
