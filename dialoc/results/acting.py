"""Whether a penalty acted, from its measures on validation pairs."""

import math

import pandas as pd

from dialoc.results.findings import Estimate, Finding, finding, too_few

THRESHOLD = 0.8  # of the baseline's value
PROBE = "probe_accuracy"
# What it means if a measure is the first that fails to fall.
_FAILURES = {
    "all": "the penalty of {system} is not shown to act",
    "sentences": "the penalty of {system} falls only on the prompt's fixed words or its first token",
    "same_norms": "the penalty of {system} falls only because all activations shrink",
}


def _first_failure(rows: pd.DataFrame, doses: int) -> str | None:
    limit = Estimate(THRESHOLD, THRESHOLD, THRESHOLD)
    for measure in _FAILURES:
        row = rows[rows["measure"] == measure].iloc[0]
        if not (limit.exceeds(Estimate.of(row), doses) and row["worst_seed"] < THRESHOLD):
            return measure
    return None


def acts(rows: pd.DataFrame, doses: int) -> bool | None:
    """From one system's rows of `acting.csv`, corrected for the number of doses tried. None if there is no test."""
    return None if rows.empty or rows["low"].isna().any() else _first_failure(rows, doses) is None


def _about_the_probe(row: pd.Series) -> str:
    accuracies = f"accuracy {row['own']:.2f}, against the baseline's {row['baseline']:.2f}"
    if row["high"] < 0:
        return f" A fresh probe tells the varieties apart less well: {accuracies}."
    return f" A fresh probe is not clearly worse ({accuracies}), so the variety may only have moved elsewhere."


def diverged(system: str, reason: str) -> Finding:
    wording = "{system} diverged, so it is untested: {reason}."
    return finding("validation", "penalty acts", wording, Estimate(), system=system, reason=reason)


def penalty_acts(system: str, rows: pd.DataFrame, first_share: float = math.nan) -> Finding:
    """`first_share` is the penalty's share of the gradient at the first step."""
    control = ("baseline", 1)
    if rows.empty:
        wording = "whether the penalty of {system} acts is untested: it was not measured beside a baseline."
        return finding("validation", "penalty acts", wording, Estimate(), control=control, system=system)
    by_measure, doses = rows.set_index("measure"), int(rows["doses"].iloc[0])
    found, share = acts(rows, doses), Estimate.of(by_measure.loc["all"])
    if found is None:
        wording = "whether the penalty of {system} acts is untested: among the validation pairs, {too_few}."
        if math.isnan(share.value):
            wording = "whether the penalty of {system} acts is untested: it is 0 in the baseline too."
    else:
        wording = _FAILURES.get(_first_failure(rows, doses) or "", "the penalty of {system} acts") + "."
    if first_share > 0:
        wording += " Its gradient began at {first_share:.2g} times the language model's."
    wording += (
        " It ends at {estimate:.2f} of the baseline's, at {sentences:.2f} on the sentences' own tokens, and at "
        "{same_norms:.2f} with the baseline's norms. All three must be clearly below {threshold}.{probe}"
    )
    details = {name: by_measure["value"][name] for name in ("sentences", "same_norms")}
    details |= {
        "system": system,
        "threshold": THRESHOLD,
        "first_share": first_share,
        "too_few": too_few(rows["units"].iloc[0]),
    }
    probe = _about_the_probe(by_measure.loc[PROBE]) if found else ""
    return finding("validation", "penalty acts", wording, share, found=found, control=control, probe=probe, **details)
