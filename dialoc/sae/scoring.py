"""Is an SAE sparse and faithful enough to interpret?"""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from torch import Tensor

from dialoc import stats, work
from dialoc.inference import Units
from dialoc.models import HookedModel
from dialoc.models.losses import loss_a_token
from dialoc.results import Finding, Result
from dialoc.sae.claims import reconstructs
from dialoc.sae.feature_hooks import on_known_tokens, splice
from dialoc.sae.loading import encode, stream_for, takes_every_token, takes_means
from dialoc.sae.view import draw_quality

log = logging.getLogger(__name__)

_MOST_SPLICED_TEXTS = 200
_MOST_CONTROL_TEXTS = 2000


@dataclass(frozen=True)
class Quality(Result):
    """On held-out text, without first tokens and norm outliers."""

    explained_variance: float  # centred
    explained_variance_low: float
    explained_variance_high: float
    pca_explained_variance: float  # the control: as many principal components as the SAE has active features
    l0: float
    dead: float  # the share of features that never fire on this text
    loss_clean: float
    loss_spliced: float
    loss_recovered: float  # 1 is the clean loss, and 0 the loss with the activation set to zero
    loss_recovered_over_mean: float  # the same, against the activation set to its mean
    tokens: int
    features: int

    @property
    def problems(self) -> list[str]:
        faults = {
            f"it explains only {self.explained_variance:.2f} of the variance": self.explained_variance < 0.7,
            f"{self.l0:.0f} of its {self.features} features fire on each token": self.l0 > min(300, self.features / 4),
            f"it recovers only {self.loss_recovered:.2f} of the language-model loss": self.loss_recovered < 0.8,
            f"{self.dead:.0%} of its features never fire": self.dead > 0.9,
        }
        return [fault for fault, present in faults.items() if present]

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame([asdict(self) | {"problems": "; ".join(self.problems)}])

    def _draw(self, axes: Axes) -> None:
        draw_quality(axes, self.to_frame())

    def _findings(self) -> Iterable[Finding]:
        return [reconstructs(self.to_frame())]


def _losses(model: HookedModel, sae: Any, texts: Sequence[str], mean: Tensor) -> list[float]:
    """Clean, spliced, and with the activation set to zero and to its mean."""
    sentences = model.encoder.whole(texts[:_MOST_SPLICED_TEXTS])
    blanks = [on_known_tokens(sae, lambda x, to=to: to.to(x).expand_as(x), "all") for to in (0 * mean, mean)]  # type: ignore[misc]
    losses = []
    for active in work.track("Splicing the SAE in", [[], [splice(sae)], blanks[:1], blanks[1:]]):
        with model.hooks(*active):
            losses.append(loss_a_token(model, sentences))
    return losses


@torch.no_grad()
def quality(
    model: HookedModel,
    sae: Any,
    held_out: Sequence[str],
    *,
    trained_on: Sequence[str] = (),
    seed: int = 0,
    store: bool = True,
) -> Quality:
    """Measures how sparse and faithful an SAE is, and warns if it is too poor to interpret.

    Args:
        model: The model, with any active hooks.
        sae: An SAELens SAE, from `train` or `load`.
        held_out: Texts that it was not trained on.
        trained_on: Texts to fit the PCA control on. Without them there is no such control.
        seed: Seeds every random choice, resampling included.
        store: Whether to read and write the activation store.
    """
    held_out, trained_on = list(dict.fromkeys(held_out)), list(dict.fromkeys(trained_on))[:_MOST_CONTROL_TEXTS]
    stream = stream_for(model, sae, [*held_out, *trained_on], store)

    def rows_of(text: str) -> Tensor:
        return stream.rows(text, every_token=takes_means(sae) and takes_every_token(sae), mean=takes_means(sae))

    def moments(texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        count, total, products = 0, torch.zeros(sae.cfg.d_in).double(), torch.zeros(sae.cfg.d_in, sae.cfg.d_in).double()
        for rows in (rows_of(text).double() for text in texts):
            count, total, products = count + len(rows), total + rows.sum(dim=0), products.addmm_(rows.T, rows)
        return total / count, products / count - torch.outer(total, total) / count**2

    mean, covariance = moments(held_out)
    fired, sums = torch.zeros(sae.cfg.d_sae, dtype=torch.long), np.zeros((len(held_out), 3))
    for number, rows in enumerate(map(rows_of, held_out)):
        features = encode(sae, rows)
        error = rows - sae.decode(features.to(sae.device)).cpu()
        fired += (features != 0).sum(dim=0)
        sums[number] = float(error.square().sum()), float((rows - mean).square().sum()), len(rows)
    resampled = Units(range(len(held_out)), seed=seed).weights() @ sums
    (missed, spread, tokens), bounds = sums.sum(axis=0), stats.interval(1 - resampled[:, 0] / resampled[:, 1])
    l0, control = float(fired.sum()) / tokens, math.nan
    if trained_on:
        centre, fitted = moments(trained_on)
        rest = torch.linalg.eigh(fitted).eigenvectors[:, : max(0, sae.cfg.d_in - round(l0))]
        control = 1 - float(
            ((rest.T @ covariance @ rest).trace() + ((mean - centre) @ rest).square().sum()) / covariance.trace()
        )
    clean, spliced, *blanked = [math.nan] * 4 if takes_means(sae) else _losses(model, sae, held_out, mean)
    recovered = [(blank - spliced) / (blank - clean) if blank > clean else math.nan for blank in blanked]
    dead = float((fired == 0).float().mean())
    (low, high), (over_zero, over_mean) = map(float, bounds), recovered
    found = Quality(
        1 - missed / spread,
        low,
        high,
        control,
        l0,
        dead,
        clean,
        spliced,
        over_zero,
        over_mean,
        int(tokens),
        sae.cfg.d_sae,
    )
    if found.problems:
        log.warning("This SAE is too poor to interpret: %s.", "; ".join(found.problems))
    return found
