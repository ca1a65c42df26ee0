"""The last-token layer sweep of DIA-LOC, section 4.6."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from dialoc import stats
from dialoc.contrasts.corpus import linked_groups
from dialoc.contrasts.pairs import Contrast
from dialoc.models.hooked import HookedModel
from dialoc.models.pairs import MAX_TOKENS, TokenPairs, report_skipped, tokenize_pairs
from dialoc.patching import forks
from dialoc.patching.curves import THRESHOLDS, commit_table, first_reaching

MIN_BASELINE_KL = 1e-8


@dataclass(frozen=True)
class LayerSweep:
    """For each pair and layer, how far patching moved `a`'s next-token distribution to `b`'s."""

    contrast: Contrast  # the pairs that were measured
    kl_baseline: Float[np.ndarray, " pair"]
    kl_patched: Float[np.ndarray, "pair site"]
    sites: pd.DataFrame  # layer, and head for the head component
    skipped: dict[str, str]  # pair id -> reason
    method: str  # "forks" or "rerun"

    @property
    def transfer(self) -> Float[np.ndarray, "pair site"]:
        """`1 - KL(patched || b) / KL(a || b)`."""
        return 1 - self.kl_patched / self.kl_baseline[:, None]

    def to_frame(self) -> pd.DataFrame:
        pairs = pd.DataFrame({"contrast": self.contrast.name, "pair_id": [pair.id for pair in self.contrast]})
        return pairs.merge(self.sites, how="cross").assign(
            kl_baseline=np.repeat(self.kl_baseline, len(self.sites)),
            kl_patched=self.kl_patched.ravel(),
            transfer=self.transfer.ravel(),
        )

    def curves(self, *, seed: int = 0) -> pd.DataFrame:
        """By site: the mean transfer with its interval, the median, and the pooled ratio."""
        mean, low, high = stats.mean_interval(self.transfer, seed)
        pooled = 1 - self.kl_patched.sum(axis=0) / self.kl_baseline.sum()
        table = self.sites.assign(mean=mean, low=low, high=high, median=np.median(self.transfer, axis=0), pooled=pooled)
        return table.assign(contrast=self.contrast.name)[["contrast", *table]]

    def commit_layers(self, thresholds: Sequence[float] = THRESHOLDS, *, seed: int = 0) -> pd.DataFrame:
        """The first layer at which the mean reaches each threshold, with the same for the other curves."""
        forks.check_whole_layers(self.sites)
        resampled = stats.weighted_mean(self.transfer, stats.resample_weights(len(self.contrast), seed))
        curves = self.curves(seed=seed)
        table = commit_table(curves["mean"].to_numpy(), resampled, thresholds)
        table.insert(0, "contrast", self.contrast.name)
        for name in ("median", "pooled"):
            layers = pd.Series([float(first_reaching(curves[name].to_numpy(), each)) for each in thresholds])
            table[f"{name}_layer"] = layers.replace(np.inf, np.nan).astype("Int64")
        return table.assign(kl_baseline=self.kl_baseline.mean(), pairs=len(self.contrast))


def kl_to_source(_: int, logits: Float[Tensor, "row vocab"], source: Float[Tensor, " vocab"]) -> Tensor:
    """In float64: the KL of two close distributions is a small difference of large sums."""
    if logits.device.type == "mps":
        logits, source = logits.cpu(), source.cpu()
    log_p = logits.log_softmax(-1, dtype=torch.float64)
    return (log_p.exp() * log_p.sub_(source.log_softmax(-1, dtype=torch.float64))).sum(-1)


def _null_sources(pairs: TokenPairs, seed: int) -> dict[int, list[int]]:
    """For each pair that has one, another pair's `a` with the same final token."""
    endings: dict[int, dict[tuple[int, ...], None]] = defaultdict(dict)
    for tokens in pairs.a:
        endings[tokens[-1]][tuple(tokens)] = None
    partner: dict[tuple[int, ...], tuple[int, ...]] = {}
    for group in map(list, endings.values()):
        if len(group) > 1:
            partner |= {own: group[n] for own, n in zip(group, stats.derangement(len(group), seed), strict=True)}
    return {index: list(partner[tuple(a)]) for index, a in enumerate(pairs.a) if tuple(a) in partner}


def layer_sweep(
    model: HookedModel,
    contrast: Contrast,
    *,
    component: str = "resid",
    reverse: bool = False,
    null: bool = False,
    seed: int = 0,
    max_tokens: int = MAX_TOKENS,
) -> LayerSweep:
    """Runs each `a` with its last token's residual replaced by `b`'s, at each layer in turn.

    `component` is "resid", "attn", "mlp", or "head" for each head. `reverse` runs `b` and patches from `a`.
    With `null`, the patch comes from another pair's `a` with the same final token, chosen by `seed`: the
    curve that any two sentences give.
    """
    sites = forks.sites_of(model, component)
    pairs = tokenize_pairs(model, contrast.swapped() if reverse else contrast, max_tokens)
    sources = _null_sources(pairs, seed) if null else dict(enumerate(pairs.b))
    name = f"{contrast.name} (null)" if null else contrast.name
    unmatched = [pair.id for index, pair in enumerate(pairs.contrast) if index not in sources]
    skipped = dict.fromkeys(unmatched, "with a final token that no other sentence has")
    report_skipped(name, skipped, len(sources))

    cases = [(pairs.a[index], source) for index, source in sources.items()]
    kl, method = forks.sweep(model, cases, sites, kl_to_source, f"Patching {name}")

    measured = [pairs.contrast[index] for index in sources]
    defined = kl[:, 0] >= MIN_BASELINE_KL
    alike = {pair.id: "with no baseline KL" for pair, ok in zip(measured, defined, strict=True) if not ok}
    report_skipped(name, alike, int(defined.sum()))
    kept = contrast.with_pairs(pair for pair in measured if pair.id not in alike)
    return LayerSweep(
        kept, kl[defined, 0], kl[defined, 2:], forks.site_table(sites), pairs.skipped | skipped | alike, method
    )


def commit_order(sweeps: Sequence[LayerSweep], *, seed: int = 0) -> pd.DataFrame:
    """The order in which the contrasts commit, and the share of resamples in which it holds strictly.

    Contrasts that share a sentence resample it together.
    """
    groups = iter(linked_groups([(pair.text_a, pair.text_b) for sweep in sweeps for pair in sweep.contrast]))
    weights = stats.joint_resample_weights([[next(groups) for _ in sweep.contrast] for sweep in sweeps], seed)
    resampled = np.stack([stats.weighted_mean(s.transfer, w) for s, w in zip(sweeps, weights, strict=True)])
    rows = []
    for threshold in THRESHOLDS:
        observed = np.array([first_reaching(sweep.transfer.mean(axis=0), threshold) for sweep in sweeps])
        order = np.argsort(observed, kind="stable")
        layers = first_reaching(resampled[order], threshold)
        text = sweeps[order[0]].contrast.name
        for earlier, later in zip(order, order[1:], strict=False):
            text += f" {'=' if observed[earlier] == observed[later] else '<'} {sweeps[later].contrast.name}"
        rows.append({"threshold": threshold, "order": text, "share": (layers[:-1] < layers[1:]).all(axis=0).mean()})
    return pd.DataFrame(rows)
