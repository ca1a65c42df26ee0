"""The cued choice's test, figures and finding. `gap`, patching at cues, circuits and steering share them."""

import math
from collections.abc import Mapping, Sequence
from enum import Enum

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dialoc import inference
from dialoc.results import drawing
from dialoc.results.findings import SIGNIFICANT, Estimate, Finding, finding, p_text, too_few

EVERY_WORD = "(all)"
STRONG = 0.7  # the share of cases below which the sentence calls an effect weak
FOLLOWS = "follows cue"
CUE_KINDS = ("none", "a", "b", "noise")  # `noise` is side a, evened
_CONTROL = ("typing errors that are as surprising", 0)


class Verdict(Enum):
    """Each is the opening of its sentence."""

    FOLLOWS = "the model follows the cue"
    NO_SHIFT = "the model does not clearly follow the cue: no shift is shown"
    NOISE = "the model does not clearly follow the cue: the shift is not shown to be more than noise would give"
    COPYING = "the model does not clearly follow the cue: the shift may be only a copying of letters"
    FEW_CHOICES = "whether the model follows a cue is untested: {too_few}"
    FEW_EVENED = (
        "whether the model follows a cue is untested: noise cannot be ruled out, as too few cues could be evened"
    )
    FEW_UNSHARED = (
        "whether the model follows a cue is untested: copying cannot be ruled out, as too few choices have a cue "
        "without their own change of letters"
    )
    OLDER = "whether the model follows a cue is untested: an older dialoc measured it without a control for noise"

    @property
    def found(self) -> bool | None:
        outcomes = {Verdict.FOLLOWS: True, Verdict.NO_SHIFT: False, Verdict.NOISE: False, Verdict.COPYING: False}
        return outcomes.get(self)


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


def _shift_columns(name: str, cases: pd.DataFrame, suffix: str, seed: int) -> dict[str, float]:
    shifts, units = cases[f"m_b{suffix}"] - cases[f"m_a{suffix}"], (cases["unit"], cases["cue_unit"])
    shift = Estimate(*inference.mean(shifts, *units)) if len(cases) else Estimate()
    columns = {"p": float(inference.swap_p(shifts, *units, seed=seed)), "units": inference.count_units(*units)}
    return shift.columns(name) | {f"{name}_{key}": value for key, value in (columns | {"points": len(cases)}).items()}


def cue_test(contrast: str, cases: pd.DataFrame, seed: int) -> pd.DataFrame:
    """`preferences`, with three more shifts.

    `evened_all` is after the evened cues. On the cases that share no edit with their cue, `unshared` is after the real
    cues, and `evened` after the evened ones.
    """
    is_evened, is_unshared = cases["m_a_evened"].notna(), ~cases["shares_edit"]
    columns = _shift_columns("evened", cases[is_evened & is_unshared], "_evened", seed)
    columns |= _shift_columns("evened_all", cases[is_evened], "_evened", seed)
    columns |= _shift_columns("unshared", cases[is_unshared], "", seed)
    return preferences(contrast, cases, seed).assign(**columns, cues_not_evened=cases["cue_id"][~is_evened].nunique())


def verdict(row: pd.Series) -> Verdict:
    """From a row of `cue_test`: the first part of the test that fails, if one does."""
    if "evened" not in row:
        return Verdict.OLDER
    parts = [
        ("gap", row.p, Verdict.FEW_CHOICES, Verdict.NO_SHIFT),
        ("evened_all", row.evened_all_p, Verdict.FEW_EVENED, Verdict.NOISE),
        ("evened", row.evened_p, Verdict.FEW_UNSHARED, Verdict.COPYING),
        ("unshared", row.unshared_p, Verdict.FEW_UNSHARED, Verdict.COPYING),
    ]
    for shift, p, without_test, failed in parts:
        if pd.isna(p):
            return without_test
        if not (p < SIGNIFICANT and Estimate.of(row, shift).low > 0):
            return failed
    return Verdict.FOLLOWS


def rates(contrast: str, cases: pd.DataFrame) -> pd.DataFrame:
    """For each kind of cue, the share of cases in which b's whole word is the likelier."""
    rows = []
    for cue in CUE_KINDS:
        scored = cases.dropna(subset=f"whole_{cue}")
        units = [scored["unit"]] if cue == "none" else [scored["unit"], scored["cue_unit"]]
        rate = inference.share(scored[f"whole_{cue}"] > 0, *units) if len(scored) else Estimate()
        rows.append((contrast, cue, *rate))
    return pd.DataFrame(rows, columns=["contrast", "cue", "rate", "low", "high"])


