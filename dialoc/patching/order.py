"""In which order do several contrasts commit? (DIA-LOC, section 4.7)"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from dialoc import inference, stats
from dialoc.contrasts.corpus import independent_groups
from dialoc.contrasts.units import units_of
from dialoc.patching.curves import THRESHOLDS
from dialoc.patching.last_token import LayerSweep
from dialoc.stats import first_reaching


def commit_order(sweeps: Sequence[LayerSweep], *, seed: int = 0) -> pd.DataFrame:
    """The order in which the contrasts commit, and the share of resamples in which it holds strictly.

    Contrasts that share a sentence resample it together.
    """
    groups = iter(independent_groups(*(s.contrast.with_pairs(s.contrast[row] for row in s._by_id) for s in sweeps)))
    weights = stats.joint_resample_weights([[next(groups) for _ in sweep.contrast] for sweep in sweeps], seed)
    resampled = np.stack([stats.weighted_mean(s.transfer[s._by_id], w) for s, w in zip(sweeps, weights, strict=True)])
    rows = []
    for threshold in THRESHOLDS:
        observed = np.array([first_reaching(sweep.transfer.mean(axis=0), threshold) for sweep in sweeps])
        order = np.argsort(observed, kind="stable")
        layers = first_reaching(resampled[order], threshold)
        text = sweeps[order[0]].contrast.name
        for earlier, later in zip(order, order[1:], strict=False):
            text += f" {'=' if observed[earlier] == observed[later] else '<'} {sweeps[later].contrast.name}"
        rows.append({"threshold": threshold, "order": text, "share": (layers[:-1] < layers[1:]).all(axis=0).mean()})
    units = inference.count_units(*(units_of(sweep.contrast) for sweep in sweeps))
    return pd.DataFrame(rows).assign(contrasts=len(sweeps), units=units)
