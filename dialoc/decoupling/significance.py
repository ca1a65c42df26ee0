"""Is one system better than another?"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.stats import norm, sem, t as student, wilcoxon

from dialoc import stats
from dialoc.decoupling.chrf import corpus_chrf, sentence_statistics
from dialoc.inference import Units


def _one_sided_wilcoxon(differences: np.ndarray) -> float:
    return float(wilcoxon(differences, alternative="greater").pvalue) if np.any(differences) else 1.0


def _bounds_and_p(by_seed: np.ndarray, resampled: np.ndarray) -> tuple[float, float, float]:
    """The more cautious of the bootstrap and a t-test over seeds.

    A bootstrap never leaves the range of the seeds, so alone it would trust three that agree by chance. Its p
    comes from its standard error: a count of resamples could not get small enough for a correction over many tests.
    """
    mean, (low, high) = by_seed.mean(), stats.interval(resampled)
    p = 2 * norm.sf(abs(mean) / max(resampled.std(), 1e-12))
    if len(by_seed) > 1:
        over_seeds = student(len(by_seed) - 1, scale=max(sem(by_seed), 1e-12))
        low, high = min(low, mean + over_seeds.ppf(0.025)), max(high, mean + over_seeds.ppf(0.975))
        p = max(p, 2 * over_seeds.sf(abs(mean)))
    return float(low), float(high), float(p)


def compare_systems(
    outputs: pd.DataFrame, pairs: Sequence[tuple[str, str]], weights: np.ndarray, seed: int = 0
) -> pd.DataFrame:
    """For each (system, control) and direction, the difference in corpus chrF++, averaged over seeds.

    The interval and the two-sided `p` resample seeds and sentences together; `p_holm` is corrected over
    directions, and over the values of a sweep. `wilcoxon_p` is the paper's one-sided test on
    sentences, and `wilcoxon_setups_p` its test across directions. Both ignore the noise between seeds.
    """
    scored = {}
    for key, rows in outputs.groupby(["system", "source", "target"], sort=False):
        runs = [sentence_statistics(run["output"], run["reference"]) for _, run in rows.groupby("seed", dropna=False)]
        # Systems with equally many seeds get the same draws, as a seed fixes the data order of every arm.
        draws = Units(range(len(runs)), seed=seed + 1).weights()
        resampled = (draws * np.stack([corpus_chrf(weights @ run) for run in runs], axis=1)).mean(axis=1)
        by_seed = np.array([corpus_chrf(run.sum(axis=0)) for run in runs])
        scored[key] = by_seed, resampled, np.mean([corpus_chrf(run) for run in runs], axis=0)
    found = []
    for system, control in pairs:
        for source, target in [key[1:] for key in scored if key[0] == system]:
            ours, theirs = scored[system, source, target], scored[control, source, target]
            by_seed, resampled, by_sentence = (x - y for x, y in zip(ours, theirs, strict=True))
            measures = by_seed.mean(), *_bounds_and_p(by_seed, resampled), _one_sided_wilcoxon(by_sentence)
            found.append((system, control, source, target, len(by_seed), *measures))
    names = ["system", "control", "source", "target", "seeds", "difference", "low", "high", "p", "wilcoxon_p"]
    table = pd.DataFrame(found, columns=names)
    arms = [table[name].str.partition("-")[0] for name in ("system", "control")]
    return table.assign(
        p_holm=table.groupby(arms)["p"].transform(stats.holm),
        wilcoxon_setups_p=table.groupby(["system", "control"])["difference"].transform(_one_sided_wilcoxon),
    )
