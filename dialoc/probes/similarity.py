"""P1 and P2: how alike the two sides' activations are."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from dialoc import stats
from dialoc.activations import Activations
from dialoc.inference import Units
from dialoc.probes.curves import Curves, check_sample, units_in


def cosine(acts: Activations, *, seed: int = 0) -> Curves:
    """P1: the mean cosine of paired sentences, and of mismatched ones as its floor.

    Args:
        acts: A capture of both sides.
        seed: Seeds every random choice, resampling included.
    """
    check_sample(acts, 2, "The cosine")
    partner, units = stats.derangement(len(acts.data), seed), units_in(acts, seed)
    paired, mismatched = [], []
    for index in acts.layers.values():
        a, b = torch.nn.functional.normalize(acts.mean[:, :, index].double(), dim=-1)
        paired.append((a * b).sum(dim=-1))
        mismatched.append((a * b[partner]).sum(dim=-1))
    values = {"cosine": paired, "cosine_mismatched": mismatched}
    metrics = {name: units.bootstrap(torch.stack(each, dim=1).numpy()) for name, each in values.items()}
    return Curves.of(acts, metrics)


def _hsic(x: Float[Tensor, "n width"], y: Float[Tensor, "n width"], debiased: bool) -> Float[Tensor, " n_plus_1"]:
    """Linear HSIC of all rows, then with each row left out, in time linear in the rows.

    With K and L the Gram matrices (their diagonals zeroed if debiased), HSIC needs only tr(KL), the sums of
    K and L, and 1'KL1. Leaving a row out changes each by terms that matrix-vector products give.
    """
    n = len(x)
    own_k, own_l = (x * x).sum(dim=1), (y * y).sum(dim=1)
    cut_k, cut_l = own_k * debiased, own_l * debiased
    own_k, own_l = own_k - cut_k, own_l - cut_l
    products = ((x @ x.T) * (y @ y.T)).sum(dim=1) if n < x.shape[1] else ((x @ (x.T @ y)) * y).sum(dim=1)
    products = products - cut_k * cut_l
    k, l = x @ x.sum(dim=0) - cut_k, y @ y.sum(dim=0) - cut_l  # noqa: E741
    k_l, l_k = x @ (x.T @ l) - cut_k * l, y @ (y.T @ k) - cut_l * k

    def whole_then_without(total: Tensor, change: Tensor) -> Tensor:
        return torch.cat([total[None], total - change])

    trace = whole_then_without(products.sum(), 2 * products - own_k * own_l)
    sums = whole_then_without(k.sum(), 2 * k - own_k) * whole_then_without(l.sum(), 2 * l - own_l)
    cross = whole_then_without(k @ l, k_l + l_k - products + (k - own_k) * (l - own_l))
    m = torch.tensor([n] + [n - 1] * n, dtype=x.dtype)
    if debiased:
        return trace + sums / ((m - 1) * (m - 2)) - 2 * cross / (m - 2)
    return trace + sums / m**2 - 2 * cross / m


def linear_cka(
    x: Float[Tensor, "n width"], y: Float[Tensor, "n width"], units: Units, *, debiased: bool
) -> stats.Estimate:
    """With a jackknife interval. A bootstrap repeats rows, which makes even independent noise look alike."""
    x, y = (each.double() - each.double().mean(dim=0) for each in (x, y))
    values = (_hsic(x, y, debiased) / (_hsic(x, x, debiased) * _hsic(y, y, debiased)).sqrt()).numpy()
    spread = units.reach((values[1:].mean() - values[1:]) * (len(x) - 1) / len(x))
    return stats.Estimate(values[0], np.maximum(values[0] - spread, -1), np.minimum(values[0] + spread, 1))


def cka(acts: Activations, *, seed: int = 0) -> Curves:
    """P2: linear CKA of the two sides, debiased unless the protocol is `paper`; and of mismatched pairs.

    Args:
        acts: A capture of both sides.
        seed: Seeds every random choice, resampling included.
    """
    check_sample(acts, 5, "CKA")
    metrics, units, (a, b) = {}, units_in(acts, seed), acts.mean
    for name, order in {"cka": slice(None), "cka_mismatched": stats.derangement(len(acts.data), seed)}.items():
        by_layer = [
            linear_cka(a[:, index], b[order, index], units, debiased=acts.choices.debiases_cka)
            for index in acts.layers.values()
        ]
        value, low, high = np.array(by_layer).T
        metrics[name] = value, low, high
    return Curves.of(acts, metrics)
