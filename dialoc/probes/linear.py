"""P4: can a linear probe tell the sides apart, and does it know more than the surface of the text does?"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from einops import rearrange
from sklearn.feature_extraction.text import CountVectorizer

from dialoc import work
from dialoc.activations.capturing import EMBEDDINGS, Activations
from dialoc.contrasts.corpus import independent_groups
from dialoc.contrasts.text import words
from dialoc.direction import Direction
from dialoc.errors import DialocError, check_choice
from dialoc.inference import Bounded, Units
from dialoc.probes.curves import Curves, check_sample
from dialoc.probes.folds import FOLDS, Fold, fit_logistic, make_folds, out_of_fold, pair_accuracy, side_labels
from dialoc.protocols import CONTROLLED

_LONGEST_NGRAM = 4


def _rows(acts: Activations, index: int) -> np.ndarray:
    return rearrange(acts.mean[:, :, index], "side sentence width -> (side sentence) width").numpy()


def _swapped_labels(pairs: int, seed: int) -> np.ndarray:
    """Half of the pairs, chosen at random, have their sides exchanged."""
    swapped = np.random.default_rng(seed).permutation(pairs) % 2
    return np.concatenate([swapped, 1 - swapped])


def _words(text: str) -> list[str]:
    return words(text) or [text]


def _character_ngrams(text: str) -> list[str]:
    """Of the text as it is written, since an apostrophe or a capital can give the side away."""
    text = f" {text} "
    return [
        text[start : start + size] for size in range(1, _LONGEST_NGRAM + 1) for start in range(len(text) - size + 1)
    ]


def _simultaneous(differences: np.ndarray, units: Units) -> Bounded:
    """Bounds that hold for all layers at once, so that the best layer may be picked afterwards."""
    mean, *resampled = units.resampled_ratios(differences)
    reach = np.quantile(np.abs(resampled - mean).max(axis=1), 0.95)
    return mean, mean - reach, mean + reach


def _probed(train: Activations, test: Activations, folds: Sequence[Fold], groups: Sequence[int], seed: int) -> Curves:
    name = train.data.name if train is test else f"{train.data.name} -> {test.data.name}"
    scaled = train.choices.standardises
    labels, truth = side_labels(len(train.data)), side_labels(len(test.data))
    swapped = _swapped_labels(len(train.data), seed)

    def accuracy(x: Any, tested: Any, *, control: bool = False, standardise: bool = scaled) -> np.ndarray:
        logits = out_of_fold(x, swapped if control else labels, folds, standardise=standardise, tested=tested)
        return pair_accuracy(logits, _swapped_labels(len(test.data), seed) if control else truth)

    def at_layer(layer: int) -> work.Step:
        x, tested = _rows(train, train.index(layer)), _rows(test, test.index(layer))
        return {"real": accuracy(x, tested), "swapped": accuracy(x, tested, control=True)}

    steps = [at_layer(layer) for layer in work.track(f"Linear probes on {name}", list(train.layers))]
    correct = {
        "accuracy": np.stack([step["real"] for step in steps], axis=1),
        "accuracy_swapped": np.stack([step["swapped"] for step in steps], axis=1),
    }
    # A word that no training row has gets no weight, so one vocabulary for all folds leaks nothing.
    texts = [[*acts.texts[0], *acts.texts[1]] for acts in (train, test)]
    for metric, analyzer in {"accuracy_words": _words, "accuracy_characters": _character_ngrams}.items():
        bag = CountVectorizer(analyzer=analyzer, binary=True, dtype=np.float64).fit(texts[0])
        correct[metric] = accuracy(*map(bag.transform, texts), standardise=False)[:, None]
    lengths = (rearrange(acts.token_counts, "side sentence -> (side sentence) 1").numpy() for acts in (train, test))
    correct["accuracy_length"] = accuracy(*lengths)[:, None]
    if EMBEDDINGS in train.points and EMBEDDINGS in test.points:
        embedded = (_rows(acts, acts.points.index(EMBEDDINGS)) for acts in (train, test))
        correct["accuracy_embeddings"] = accuracy(*embedded)[:, None]

    units = Units(groups, seed=seed)
    metrics = {metric: units.bootstrap_share(values, len(truth)) for metric, values in correct.items()}
    metrics["accuracy_over_words"] = _simultaneous(correct["accuracy"] - correct["accuracy_words"], units)
    surface = [values for metric, values in correct.items() if metric not in ("accuracy", "accuracy_swapped")]
    # A control can fall below chance. Which is the strongest is itself uncertain, so each must be beaten.
    leads = [_simultaneous(correct["accuracy"] - control, units) for control in [*surface, 0.5]]
    value, low, high = np.min(leads, axis=0)
    return Curves.of(test, metrics | {"accuracy_over_surface": (value, low, high)}, name)


def linear_probe(acts: Activations, *, seed: int = 0) -> Curves:
    """Five-fold accuracy by layer. Beside it: labels swapped within pairs, a bag of words, character n-grams, the
    token count, the embeddings alone, and the probe's lead over the words and over the strongest of these.

    Args:
        acts: A capture of both sides.
        seed: Seeds every random choice, resampling included.
    """
    check_sample(acts, FOLDS, f"A probe with {FOLDS} folds")
    groups = independent_groups(acts.data)
    return _probed(acts, acts, make_folds(groups, acts.choices, seed, acts.data.name), groups, seed)


def transfer(train: Activations, test: Activations, *, seed: int = 0) -> Curves:
    """`linear_probe`, trained on one contrast and tested on another, side a for a and b for b.

    Where they share sentences, the probe is fitted in folds, and never tested on a sentence that it saw.

    Args:
        train: The capture to fit the probes on.
        test: The capture to test them on, from the same model.
        seed: Seeds every random choice, resampling included.
    """
    for acts in (train, test):
        check_sample(acts, FOLDS, "Transfer")
    if (train.points, train.protocol, train.mean.shape[-1]) != (test.points, test.protocol, test.mean.shape[-1]):
        raise DialocError("Transfer needs two captures from one model, with the same hook points and protocol.")
    groups = independent_groups(train.data, test.data)
    of_train, of_test = groups[: len(train.data)], groups[len(train.data) :]
    rows_train, rows_test = np.tile(of_train, 2), np.tile(of_test, 2)
    if set(of_train) & set(of_test):
        tests = [rows for _, rows in make_folds(of_test, CONTROLLED, seed, test.data.name)]
    else:
        tests = [np.arange(len(rows_test))]
    folds = [(np.flatnonzero(~np.isin(rows_train, rows_test[rows])), rows) for rows in tests]
    if min(len(rows) for rows, _ in folds) < 4:
        raise DialocError(f"Too few pairs of {train.data.name} share no sentence with {test.data.name}.")
    return _probed(train, test, folds, of_test, seed)


def direction(acts: Activations, layer: int, *, method: Literal["mean", "probe"] = "mean") -> Direction:
    """From side a to side b at a layer: the difference of their means, or a logistic probe's normal.

    Either way its length is the gap between the means along it, so that strength 1 closes that gap.

    Args:
        acts: A capture of both sides.
        layer: The layer.
        method: "mean" or "probe".
    """
    check_choice("method", method, ("mean", "probe"))
    if len(acts.sides) != 2:
        raise DialocError(f"A direction runs between two sides, and {acts.data.name} has {len(acts.sides)}.")
    index = acts.index(layer)
    a, b = acts.mean[:, :, index].double().mean(dim=1)
    vector = b - a
    if method == "probe":
        weights, _ = fit_logistic(
            _rows(acts, index), side_labels(len(acts.data)), standardise=acts.choices.standardises
        )
        unit = torch.nn.functional.normalize(torch.from_numpy(weights).double(), dim=0)
        vector = unit * (vector @ unit)
    return Direction(vector.float(), layer, method, acts.data.name, acts.origin)