def rates_by_cue(rows: pd.DataFrame) -> dict[str, Estimate]:
    return {row.cue: Estimate.of(row, "rate") for _, row in rows.iterrows()}


def draw_rates(axes: Axes, rows: pd.DataFrame, names: tuple[str, str]) -> None:
    labels = {"none": "no cue", "a": names[0], "noise": f"control: {names[0]}\nwith typing errors", "b": names[1]}
    by_cue = rates_by_cue(rows)
    for place, cue in enumerate(labels):
        colour = drawing.PALETTE[0] if cue == "b" else drawing.GREY if cue == "noise" else "black"
        axes.hlines(place, by_cue[cue].low, by_cue[cue].high, color=colour)
        axes.plot(by_cue[cue].value, place, "o", color=colour, clip_on=False)
    axes.set_yticks(range(len(labels)), list(labels.values()))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlabel=f"Choices that go to {names[1]}", ylabel="The cue", xlim=(0, 1), ylim=(len(labels) - 0.5, -0.5))


def draw_shifts(axes: Axes, cases: pd.DataFrame, names: tuple[str, str]) -> None:
    real, evened = cases["m_b"] - cases["m_a"], (cases["m_b_evened"] - cases["m_a_evened"]).dropna()
    reach = float(pd.concat([real, evened]).abs().max()) if real.any() else 1.0
    bins = {"bins": 30, "range": (-reach, reach)}
    axes.hist(real, **bins, color=drawing.PALETTE[0], label="the real cues")  # type: ignore[arg-type]
    axes.hist(evened, **bins, histtype="step", color="black", label="the evened cues")  # type: ignore[arg-type]
    axes.axvline(0, color="black", linestyle=":", linewidth=1, label="control: no shift")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel=f"Shift toward {names[1]}, in logits", ylabel="Number of cases")


def _shifts_in_words(row: pd.Series) -> str:
    if not row.points:
        return ""
    wording = " A cue in {b} shifts the choice toward {b} by {real:.2f} logits, over {row[points]} cases."
    if row.get("evened_all_points"):
        wording += " With typing errors that make both cues as surprising, the shift is {evened_all:.2f}"
        if 0 < row.evened_points < row.evened_all_points:
            wording += "; and in the {row[evened_points]} cases whose cue lacks the choice's own change of letters, it "
            wording += "is {estimate:.2f}, from {unshared:.2f} with the real cues"
        wording += "." if pd.isna(row.evened_p) else " ({p}, over {row[evened_units]} distinct choices)."
    if row.get("cues_not_evened"):
        wording += " In {row[cues_not_evened]} pairs the cue could not be evened."
    return wording


def follows_cue(
    row: pd.Series,
    names: Sequence[str],
    passed_over: Mapping[str, int],
    advice: tuple[str, str],
    by_cue: Mapping[str, Estimate] | None = None,
) -> Finding:
    """From a row of `cue_test`. `advice` ends the sentence: the first if the cue is followed, else the second."""
    outcome = verdict(row)
    wording = outcome.value + (", though weakly." if outcome.found and row.share < STRONG else ".")
    if by_cue and row.points:
        wording += (
            " It picks the word of {b} in {rates[none]:.0%} of choices with no cue, {rates[a]:.0%} after {a}, and "
            "{rates[b]:.0%} after {b}."
        )
        wording += " After {a} with typing errors, it does so in {rates[noise]:.0%}." * bool(row.evened_all_points)
    wording += _shifts_in_words(row) + "{reasons}"
    wording += "" if outcome.found is None else f" {advice[0] if outcome.found else advice[1]}"
    details = {"a": names[0], "b": names[1], "row": row, "rates": by_cue, "real": Estimate.of(row, "gap")}
    details["reasons"] = "".join(f" In {count} pairs {reason}." for reason, count in passed_over.items())
    details["too_few"], shift = too_few(row.units, "choices"), Estimate()
    if outcome is not Verdict.OLDER:
        details |= {name: Estimate.of(row, name) for name in ("evened_all", "unshared")} | {"p": p_text(row.evened_p)}
        shift = Estimate.of(row, "evened")
    return finding(row.contrast, FOLLOWS, wording, shift, found=outcome.found, control=_CONTROL, **details)
