import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.stats import binomtest

from dialoc import stats
from dialoc.inference import Units


def test_intervals_cover_the_true_mean_about_95_times_in_100():
    _, low, high = Units(range(80)).bootstrap(np.random.default_rng(0).normal(3, 2, size=(80, 1000)))
    assert 0.92 < ((low < 3) & (high > 3)).mean() < 0.97


@pytest.mark.parametrize("hits", [0, 1, 15, 29, 30])
def test_the_interval_of_a_share_is_never_narrower_than_wilsons(hits):
    outcomes = np.arange(30) < hits
    resampled = Units(range(30)).weights() @ outcomes / 30
    wilson, (low, high) = binomtest(hits, 30).proportion_ci(method="wilson"), stats.interval(resampled)
    expected = min(low, wilson.low), max(high, wilson.high)
    assert Units(range(30)).bootstrap_share(outcomes, 30)[1:] == pytest.approx(expected, abs=1e-9)


def test_a_shared_unit_has_one_count_in_every_set():
    first, second = np.split(Units("xyzzyww").weights([0, 0, 0, 1, 1, 1, 1]), [3], axis=1)
    assert (first[:, [1, 2]] == second[:, [1, 0]]).all()
    assert (second[:, 2] == second[:, 3]).all()
    assert first[:, 1].std() > 0 and (first.sum(axis=1) == 3).all()


@given(st.integers(2, 40), st.integers(0, 99))
def test_a_derangement_moves_every_index(size, seed):
    partner = stats.derangement(size, seed)
    assert sorted(partner) == list(range(size))
    assert (partner != np.arange(size)).all()
