"""The findings of a comparison of arms: did a penalty act, and then did it help?"""

from collections.abc import Iterable, Iterator, Mapping

import pandas as pd

from dialoc.results import acting, evaluate
from dialoc.results.findings import SIGNIFICANT, Estimate, Finding, finding, is_clear, too_few
from dialoc.stats import FEWEST_UNITS

_NOT_TRAINED = ["copy", "untuned"]


def verdict(tests: pd.DataFrame, acted: bool | None) -> tuple[bool | None, str]:
    """Whether one system gains in one direction, and in words. A gain must hold over all of its controls alike."""
    controls = tests[~tests["control"].isin(_NOT_TRAINED)]
    arms = controls["control"].str.partition("-")[0] if len(controls) else pd.Series([], dtype=str)
    if "baseline" not in set(arms):
        return None, "cannot be judged without the baseline arm"
    baseline = controls[arms == "baseline"].iloc[0]
    others = ["a random direction" if arm == "random" else arm for arm in arms if arm != "baseline"]
    if baseline.get("units", FEWEST_UNITS) < FEWEST_UNITS:
        return None, f"is untested: among the test pairs, {too_few(baseline['units'])}"
    if not acted:
        return None, "is untested, since its penalty is not shown to act"
    if not is_clear(baseline["p_holm"], Estimate.of(baseline, "difference"), 0):
        return False, "is within noise of the baseline"
    if baseline["seeds"] < 2:
        return None, "differs from the baseline, but one seed cannot show that this is more than training noise"
    if baseline["difference"] < 0:
        return False, "is worse than the baseline"
    if not others:
        return (
            None,
            "is above the baseline, but no gain is claimed without a finished run of its control, the random arm",
        )
    if ((controls["p_holm"] < SIGNIFICANT) & (controls["low"] > 0)).all():
        return True, f"gains over both the baseline and {others[0]}"
    return False, f"is above the baseline but not above {others[0]}, so no gain is claimed"


def gains(direction: str, system: str, tests: pd.DataFrame, acted: bool | None, note: str = "") -> Finding:
    controls = tests[~tests["control"].isin(_NOT_TRAINED)]
    leads = {row.control: Estimate.of(row, "difference") for _, row in controls.iterrows()}
    found, words = verdict(tests, acted)
    wording = "{system} {verdict}" + ("; against baseline, {estimate:.1f} chrF++" if "baseline" in leads else "")
    lead = leads.pop("baseline", Estimate())
    others = "".join(f"; against {control}, {own:.1f} chrF++" for control, own in leads.items())
    details = {"system": system, "verdict": words, "others": others, "note": note}
    return finding(
        direction, "gains", wording + "{others}.{note}", lead, found=found, control=("baseline", 0), **details
    )


def _about_the_sweep(system: str, doses: pd.DataFrame | None, scored: set[str]) -> str:
    rows = None if doses is None else doses[doses["system"] == system]
    if doses is None or rows is None or rows.empty:
        return ""
    chose = "chose" if rows["chosen"].any() else "did not choose"
    choice = f" Of {rows['doses'].iloc[0]} doses, validation {chose} this one."
    others = set(doses["system"][~doses["chosen"] & (doses["arm"] == rows["arm"].iloc[0])])
    return choice + (" The test is corrected for the sweep." if others & scored else "")


def _untrained(system: str, reason: str, directions: Iterable[str]) -> Iterator[Finding]:
    wording = "{system} is untested, since it was not trained: {reason}."
    for about, claim in [("validation", "penalty acts"), *((direction, "gains") for direction in directions)]:
        yield finding(about, claim, wording, Estimate(), system=system, reason=reason)


def findings(tables: Mapping[str, pd.DataFrame]) -> Iterator[Finding]:
    """`tables` are a run's, by name."""
    tests, doses, measures = evaluate.with_direction(tables["tests"]), tables.get("doses"), tables.get("acting")
    scored = list(dict.fromkeys(tests["system"]))
    judged = [
        name for name in scored if name not in {*tests["control"], "baseline"} and name.partition("-")[0] != "random"
    ]
    swept = {} if doses is None else dict(doses.query("arm != 'baseline'")[["system", "diverged"]].to_numpy())
    first_steps = tables["steps"].query("step == 1")
    acted = {}
    untrained = dict(tables["untrained"].to_numpy()) if "untrained" in tables else {}
    for system, reason in untrained.items():
        yield from _untrained(system, reason, tests["direction"].unique())
    for system in [name for name in dict.fromkeys([*swept, *judged]) if name not in untrained]:
        if swept.get(system):
            yield acting.diverged(system, swept[system])
            continue
        rows = pd.DataFrame() if measures is None else measures[measures["system"] == system]
        shares = first_steps[first_steps["system"] == system].get("gradient_share", pd.Series([], dtype=float))
        own = (
            acting.penalty_acts(system, rows, shares.mean())
            if len(rows)
            else acting.unmeasured(system, "baseline" in scored)
        )
        yield own
        acted[system] = own.outcome == "found"
    for direction, in_direction in tests.groupby("direction", sort=False):
        for system, rows in in_direction.groupby("system", sort=False):
            if system in judged:
                yield gains(direction, system, rows, acted[system], _about_the_sweep(system, doses, set(scored)))
            if system in (*judged, "baseline"):
                yield from evaluate.against_copying(direction, in_direction, system, system)
