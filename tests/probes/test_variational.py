import numpy as np
import pytest
import torch
from torch.distributions import Normal, kl_divergence

from dialoc import probes
from dialoc.probes.codelength import online_codelength
from dialoc.probes.variational import _Posterior


def sample(signal):
    generator = torch.Generator().manual_seed(0)
    hidden, labels = torch.randn(1500, 3, 24, generator=generator), torch.arange(1500) % 2
    hidden[:, 1, 5] += signal * (labels - 0.5)
    return hidden, labels


def test_a_planted_signal_compresses_and_its_layer_and_direction_are_found():
    hidden, labels = sample(4)
    probe = probes.fit_variational_probe(hidden, labels, epochs=None)
    assert probe.compression > 4 and probe.accuracy > 0.93 and probe.mix[1] > 0.8 and probe.direction[5] > 0.98
    assert (probe.logits(hidden).argmax(dim=1) == labels).float().mean() > 0.95
    assert online_codelength(hidden[:, 1].numpy(), labels.numpy(), np.arange(1500), 0) < 1500 / 3


def test_random_labels_give_chance_and_no_compression():
    hidden, labels = sample(0)
    probe = probes.fit_variational_probe(hidden, labels, epochs=None)
    assert 0.9 < probe.compression < 1.005 and abs(probe.accuracy - 0.5) < 0.12
    assert 0.995 < online_codelength(hidden[:, 1].numpy(), labels.numpy(), np.arange(1500), 0) / 1500 < 1.1


def test_the_papers_recipe_finds_the_direction_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    first, again = (probes.fit_variational_probe(*sample(4), epochs=15) for _ in range(2))
    assert first.direction[5] > 0.9 and torch.equal(first.weight, again.weight)
    assert torch.equal(state, torch.get_rng_state())


def test_the_kl_equals_the_formula_and_starts_near_11000_bits():
    posterior = _Posterior(2, 576, 2, torch.Generator().manual_seed(0)).requires_grad_(False)
    assert float(posterior.kl()) / np.log(2) == pytest.approx(11_000, rel=0.02)
    for parameter in posterior.parameters():
        parameter.normal_(generator=posterior.generator)
    log_a = (posterior.log_var_z.exp() / (posterior.mu_z**2 + 1e-8)).log()
    expected = (0.63576 * (1 - torch.sigmoid(1.8732 + 1.48695 * log_a)) + 0.5 * torch.log1p(1 / log_a.exp())).sum()
    for mean, log_var in [(posterior.mu, posterior.log_var), (posterior.mu_b, posterior.log_var_b)]:
        expected += kl_divergence(Normal(mean, (log_var / 2).exp()), Normal(0, 1)).sum()
    assert float(posterior.kl()) == pytest.approx(float(expected), rel=1e-5)


def test_angles():
    x, y, z = torch.eye(3)
    assert probes.subspace_angles(x, -x - y) == pytest.approx([45])
    assert probes.subspace_angles(torch.stack([x, y], 1), torch.stack([x, z], 1)) == pytest.approx([0, 90], abs=1e-5)
