"""Whether a penalty acted, from its measures on validation pairs."""

import math

import pandas as pd
from scipy.stats import t as student

from dialoc.results import Estimate, Finding, claim, verdict
from dialoc.results.findings import too_few
from dialoc.stats import SIGNIFICANT

THRESHOLD = 0.8  # of the baseline's value
PROBE = "probe_accuracy"
_MEASURES = {
    "all": "It ends at {} of the baseline's",
    "sentences": "On the sentences' own tokens it ends at {}",
    "same_norms": "With the baseline's norms it ends at {}",
}
# What a measure leaves open, if it is the first that fails to fall.
_DOUBTS = {
    "all": "",
    "sentences": " beyond the prompt's fixed words and its first token",
    "same_norms": " beyond a shrinking of all activations",
}


def _first_failure(rows: pd.DataFrame, doses: int) -> pd.Series | None:
    limit = Estimate(THRESHOLD, THRESHOLD, THRESHOLD)
    for _, row in rows[rows["measure"] != PROBE].iterrows():
        if not (limit.exceeds(Estimate.of(row), doses) and row["worst_seed"] < THRESHOLD):
            return row
    return None


def falls(rows: pd.DataFrame, doses: int) -> bool | None:
    """Whether every measure lies below the threshold in the seeds at hand. None if there is no test.

    `rows` are one system's in `acting.csv`, and `doses` is the number tried.
    """
    return None if rows.empty or rows["low"].isna().any() else _first_failure(rows, doses) is None


def _beyond_luck(rows: pd.DataFrame) -> bool:
    """A one-sided t-test over the seeds, since the intervals cover only the pairs.

    The standard error of a mean is never more than its distance from the highest value.
    """
    rows = rows[rows["measure"] != PROBE]
    reach = student.isf(SIGNIFICANT, rows["seeds"] - 1) * (rows["worst_seed"] - rows["value"])
    return bool((rows["value"] + reach < 1).all())


def _about_the_probe(row: pd.Series) -> str:
    accuracies = f"accuracy {row['own']:.2f}, against the baseline's {row['baseline']:.2f}"
    if row["high"] < 0 and row["worst_seed"] < 0:
        return f" A fresh probe tells the varieties apart less well: {accuracies}."
    return f" A fresh probe is not clearly worse ({accuracies}), so the variety may only have moved elsewhere."


@claim(
    "penalty acts",
    question=5,
    control="For the penalty: the baseline, trained on the same examples in the same order.",
    limit="That the variety is gone from the model. It may have moved to another direction.",
    placebo="a share of 1e-5, and other batches",
)
def penalty_acts(system: str, rows: pd.DataFrame, first_share: float = math.nan) -> Finding:
    """`first_share` is the penalty's share of the gradient at the first step."""
    by_measure, doses = rows.set_index("measure"), int(rows["doses"].iloc[0])
    found, share, failure = falls(rows, doses), Estimate.of(by_measure.loc["all"]), _first_failure(rows, doses)
    if found is None:
        reason = "it is 0 in the baseline too" if math.isnan(share.value) else "among the validation pairs, {too_few}"
        wording = f"whether the penalty of {{system}} acts is untested: {reason}."
    elif found and rows["seeds"].iloc[0] == 1:
        found, wording = None, "whether the penalty of {system} acts is untested: it falls, but in one seed alone, "
        wording += "and two trainings can drift apart by chance."
    elif found and not _beyond_luck(rows):
        found = False
        wording = "the penalty of {system} is not shown to act: its seeds differ too much to rule out luck."
    elif failure is None:
        wording = "the penalty of {system} acts."
    else:
        wording = f"the penalty of {{system}} is not shown to act{_DOUBTS[failure['measure']]}."
    for measure in by_measure.index.intersection(list(_MEASURES), sort=False):
        wording += f" {_MEASURES[measure].format(format(Estimate.of(by_measure.loc[measure]), '.2f'))}."
    wording += " To act, each must be clearly below {threshold}"
    if failure is not None and failure["seeds"] > 1:
        wording += f" in every seed, and one has {failure['worst_seed']:.2f}"
    wording += ". Its gradient began at {first_share:.2g} times the language model's." if first_share > 0 else "."
    wording += _about_the_probe(by_measure.loc[PROBE]) if found else ""
    details = {"system": system, "threshold": THRESHOLD, "first_share": first_share}
    details["too_few"] = too_few(rows["units"].iloc[0])
    return verdict("validation", wording, share, found, control=("baseline", 1), **details)
