"""The claims about translation scores: do they beat copying, and if a penalty acted, did it help?"""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from dialoc.decoupling.claims import penalty_acts
from dialoc.results import Estimate, Finding, Retelling, claim, verdict
from dialoc.results.claims import Measure
from dialoc.results.findings import is_clear, p_text, too_few
from dialoc.stats import FEWEST_UNITS, SIGNIFICANT

_NOT_TRAINED = ["copy", "untuned"]


def with_direction(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(direction=table["source"] + " → " + table["target"])


def _against_copying(row: pd.Series, name: str) -> tuple[bool | None, Estimate, dict[str, Any]]:
    """One two-sided test decides both claims: whether they differ, by how much, and the sentence's details."""
    lead = Estimate.of(row, "difference")
    differs = None if row["units"] < FEWEST_UNITS else is_clear(row["p_holm"], lead, 0)
    details = {"name": name, "p": p_text(row["p_holm"]), "too_few": too_few(row["units"])}
    return differs, lead, details | {"control": ("copying the source", 0)}


@claim(
    "beats copying",
    question=2,
    control="Copying the source sentence unchanged, which is a strong translation between close varieties.",
    placebo="as many errors as the source",
    brief="{model} translates better than plain copying",
    rank=3,
    measure=Measure("Translation, less copying, in chrF++"),
    compared="chrF++ over copying",
)
def beats_copying(row: pd.Series, name: str) -> Finding:
    differs, lead, details = _against_copying(row, name)
    found = differs and lead.value > 0
    wording = f"{{name}} {'beats' if found else 'does not beat'} copying the source: a difference of "
    if found is None:
        wording = "{name} is untested against copying the source: among the test pairs, {too_few}. The difference is "
    return verdict(row.direction, wording + "{estimate:.1f} chrF++.", lead, found, **details)


@claim("below copying", placebo="as many errors as the source")
def below_copying(row: pd.Series, name: str) -> Finding:
    differs, lead, details = _against_copying(row, name)
    wording = f"{{name}} is {'below' if differs else 'within noise of'} copying ({{p}} after Holm's correction)."
    return verdict(row.direction, wording, lead, differs, **details)


def copying_findings(tests: pd.DataFrame, system: str = "model", name: str = "the model") -> Iterator[Finding]:
    """The second claim is made only of a system that scores lower."""
    for _, row in with_direction(tests[(tests["system"] == system) & (tests["control"] == "copy")]).iterrows():
        yield beats_copying(row, name)
        if row["difference"] < 0 and row["units"] >= FEWEST_UNITS:
            yield below_copying(row, name)


def score_findings(scores: pd.DataFrame) -> Iterator[Finding]:
    wording = "untested, as there is no other system to set beside it. chrF++ is {estimate:.1f}."
    for _, row in with_direction(scores).iterrows():
        yield beats_copying.untested(row.direction, wording, Estimate.of(row, "chrf"))


def gain_in_words(tests: pd.DataFrame, acted: bool | None) -> tuple[bool | None, str]:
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
        missing = "a finished run of its control, the random arm"
        return None, f"is above the baseline, but no gain is claimed without {missing}"
    if ((controls["p_holm"] < SIGNIFICANT) & (controls["low"] > 0)).all():
        return True, f"gains over both the baseline and {others[0]}"
    return False, f"is above the baseline but not above {others[0]}, so no gain is claimed"


def _judged(tests: pd.DataFrame) -> list[str]:
    """The systems that are no control."""
    others = {*tests["control"], "baseline"}
    return [name for name in tests["system"].unique() if name not in others and name.partition("-")[0] != "random"]


def _gain_measure(told: Retelling) -> Measure:
    untrained = told.run.table("untrained")["system"] if "untrained" in told.run.tables else []
    system = [*untrained, *_judged(told.run.table("tests"))][told.place]
    return Measure(f"Translation by {system}, less the baseline, in chrF++")


@claim(
    "gains",
    question=5,
    control="For a gain: the baseline, and a penalty of the same strength on a random direction.",
    limit="That the same holds for a larger model, more data or longer training.",
    placebo="arms alike, but for their seeds",
    brief="extra training that parts the varieties helps {model} translate",
    rank=2,
    measure=_gain_measure,
)
def gains(direction: str, system: str, tests: pd.DataFrame, acted: bool | None, note: str = "") -> Finding:
    controls = tests[~tests["control"].isin(_NOT_TRAINED)]
    leads = {row.control: Estimate.of(row, "difference") for _, row in controls.iterrows()}
    found, words = gain_in_words(tests, acted)
    wording = "{system} {verdict}" + ("; against baseline, {estimate:.1f} chrF++" if "baseline" in leads else "")
    lead = leads.pop("baseline", Estimate())
    others = "".join(f"; against {control}, {over:.1f} chrF++" for control, over in leads.items())
    details = {"system": system, "verdict": words, "others": others, "note": note}
    return verdict(direction, wording + "{others}.{note}", lead, found, control=("baseline", 0), **details)


def _about_the_sweep(system: str, doses: pd.DataFrame | None, scored: set[str]) -> str:
    rows = None if doses is None else doses[doses["system"] == system]
    if doses is None or rows is None or rows.empty:
        return ""
    chose = "chose" if rows["chosen"].any() else "did not choose"
    choice = f" Of {rows['doses'].iloc[0]} doses, validation {chose} this one."
    others = set(doses["system"][~doses["chosen"] & (doses["arm"] == rows["arm"].iloc[0])])
    return choice + (" The test is corrected for the sweep." if others & scored else "")


def arm_findings(tables: Mapping[str, pd.DataFrame]) -> Iterator[Finding]:
    """`tables` are a run's, by name."""
    tests, doses, measures = with_direction(tables["tests"]), tables.get("doses"), tables.get("acting")
    scored, judged = set(tests["system"]), _judged(tests)
    swept = {} if doses is None else dict(doses.query("arm != 'baseline'")[["system", "diverged"]].to_numpy())
    first_steps = tables["steps"].query("step == 1")
    acted = {}
    untrained = dict(tables["untrained"].to_numpy()) if "untrained" in tables else {}
    for system, reason in untrained.items():
        wording, details = (
            "{system} is untested, since it was not trained: {reason}.",
            {"system": system, "reason": reason},
        )
        yield penalty_acts.untested("validation", wording, **details)
        yield from (gains.untested(direction, wording, **details) for direction in tests["direction"].unique())
    for system in [name for name in dict.fromkeys([*swept, *judged]) if name not in untrained]:
        rows = pd.DataFrame() if measures is None else measures[measures["system"] == system]
        shares = first_steps[first_steps["system"] == system].get("gradient_share", pd.Series([], dtype=float))
        if reason := swept.get(system):
            wording = "{system} diverged, so it is untested: {reason}."
        else:
            older = "an older dialoc trained it, and kept no directions"
            reason = older if "baseline" in scored else "that needs the baseline arm"
            wording = "whether the penalty of {system} acts is untested: {reason}."
        acts = penalty_acts.untested("validation", wording, system=system, reason=reason)
        yield (acts := penalty_acts(system, rows, shares.mean()) if len(rows) and not swept.get(system) else acts)
        acted[system] = acts.outcome == "found"
    for direction, in_direction in tests.groupby("direction", sort=False):
        for system, rows in in_direction.groupby("system", sort=False):
            if system in judged:
                yield gains(direction, system, rows, acted[system], _about_the_sweep(system, doses, scored))
            if system in (*judged, "baseline"):
                yield from copying_findings(in_direction, system, system)
