"""Features that are picked on half of the pairs, and tested on the other half."""

from collections.abc import Callable
from itertools import compress

import numpy as np
import pandas as pd
from jaxtyping import Float

from dialoc.contrasts import Contrast, Pair
from dialoc.contrasts.units import units_of
from dialoc.inference import Units

_PICKED = 20
COLUMNS = ["feature", "difference", "low", "high", "p"]


def confirm_features(
    contrast: Contrast, change_in: Callable[[Pair], Float[np.ndarray, " feature"]], seed: int
) -> tuple[pd.DataFrame, int]:
    """The picked features' differences on the held-out half, with p corrected for all of them; and its units."""
    is_held = Units(units_of(contrast), seed=seed).held_out_half()
    picking, held = list(compress(contrast, ~is_held)), list(compress(contrast, is_held))
    if not picking:
        return pd.DataFrame(columns=COLUMNS, dtype=float), 1
    total, squares = np.zeros(()), np.zeros(())
    for change in map(change_in, picking):
        total, squares = total + change, squares + change**2
    steadiness = np.abs(total) / np.sqrt(np.maximum(squares, 1e-300))
    picked = np.argsort(-steadiness, kind="stable")[:_PICKED]
    changes, units = np.stack([change_in(pair)[picked] for pair in held]), Units(units_of(held), seed=seed)
    # A feature must lean the same way as where it was picked.
    p = units.lead_p(changes * np.sign(total[picked]))
    rows = [(feature, *units.mean(changes[:, n]), p[n]) for n, feature in enumerate(picked)]
    return pd.DataFrame(rows, columns=COLUMNS), units.count
