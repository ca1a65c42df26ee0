import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats

from dialoc import Contrast, Pair
from dialoc.contrasts.corpus import independent_groups
from dialoc.contrasts.holdout import hold_out
from dialoc.contrasts.units import differs_only_in_length, is_new, units_of
from dialoc.inference import Units
from dialoc.results import Estimate


def test_with_a_unit_for_each_row_they_are_scipys_test_and_interval():
    values, units = np.random.default_rng(0).normal(0.5, 1, 12), range(12)
    exact = stats.permutation_test([values], np.mean, permutation_type="samples", n_resamples=np.inf).pvalue
    assert Units(units).swap_p(values) == pytest.approx(exact, abs=0.015)
    assert Units(units).mean(values)[1:] == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    assert Units(units).lead_p(-values) == 1
    assert np.isnan(Units(units).swap_p(np.stack([values, values * np.nan], axis=1))).all()


def test_copies_of_a_row_add_no_evidence_and_too_few_units_give_no_test():
    values, units = np.random.default_rng(1).normal(0.3, 1, 12), np.arange(12)
    copied = np.repeat(values, 9), np.repeat(units, 9)
    assert Units(copied[1]).swap_p(copied[0]) == Units(units).swap_p(values)
    assert Units(copied[1]).mean(copied[0]) == pytest.approx(Units(units).mean(values))
    assert np.isnan([Units(np.arange(90) % 9).swap_p(np.ones(90)), Units(units % 9).mean(values)[1]]).all()


def test_the_best_of_many_columns_is_corrected_for_the_search():
    draws = np.random.default_rng(2).normal(size=(100, 15, 40))
    assert np.mean([Units(range(15)).swap_p(own).min() < 0.05 for own in draws]) <= 0.1
    assert np.mean([stats.ttest_1samp(own, 0).pvalue.min() < 0.05 for own in draws]) > 0.7
    assert Units(range(15)).swap_p(draws[0] + 3 * (np.arange(40) == 7))[7] < 0.01


def test_rows_in_two_units_keep_their_error_rate_and_their_coverage():
    random, pair = np.random.default_rng(3), np.repeat(np.arange(30), 4)
    cue = (pair + np.tile([1, 2, 3, 4], 30)) % 30
    false, covered, covered_by_rows = [], [], []
    for _ in range(200):
        strength, sides = random.normal(size=30), random.choice([-1, 1], 30)
        shifts = 2 + strength[pair] + strength[cue] + random.normal(size=120)
        false.append(Units(pair, cue).swap_p(shifts * sides[pair] * sides[cue]) < 0.05)
        for found, units in [(covered, (pair, cue)), (covered_by_rows, [range(120)])]:
            _, low, high = Units(*units).mean(shifts)
            found.append(low < 2 < high)
    assert 0.01 <= np.mean(false) <= 0.09 and np.mean(covered) >= 0.9 > 0.75 > np.mean(covered_by_rows)


@given(st.lists(st.booleans(), min_size=10, max_size=60))
def test_a_share_has_doubt_and_stays_between_0_and_1(hits):
    value, low, high = Units(range(len(hits))).share(np.array(hits))
    assert value == pytest.approx(np.mean(hits)) and 0 <= low <= value + 1e-9 and value - 1e-9 <= high <= 1
    assert high - low > 0.05


def test_intervals_must_lie_further_apart_after_a_search():
    high, low = Estimate(3, 2, 4), Estimate(0.8, -0.2, 1.8)
    assert high.exceeds(low) and not low.exceeds(high) and not high.exceeds(low, searched=5)


def test_pairs_that_differ_in_the_same_words_stay_together_where_enough_units_remain():
    texts = [(f"{start} x{n} now.", f"{start} y{n} now.") for n in range(12) for start in ("We see", "They want")]
    pairs = Contrast("pairs", texts)
    assert units_of(pairs) == units_of(pairs[::-1])[::-1] == [str(n - n % 2) for n in range(24)]
    ((train, test),) = hold_out([pairs], 0.5, by_words=True)
    assert all(is_new(test, train)) and len(test) == 12 and len(set(independent_groups(pairs))) == 12
    one_word = Contrast("one", [(f"Jeg ser {n}.", f"Eg ser {n}.") for n in range(24)])
    ((train, test),) = hold_out([one_word], 0.5, by_words=True)
    assert len(set(units_of(one_word))) == 1 and len(test) == 12 and not any(is_new(test, train))
    reordered = Contrast("order", [(f"Now we go {n}.", f"Now go we {n}.") for n in range(24)])
    assert len(set(units_of(reordered))) == 1
    documents = Contrast("documents", [Pair(f"a{n}", f"b{n}", document=str(n // 2)) for n in range(40)])
    assert [len(set(units_of(own))) for own in (documents, documents[:30])] == [20, 30]


def test_padding_at_either_end_is_only_length_but_a_dropped_verb_is_not():
    others = ["It is raining today.", "Well, it is raining.", "So it is raining now", "It raining.", "It is raining!"]
    assert [differs_only_in_length("It is raining.", other) for other in others] == [True] * 3 + [False] * 2
