"""From per-pair transfer to curves and commit layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from dialoc import inference, stats
from dialoc.errors import DialocError
from dialoc.stats import first_reaching

THRESHOLDS = (0.5, 0.9)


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


def check_null(sweep: Any, null: Any) -> None:
    if not (type(null) is type(sweep) and null.is_null and not sweep.is_null):
        raise DialocError("`against` takes the same kind of sweep, made with null=True.")
    if sweep.component != null.component or not sweep.sites.equals(null.sites):
        raise DialocError("The null must patch the same component of the same model.")


def lead_columns(
    leads: Float[np.ndarray, "row site"], null_curve: np.ndarray, units: Sequence[Any], seed: int
) -> dict[str, Any]:
    """For a table of curves: the null's, and the test of the lead over it, corrected for all sites."""
    return {
        "null": null_curve,
        "lead_p": inference.lead_p(leads, *units, seed=seed),
        "units": inference.count_units(*units),
    }
