"""P3: do the two sides predict the same next token, read out at each layer?"""

import math

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from dialoc import stats, work
from dialoc.activations import Activations
from dialoc.errors import DialocError
from dialoc.models import HookedModel
from dialoc.probes.curves import Curves, check_sample, units_in

_PAIRS_AT_ONCE = 50
_TOP = 10


def _agreement(logits: Float[Tensor, "side pair vocab"], partner: np.ndarray) -> Float[Tensor, "pair measure"]:
    """Top-1 agreement, top-10 Jaccard and Jensen-Shannon in nats: for the pairs, then for mismatched pairs."""

    def entropy(p: Tensor) -> Tensor:
        return -(p * p.clamp_min(1e-30).log_()).sum(dim=-1)

    top, p = logits.topk(_TOP).indices, logits.softmax(dim=-1)
    by_side = entropy(p)
    measures = []
    for order in (slice(None), torch.from_numpy(partner)):
        shared = (top[0, :, :, None] == top[1, order][:, None]).sum(dim=(1, 2))
        js = entropy(torch.lerp(p[0], p[1, order], 0.5)) - (by_side[0] + by_side[1, order]) / 2
        measures += [(top[0, :, 0] == top[1, order, 0]).float(), shared / (2 * _TOP - shared), js.clamp_min(0)]
    return torch.stack(measures, dim=1).cpu()


def logit_lens(model: HookedModel, acts: Activations, *, seed: int = 0) -> Curves:
    """Compares the last token's predictions. `controlled` reads through the model's real ending, so that the
    last layer gives its logits; `paper` multiplies by the unembedding alone.

    Args:
        model: The model that `acts` came from.
        acts: A capture of both sides.
        seed: Seeds every random choice, resampling included.
    """
    check_sample(acts, 2, "The logit lens")
    if acts.last.shape[-1] != model.d_model:
        raise DialocError(f"These activations have width {acts.last.shape[-1]}, and the model has {model.d_model}.")
    read = model.readout if acts.choices.real_readout else model.unembed
    chunks = np.array_split(np.arange(len(acts.data)), math.ceil(len(acts.data) / _PAIRS_AT_ONCE))
    by_layer = []
    for index in work.track(f"Logit lens on {acts.data.name}", list(acts.layers.values())):
        last = acts.last[:, :, index]
        by_layer.append(torch.cat([_agreement(read(last[:, c]), stats.derangement(len(c), seed)) for c in chunks]))
    values = torch.stack(by_layer, dim=1).double().numpy()
    names = [f"{name}{suffix}" for suffix in ("", "_mismatched") for name in ("top1", "jaccard10", "js")]
    metrics = {name: units_in(acts, seed).bootstrap(values[..., number]) for number, name in enumerate(names)}
    return Curves.of(acts, metrics)
