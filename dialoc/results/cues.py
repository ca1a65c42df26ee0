"""The cued choice's test, figure and finding. `gap` and patching at cues share them."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from dialoc import inference
from dialoc.results import drawing
from dialoc.results.findings import SIGNIFICANT, Estimate, Finding, finding, p_text, too_few

EVERY_WORD = "(all)"
STRONG = 0.7  # the share of cases below which the sentence calls an effect weak
_CONTROL = ("sides swapped at random", 0)


def preferences(contrast: str, cases: pd.DataFrame, seed: int) -> pd.DataFrame:
    """From cases with `m_a`, `m_b` and `unit`; and `cue_unit`, if they have a cue."""
    shifts = (cases["m_b"] - cases["m_a"]).to_numpy()
    units = [cases[name] for name in ("unit", "cue_unit") if name in cases]
    share, shift, p = Estimate(), Estimate(), math.nan
    if len(cases):
        share, shift = Estimate(*inference.share(shifts > 0, *units)), Estimate(*inference.mean(shifts, *units))
        p = float(inference.swap_p(shifts, *units, seed=seed))
    row = {"contrast": contrast, "words": EVERY_WORD, "points": len(cases)}
    row |= {"share": share.value, "low": share.low, "high": share.high} | shift.columns("gap")
    return pd.DataFrame([row | {"units": inference.count_units(*units), "p": p}])


def draw_shifts(axes: Axes, cases: pd.DataFrame, names: tuple[str, str]) -> None:
    """The control is the same shifts with either sign, which is what random swaps give on average."""
    shifts = cases["m_b"] - cases["m_a"]
    reach = float(shifts.abs().max()) if shifts.any() else 1.0
    bins = {"bins": 30, "range": (-reach, reach)}
    axes.hist(shifts, **bins, color=drawing.PALETTE[0], label="measured")  # type: ignore[arg-type]
    either_sign = pd.concat([shifts, -shifts])
    outline = {"histtype": "step", "color": "black", "linestyle": ":", "label": "control: varieties swapped at random"}
    axes.hist(either_sign, weights=[0.5] * len(either_sign), **bins, **outline)  # type: ignore[arg-type]
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel=f"Shift toward {names[1]}, in logits", ylabel="Number of cases")


def follows_cue(
    row: pd.Series, names: Sequence[str], passed_over: Mapping[str, int], advice: tuple[str, str]
) -> Finding:
    """`advice` ends the sentence: the first if the model follows the cue, and the second if not."""
    shift = Estimate.of(row, "gap")
    measured = (
        "Putting one sentence from {a} into {b} shifts its choice in the next toward {b} by {estimate:.2f} logits. "
        "The shift is positive in a share of {share:.2f} of {points} cases, where chance is one half"
    )
    found = None if math.isnan(row.p) else row.p < SIGNIFICANT and shift.value > 0
    if found is None:
        wording = "whether the model follows a cue is untested: {too_few}.{reasons}"
        wording += f" {measured}." if row.points else ""
    else:
        verdict = "follows the cue" if found else "does not clearly follow the cue"
        verdict += ", though weakly" if found and row.share < STRONG else ""
        wording = f"the model {verdict}. {measured} ({{p}}, over {{units}} distinct choices). "
        wording += advice[0] if found else advice[1]
    reasons = "".join(f" In {count} pairs {reason}." for reason, count in passed_over.items())
    details = {"a": names[0], "b": names[1], "share": Estimate.of(row, "share"), "points": row.points}
    details |= {"p": p_text(row.p), "units": row.units, "too_few": too_few(row.units, "choices"), "reasons": reasons}
    return finding(row.contrast, "follows cue", wording, shift, found=found, control=_CONTROL, **details)
