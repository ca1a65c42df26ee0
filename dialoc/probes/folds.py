"""Logistic regression under cross-validation. Rows are `[a; b]`, and the label is the side."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from einops import reduce
from jaxtyping import Float
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, StratifiedKFold
from threadpoolctl import ThreadpoolController

from dialoc.errors import DialocError
from dialoc.protocols import Protocol

FOLDS = 5
Fold = tuple[np.ndarray, np.ndarray]  # training rows and test rows
_THREADS = ThreadpoolController()


def side_labels(pairs: int) -> np.ndarray:
    return np.repeat([0, 1], pairs)


def make_folds(groups: Sequence[int], protocol: Protocol, seed: int, name: str) -> list[Fold]:
    """`groups` has a number for each pair. The paper's folds ignore it, and may part even a pair's sides."""
    labels = side_labels(len(groups))
    units = len(set(groups)) if protocol.groups_folds else len(groups)
    if units < FOLDS:
        raise DialocError(f"{FOLDS} folds need at least {FOLDS} pairs that share no sentence; {name} has {units}.")
    if not protocol.groups_folds:
        return list(StratifiedKFold(FOLDS, shuffle=True, random_state=seed).split(labels, labels))
    return list(GroupKFold(FOLDS, shuffle=True, random_state=seed).split(labels, labels, np.tile(groups, 2)))


@contextmanager
def _fitting() -> Iterator[None]:
    # The problems are small, so threads only get in each other's way. The paper's protocol stops at its
    # iteration limit by design.
    with _THREADS.limit(limits=1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield


def fit_logistic(x: Any, labels: np.ndarray, *, standardise: bool, c: float = 1.0) -> tuple[np.ndarray, float]:
    """Weights and intercept, in the units of `x`."""
    if standardise:
        x = np.asarray(x, dtype=np.float64)
        centre, scale = x.mean(axis=0), x.std(axis=0)
        scale[scale <= 1e-7 * np.abs(centre)] = np.inf  # a constant feature gets no weight
        weights, intercept = fit_logistic((x - centre) / scale, labels, standardise=False, c=c)
        return weights / scale, intercept - centre @ (weights / scale)
    with _fitting():
        fitted = LogisticRegression(C=c, max_iter=2000).fit(x, labels)
    return fitted.coef_[0], float(fitted.intercept_[0])


def out_of_fold(
    x: Any, labels: np.ndarray, folds: Sequence[Fold], *, standardise: bool, tested: Any = None
) -> Float[np.ndarray, " row"]:
    """Each row's logit under the probe of the fold that holds it out. The test rows may be those of `tested`."""
    tested = x if tested is None else tested
    logits = np.empty(tested.shape[0])
    for train, test in folds:
        weights, intercept = fit_logistic(x[train], labels[train], standardise=standardise)
        logits[test] = tested[test] @ weights + intercept
    return logits


def pair_accuracy(logits: np.ndarray, labels: np.ndarray) -> Float[np.ndarray, " pair"]:
    correct = ((logits > 0) == labels).astype(float)
    return reduce(correct, "(side pair) -> pair", "mean", side=2)
