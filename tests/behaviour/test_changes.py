"""What a hook changed in a gap."""

import numpy as np
import pytest
import torch
from placebos import language
from scipy import stats

from dialoc import DialocError, behaviour, hooks
from dialoc.probes import Direction


def gap(*active, count=30, seed=0):
    with language.trained().hooks(*active):
        pairs = language.varieties(np.random.default_rng(0), count)
        return behaviour.gap(language.trained(), pairs, cues=1, seed=seed)


def test_a_change_is_the_paired_difference_and_turns_over_with_its_sides():
    before, after = gap(), gap(*(hooks.ablate_head(0, head) for head in range(4)))
    change, back = (x.against(y).to_frame().set_index("measure") for x, y in [(after, before), (before, after)])
    paired = stats.ttest_rel(after.table["bits_b"], before.table["bits_b"]).confidence_interval()
    assert change.loc["bits_b", ["low", "high"]].tolist() == pytest.approx(paired, abs=0.2 * np.ptp(paired))
    shifts = [(each.cues["m_b"] - each.cues["m_a"]).mean() for each in (before, after)]
    assert change.loc["shift", ["before", "after"]].tolist() == pytest.approx(shifts)
    np.testing.assert_allclose(back[["change", "p"]], change[["change", "p"]] * [-1, 1])
    shift = after.against(before).findings().iloc[1]
    assert shift.outcome == "found" and "the shift after a cue falls" in shift.sentence


def test_no_change_is_not_found_and_few_units_are_untested():
    idle = hooks.steer(torch.ones(32), 1, 1e-7)
    assert set(gap(idle).against(gap()).findings()["outcome"]) == {"not found"}
    few = gap(hooks.ablate_head(0, 1), count=5).against(gap(count=5))
    assert set(few.findings()["outcome"]) == {"untested"} and few.plot() is not None


def test_a_gap_of_other_cases_is_refused():
    with pytest.raises(DialocError, match="same pairs and seed"):
        gap(seed=1).against(gap())


def test_a_direction_is_negated_and_scaled_and_keeps_its_layer():
    direction = Direction(torch.tensor([3.0, 4.0]), 2, "mean")
    for scaled, factor in [(-direction, -1), (2 * direction, 2), (np.float32(3) * direction, 3), (direction / 4, 0.25)]:
        assert scaled.vector.tolist() == [3 * factor, 4 * factor] and (scaled.layer, scaled.method) == (2, "mean")
    with pytest.raises(DialocError, match="not zero"):
        0 * direction
    assert all(len(repr(each)) < 100 for each in (direction, language.trained(), gap(count=5)))
