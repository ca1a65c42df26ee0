"""Features that are picked on half of the pairs, and tested on the other half."""

from collections.abc import Callable
from itertools import compress

import numpy as np
import pandas as pd
from jaxtyping import Float

from dialoc import inference
from dialoc.contrasts import Contrast, Pair
from dialoc.contrasts.units import in_first_half, units_of

_PICKED = 20
COLUMNS = ["feature", "difference", "low", "high", "p"]


def confirm_features(
    contrast: Contrast, change_in: Callable[[Pair], Float[np.ndarray, " feature"]], seed: int
) -> tuple[pd.DataFrame, int]:
    """The picked features' differences on the held-out half, with p corrected for all of them; and its units."""
    first = in_first_half(contrast, seed)
    picking, held = list(compress(contrast, first)), list(compress(contrast, ~first))
    if not picking:
        return pd.DataFrame(columns=COLUMNS, dtype=float), 1
    total, squares = np.zeros(()), np.zeros(())
    for change in map(change_in, picking):
        total, squares = total + change, squares + change**2
    steadiness = np.abs(total) / np.sqrt(np.maximum(squares, 1e-300))
    picked = np.argsort(-steadiness, kind="stable")[:_PICKED]
    changes, units = np.stack([change_in(pair)[picked] for pair in held]), units_of(held)
    # A feature must lean the same way as where it was picked.
    p = inference.lead_p(changes * np.sign(total[picked]), units, seed=seed)
    rows = [(feature, *inference.mean(changes[:, n], units), p[n]) for n, feature in enumerate(picked)]
    return pd.DataFrame(rows, columns=COLUMNS), inference.count_units(units)
