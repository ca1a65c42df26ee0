"""Do models differ in the depth at which half transfers?"""

from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np
import pandas as pd

from dialoc import stats
from dialoc.inference import Units
from dialoc.results import Estimate, Finding, Run
from dialoc.results.findings import too_few
from dialoc.results.model_differences import models_differ, untested
from dialoc.stats import SIGNIFICANT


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
    cases = pd.concat({label: part[0] for label, part in parts.items()})
    roles = [cases["unit"]]
    if "cue_id" in cases:  # which choices are the same depends on the tokenizer, so the first model's units count
        unit_of = cases.drop_duplicates("pair_id").set_index("pair_id")["unit"].to_dict()
        roles = [cases[name].map(lambda pair_id: unit_of.get(pair_id, pair_id)) for name in ("pair_id", "cue_id")]
    counts = np.vstack([np.ones(len(cases)), Units(*roles, seed=seed).weights()])
    depths = {}
    for label, (_, moved, gaps) in parts.items():
        of_model = counts[:, cases.index.get_level_values(0) == label]
        with np.errstate(invalid="ignore", divide="ignore"):
            layers = stats.first_reaching(of_model @ moved / (of_model @ gaps)[:, None], 0.5)
        depths[label] = np.minimum(layers / max(moved.shape[1] - 1, 1), 1)
    return depths, min(Units(*(role.loc[label] for role in roles)).count for label in parts)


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
    return models_differ(contrast, rows, "the depth at which half transfers", ".2f")


def by_depth(runs: Mapping[str, Run], needs: str | None = None) -> Iterator[Finding]:
    """`needs` is a claim that a model must have shown for its curve to count."""
    by_contrast: dict[str, dict[str, pd.DataFrame]] = {}
    for label, run in runs.items():
        found = run.findings().query("outcome == 'found'")
        shown = set(found[found["claim"] == needs]["contrast"])
        for contrast, rows in run.table("patching").groupby("contrast", sort=False):
            by_model = by_contrast.setdefault(contrast, {})
            if needs is None or contrast in shown:
                by_model[label] = rows
    for contrast, tables in by_contrast.items():
        yield depth_finding(contrast, tables)
