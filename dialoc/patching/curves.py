"""From per-pair transfer to curves and commit layers."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from dialoc import stats

THRESHOLDS = (0.5, 0.9)


def first_reaching(curves: Float[np.ndarray, "... layer"], threshold: float) -> np.ndarray:
    """The first layer at or above `threshold`; infinite for a curve that never gets there."""
    reached = curves >= threshold
    return np.where(reached.any(axis=-1), reached.argmax(axis=-1), np.inf)


def commit_table(
    curve: Float[np.ndarray, " layer"],
    resampled: Float[np.ndarray, "resample layer"],
    thresholds: Sequence[float],
) -> pd.DataFrame:
    rows = []
    for threshold in thresholds:
        layer = float(first_reaching(curve, threshold))
        low, high = stats.interval(first_reaching(resampled, threshold))
        depth = layer / max(len(curve) - 1, 1)
        rows.append({"threshold": threshold, "layer": layer, "depth": depth, "low": low, "high": high})
    return pd.DataFrame(rows).replace(np.inf, np.nan).astype(dict.fromkeys(["layer", "low", "high"], "Int64"))
