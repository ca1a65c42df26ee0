"""The variational probe of When Alignment Hurts, appendix D: a learned mix of layers into a Bayesian linear layer.

The layer has Louizos's group normal-Jeffreys prior, as Voita and Titov use it for description length.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus

from dialoc.errors import DialocError
from dialoc.inference import Units
from dialoc.results import Estimate, Finding, Result
from dialoc.results.findings import finding

_K1, _K2, _K3 = 0.63576, 1.87320, 1.48695
_START_LOG_VARIANCE = -9.0
_BATCH = 32
_HELD_OUT = 0.1
_CODELENGTH_SAMPLES = 16
_SETTLE_WINDOW, _SETTLE_CUTS, _SETTLE_MOST_WINDOWS = 100, 3, 100


@dataclass(frozen=True, eq=False)
class VariationalProbe(Result):
    """A fitted probe. Its input is `sum_i mix[i] * h[i]`."""

    mix: Float[Tensor, " layer"]
    weight: Float[Tensor, "width classes"]  # theta = mu * mu_z
    bias: Float[Tensor, " classes"]
    model_bits: float  # the KL
    data_bits: float  # the expected cross-entropy of the training labels
    examples: int
    accuracy: float  # on the tenth that was held out
    held_out: int

    @property
    def codelength(self) -> float:
        return self.model_bits + self.data_bits

    @property
    def compression(self) -> float:
        return self.examples * math.log2(len(self.bias)) / self.codelength

    @property
    def direction(self) -> Float[Tensor, " width"]:
        """The unit vector toward class 1, from class 0."""
        return nn.functional.normalize(self.weight[:, 1] - self.weight[:, 0], dim=0)

    def logits(self, hidden: Float[Tensor, "example layer width"]) -> Float[Tensor, "example classes"]:
        return (self.mix @ hidden) @ self.weight + self.bias

    def to_frame(self) -> pd.DataFrame:
        names = ("examples", "codelength", "model_bits", "data_bits", "compression", "accuracy")
        return pd.DataFrame([{name: getattr(self, name) for name in names}])

    def _draw(self, axes: Axes) -> None:
        axes.bar(range(len(self.mix)), self.mix.tolist())
        axes.set(xlabel="Hook point, in the order given", ylabel="Weight in the mix")

    def _findings(self) -> Iterable[Finding]:
        wording = "The probe compresses the labels by {value:.2f}. Without shuffled labels beside it, this is untested."
        return [finding("", "compresses", wording, Estimate(self.compression))]


class _Posterior(nn.Module):
    def __init__(self, layers: int, width: int, classes: int, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator
        self.alpha = nn.Parameter(torch.zeros(layers))
        self.mu_z = nn.Parameter(torch.ones(width))
        self.mu = nn.Parameter(torch.randn(width, classes, generator=generator) / math.sqrt(width))
        self.mu_b = nn.Parameter(torch.zeros(classes))
        self.log_var_z, self.log_var, self.log_var_b = (
            nn.Parameter(torch.full_like(mean, _START_LOG_VARIANCE)) for mean in (self.mu_z, self.mu, self.mu_b)
        )

    def mixed(self, hidden: Float[Tensor, "example layer width"]) -> Float[Tensor, "example width"]:
        return (self.alpha.softmax(dim=0).expand(len(hidden), 1, -1) @ hidden)[:, 0]

    def sample(self, mixed: Float[Tensor, "example width"]) -> Float[Tensor, "example classes"]:
        """Samples `z` for each example, and then the logits instead of the weights."""
        scaled = mixed * (self.mu_z + (self.log_var_z / 2).exp() * torch.randn(mixed.shape, generator=self.generator))
        variance = scaled.square() @ self.log_var.exp() + self.log_var_b.exp()
        return scaled @ self.mu + self.mu_b + variance.sqrt() * torch.randn(variance.shape, generator=self.generator)

    def expected(self, mixed: Float[Tensor, "example width"]) -> Float[Tensor, "example classes"]:
        return (mixed * self.mu_z) @ self.mu + self.mu_b

    def kl(self) -> Tensor:
        log_a = self.log_var_z - (self.mu_z.square() + 1e-8).log()
        total = (_K1 - _K1 * torch.sigmoid(_K2 + _K3 * log_a) + softplus(-log_a) / 2).sum()
        for mean, log_var in ((self.mu, self.log_var), (self.mu_b, self.log_var_b)):
            total = total + (log_var.exp() + mean.square() - 1 - log_var).sum() / 2
        return total


def _hold_out(groups: np.ndarray, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    shuffled = list(Units(groups).shuffled(partial(torch.randperm, generator=generator)))
    held = torch.from_numpy(np.isin(groups, shuffled[: max(1, round(_HELD_OUT * len(shuffled)))]))
    return (~held).nonzero()[:, 0], held.nonzero()[:, 0]


def fit_variational_probe(
    hidden: Float[Tensor, "example layer width"],
    labels: Int[Tensor, " example"],
    *,
    groups: Sequence[int] | None = None,
    epochs: int | None = 30,
    patience: int = 5,
    beta: float = 1.0,
    seed: int = 0,
) -> VariationalProbe:
    """Fits the probe, minimising `mean CE + beta * KL / N`.

    Args:
        hidden: Each example's activations, at every layer to mix.
        labels: Each example's class, counted from 0.
        groups: A number for each example. A tenth of the groups is held out whole.
        epochs: The paper's recipe stops after this many. The KL starts at thousands of bits and falls slowly, so such
            a short fit gives a direction but no meaningful codelength. None trains until the codelength settles, and
            wants standardised input.
        patience: With `epochs`, it also stops after this many without a better held-out loss.
        beta: The weight of the KL.
        seed: Seeds a random generator of the probe's own.
    """
    hidden, labels = hidden.detach().float().cpu(), labels.long().cpu()
    if hidden.ndim != 3 or len(hidden) != len(labels) or not bool(hidden.isfinite().all()):
        raise DialocError(
            "The variational probe takes finite [example, layer, width] activations, and a label for each."
        )
    generator = torch.Generator().manual_seed(seed)
    train, held = _hold_out(np.arange(len(labels)) if groups is None else np.asarray(groups), generator)
    if len(labels[train].unique()) < 2:
        raise DialocError("The variational probe needs examples of at least two classes, from several sentences.")
    posterior = _Posterior(*hidden.shape[1:], int(labels.max()) + 1, generator)  # type: ignore[call-arg]
    variances = [posterior.log_var_z, posterior.log_var, posterior.log_var_b]
    means = [posterior.alpha, posterior.mu_z, posterior.mu, posterior.mu_b]
    # Log variances have nine units to travel, which takes 9,000 steps at the paper's rate.
    rates = (1e-3, 1e-3) if epochs else (1e-2, 5e-2)
    optimizer = torch.optim.Adam([{"params": means, "lr": rates[0]}, {"params": variances, "lr": rates[1]}], fused=True)

    @torch.enable_grad()
    def step(rows: Tensor) -> float:
        fit = cross_entropy(posterior.sample(posterior.mixed(hidden[rows])), labels[rows])
        loss = fit + beta * posterior.kl() / len(train)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    @torch.no_grad()
    def held_out_loss() -> float:
        fit = cross_entropy(posterior.expected(posterior.mixed(hidden[held])), labels[held])
        return float(fit + beta * posterior.kl() / len(train))

    best, waited = math.inf, 0
    for _ in range(epochs or _SETTLE_MOST_WINDOWS):
        if epochs:
            for rows in train[torch.randperm(len(train), generator=generator)].split(_BATCH):
                step(rows)
            loss = held_out_loss()
            best, waited = (loss, 0) if loss < best else (best, waited + 1)
            if waited >= patience:
                break
        else:
            draws = torch.randint(len(train), (_SETTLE_WINDOW, _BATCH), generator=generator)
            loss = float(np.mean([step(train[rows]) for rows in draws]))
            if loss > 0.995 * best:
                waited += 1
                if waited > _SETTLE_CUTS:
                    break
                for group in optimizer.param_groups:
                    group["lr"] /= 3
            best = min(best, loss)

    with torch.no_grad():
        mixed = posterior.mixed(hidden)
        samples = [posterior.sample(mixed[train]) for _ in range(_CODELENGTH_SAMPLES)]
        nats = np.mean([float(cross_entropy(logits, labels[train], reduction="sum")) for logits in samples])
        accuracy = float((posterior.expected(mixed[held]).argmax(dim=1) == labels[held]).float().mean())
        weight = posterior.mu * posterior.mu_z[:, None]
        bits = float(posterior.kl()) / math.log(2), float(nats) / math.log(2)
        mix, bias = posterior.alpha.softmax(dim=0), posterior.mu_b.detach().clone()
        return VariationalProbe(mix, weight, bias, *bits, len(train), accuracy, len(held))
