"""What a hook, or another model, changed in a gap: a paired test on the same cases."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from dialoc import stats
from dialoc.behaviour.gap_claims import gap_changes
from dialoc.errors import DialocError
from dialoc.inference import Units
from dialoc.results import Finding, Result, drawing

_IN_WORDS = {"lean": "the lean toward {b}", "shift": "the shift after a cue", "bits_a": "the cost of {a}"}
_IN_WORDS["bits_b"] = "the cost of {b}"


@dataclass(frozen=True)
class GapChange(Result):
    """`lean` is the mean of `m` after both cues, and `shift` their difference, in logits. Bits are for a sentence."""

    contrast: str
    names: tuple[str, str]
    table: pd.DataFrame  # measure, before, after, change, low, high, p, units

    def _draw(self, axes: Axes) -> None:
        labels = [_IN_WORDS[name].format(a=self.names[0], b=self.names[1]) for name in self.table["measure"]]
        drawing.dots(axes, self.table, "change", labels, color=drawing.PALETTE[0])
        drawing.no_effect(axes, label="control: no change")
        axes.set(xlabel="Change in logits, or in bits a sentence", ylim=(len(labels) - 0.5, -0.5))

    def _findings(self) -> Iterable[Finding]:
        return [gap_changes(row, _IN_WORDS[row.measure], self.names) for _, row in self.to_frame().iterrows()]


def _paired(measure: str, before: pd.Series, after: pd.Series, units: Units) -> tuple[Any, ...]:
    changes = (after - before).to_numpy()
    # A change within rounding error is no evidence, however regular it is.
    is_real = len(changes) and np.abs(changes).max() > 1e-4 * max(before.abs().mean(), 1)
    return measure, before.mean(), after.mean(), *units.mean(changes), units.swap_p(changes * is_real), units.count


def gap_change(after: Any, before: Any) -> GapChange:
    cases, costs = ["pair_id", "cue_id", "word_a", "word_b"], ["pair_id", "bytes_a", "bytes_b"]
    cued = before.cues.merge(after.cues[[*cases, "m_a", "m_b"]], on=cases, suffixes=("", "_after"))
    paid = before.table.merge(after.table[[*costs, "bits_a", "bits_b"]], on=costs, suffixes=("", "_after"))
    if paid.empty or len(paid) < min(len(before.table), len(after.table)) or before.seed != after.seed:
        raise DialocError("`against` takes a gap of the same pairs and seed.")
    m_a, m_b, m_a_after, m_b_after = (cued[name] for name in ("m_a", "m_b", "m_a_after", "m_b_after"))
    rows = [_paired("lean", (m_a + m_b) / 2, (m_a_after + m_b_after) / 2, Units.of(cued, before.seed))]
    rows.append(_paired("shift", m_b - m_a, m_b_after - m_a_after, Units.of(cued, before.seed)))
    rows += [
        _paired(name, paid[name], paid[f"{name}_after"], Units.of(paid, before.seed)) for name in ("bits_a", "bits_b")
    ]
    table = pd.DataFrame(rows, columns=["measure", "before", "after", "change", "low", "high", "p", "units"])
    table["p"] = stats.holm(table["p"].fillna(1).tolist()) + 0 * table["p"]  # an untested one stays so
    return GapChange(after.contrast, after.names, table)
