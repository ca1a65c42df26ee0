"""Do models differ? Every two are tested, and a finding states the clearest difference of each kind."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from dialoc import inference, stats
from dialoc.results.findings import SIGNIFICANT, Estimate, Finding, finding, too_few
from dialoc.results.runs import Run

CLAIM = "models differ"
_CONTROL = ("no difference", 0)


def _stated(contrast: str, rows: Sequence[dict[str, Any]], measure: str, spec: str) -> Finding:
    """Each row has two models as `more` and `less`, their values, the `difference` and whether it is `found`."""
    clearest = max(rows, key=lambda row: (row["found"], row["difference"].value))
    wording = "{row[more]} and {row[less]} " + ("differ" if clearest["found"] else "do not clearly differ")
    wording += f" in {{measure}}, with {{row[values][0]:{spec}}} against {{row[values][1]:{spec}}}: a difference of "
    wording += f"{{estimate:{spec}}}."
    if len(rows) > 1:
        wording += " After correction, {differing} of {count} comparisons between two models show one{listed}."
    differing = [f"{row['more']} over {row['less']}" for row in rows if row["found"]]
    details = {"row": clearest, "measure": measure, "differing": len(differing), "count": len(rows)}
    details["listed"] = f": {'; '.join(differing)}" if len(differing) > 1 else ""
    return finding(
        contrast, CLAIM, wording, clearest["difference"], found=clearest["found"], control=_CONTROL, **details
    )


def untested(contrast: str, reason: str) -> Finding:
    wording = ("whether" if contrast else "Whether") + " the models differ is untested: {reason}."
    return finding(contrast, CLAIM, wording, Estimate(), reason=reason)


def by_intervals(runs: Mapping[str, Run], measures: Mapping[str, str]) -> Iterator[Finding]:
    """From the runs' own findings. `measures` says in words what each claim's value is."""
    tables = pd.concat({label: run.findings() for label, run in runs.items()}, names=["model"]).reset_index("model")
    tables = tables[tables["claim"].isin(measures)].drop_duplicates(["model", "contrast", "claim"])
    if tables.empty:
        yield untested("", "these runs have no measure that means the same in every model")
    for (contrast, claim), rows in tables.groupby(["contrast", "claim"], sort=False):
        tested = rows[rows["low"].notna() & (rows["outcome"] != "untested")].sort_values("value", ascending=False)
        twos = list(combinations([(row.model, Estimate.of(row)) for _, row in tested.iterrows()], 2))
        found = [
            {"more": more, "less": less, "values": (ours.value, theirs.value), "found": ours.exceeds(theirs, len(twos))}
            | {"difference": Estimate(ours.value - theirs.value, ours.low - theirs.high, ours.high - theirs.low)}
            for (more, ours), (less, theirs) in twos
        ]
        no_two = f"{measures[claim]} was tested in fewer than two of them"
        yield _stated(contrast, found, measures[claim], ".3f") if found else untested(contrast, no_two)


def _transfers(rows: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """A row for each case, and the numerators by layer and the denominators of its transfer."""
    cases, layers = rows[rows["layer"] == 0], rows["layer"].nunique()
    if "transfer" in rows:
        return cases, rows["transfer"].to_numpy().reshape(-1, layers), np.ones(len(cases))
    moved = (rows["m_patched"] - rows["m_a"]).to_numpy().reshape(-1, layers)
    return cases, moved, (cases["m_b"] - cases["m_a"]).to_numpy()


def _depths(tables: Mapping[str, pd.DataFrame], seed: int) -> tuple[dict[str, np.ndarray], int]:
    """Each model's depth at 50%, and then the same in resamples that all models share; and the count of units."""
    parts = {label: _transfers(rows) for label, rows in tables.items()}
    cases = pd.concat({label: own[0] for label, own in parts.items()})
    roles = [cases["unit"]]
    if "cue_id" in cases:  # which choices are the same depends on the tokenizer, so the first model's units count
        unit_of = cases.drop_duplicates("pair_id").set_index("pair_id")["unit"].to_dict()
        roles = [cases[name].map(lambda own: unit_of.get(own, own)) for name in ("pair_id", "cue_id")]
    counts = np.vstack([np.ones(len(cases)), inference.unit_weights(*roles, seed=seed)])
    depths = {}
    for label, (_, moved, gaps) in parts.items():
        own = counts[:, cases.index.get_level_values(0) == label]
        with np.errstate(invalid="ignore", divide="ignore"):
            layers = stats.first_reaching(own @ moved / (own @ gaps)[:, None], 0.5)
        depths[label] = np.minimum(layers / max(moved.shape[1] - 1, 1), 1)
    return depths, min(inference.count_units(*(role.loc[label] for role in roles)) for label in parts)


def depth_finding(contrast: str, tables: Mapping[str, pd.DataFrame], seed: int = 0) -> Finding:
    """From each model's rows of `patching.csv`."""
    if len(tables) < 2:
        return untested(contrast, "fewer than two of them have a curve to read")
    depths, units = _depths(tables, seed)
    if units < stats.FEWEST_UNITS:
        return untested(contrast, too_few(units))
    twos, rows = list(combinations(sorted(depths, key=lambda label: -depths[label][0]), 2)), []
    for later, earlier in twos:
        differences = depths[later] - depths[earlier]
        # A layer is a step in depth, so the later model may have crossed up to one step sooner.
        step = 1 / max(tables[later]["layer"].nunique() - 1, 1)
        p = 2 * np.mean(differences[1:] < step - 1e-9)
        row = {"more": later, "less": earlier, "values": (depths[later][0], depths[earlier][0])}
        estimate = Estimate(differences[0], *map(float, stats.interval(differences[1:])))
        rows.append(row | {"difference": estimate, "found": bool(p * len(twos) < SIGNIFICANT)})
    return _stated(contrast, rows, "the depth at which half transfers", ".2f")


def by_depth(runs: Mapping[str, Run], needs: str | None = None) -> Iterator[Finding]:
    """`needs` is a claim that a model must have shown for its curve to count."""
    by_contrast: dict[str, dict[str, pd.DataFrame]] = {}
    for label, run in runs.items():
        found = run.findings().query("outcome == 'found'")
        shown = set(found[found["claim"] == needs]["contrast"])
        for contrast, rows in run.table("patching").groupby("contrast", sort=False):
            own = by_contrast.setdefault(contrast, {})
            if needs is None or contrast in shown:
                own[label] = rows
    for contrast, tables in by_contrast.items():
        yield depth_finding(contrast, tables)
