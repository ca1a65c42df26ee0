"""In which order do several contrasts commit? (DIA-LOC, section 4.7)"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from dialoc import stats
from dialoc.contrasts.corpus import independent_groups
from dialoc.contrasts.units import units_of
from dialoc.inference import Units
from dialoc.patching.last_token import LayerSweep
from dialoc.patching.results import THRESHOLDS
from dialoc.stats import first_reaching


def commit_order(sweeps: Sequence[LayerSweep], *, seed: int = 0) -> pd.DataFrame:
    """The order in which the contrasts commit, and the share of resamples in which it holds strictly.

    Contrasts that share a sentence resample it together.
    """
    ranked = [stats.natural_order([pair.id for pair in sweep.contrast]) for sweep in sweeps]  # however a file is sorted
    contrasts = [s.contrast.with_pairs(s.contrast[row] for row in rows) for s, rows in zip(sweeps, ranked, strict=True)]
    sets = np.repeat(range(len(sweeps)), list(map(len, contrasts)))
    weights = Units(independent_groups(*contrasts), seed=seed).weights(sets.tolist())
    counts = [weights[:, sets == number] for number in range(len(sweeps))]
    by_sweep = zip(sweeps, ranked, counts, strict=True)
    resampled = np.stack([n @ s.transfer[rows] / n.sum(axis=1, keepdims=True) for s, rows, n in by_sweep])
    rows = []
    for threshold in THRESHOLDS:
        observed = np.array([first_reaching(sweep.transfer.mean(axis=0), threshold) for sweep in sweeps])
        order = np.argsort(observed, kind="stable")
        layers = first_reaching(resampled[order], threshold)
        text = sweeps[order[0]].contrast.name
        for earlier, later in zip(order, order[1:], strict=False):
            text += f" {'=' if observed[earlier] == observed[later] else '<'} {sweeps[later].contrast.name}"
        rows.append({"threshold": threshold, "order": text, "share": (layers[:-1] < layers[1:]).all(axis=0).mean()})
    units = min(len(set(units_of(contrast))) for contrast in contrasts)
    return pd.DataFrame(rows).assign(contrasts=len(sweeps), units=units)
