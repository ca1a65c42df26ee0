"""How a variety's subspace angle goes with its chrF++ through training: figure 6 of When Alignment Hurts."""

import math

import pandas as pd

TO_DOMINANT, TO_FIRST = "the dominant variety's probe", "the first probe"
_FEWEST_POINTS = 4  # with three, the correlation that is left after the step's is always 1 or -1


def with_angles(tracking: pd.DataFrame, refreshes: pd.DataFrame) -> pd.DataFrame:
    """Two varieties share one probe, which has no angle to itself. Its drift then stands in."""
    if tracking["angle"].notna().any():
        return tracking.assign(angle_to=TO_DOMINANT)
    drifted = tracking.merge(refreshes[["system", "seed", "step", "drift_from_start"]])
    return drifted.assign(angle=drifted["drift_from_start"].where(drifted["chrf"].notna()), angle_to=TO_FIRST)


def _correlated(points: pd.DataFrame) -> dict[str, float]:
    """Whatever grows with training correlates with the score, so the step is the angle's control."""
    r = points[["angle", "chrf", "step"]].corr(min_periods=_FEWEST_POINTS)
    with_angle, with_step, between = r["angle"]["chrf"], r["step"]["chrf"], r["angle"]["step"]
    unexplained = (1 - with_step**2) * (1 - between**2)
    beyond = (with_angle - with_step * between) / math.sqrt(unexplained) if unexplained > 1e-12 else math.nan
    return {"points": len(points), "r": with_angle, "r_of_step": with_step, "r_beyond_step": beyond}


def correlations(tracking: pd.DataFrame, refreshes: pd.DataFrame) -> pd.DataFrame:
    """For each training run and variety. A run's refreshes are not independent, so there is no test."""
    labels = ["system", "seed", "variety", "angle_to"]
    by_run = with_angles(tracking, refreshes).dropna(subset=["angle", "chrf"]).groupby(labels, sort=False)
    return pd.DataFrame([dict(zip(labels, key, strict=True)) | _correlated(points) for key, points in by_run])
