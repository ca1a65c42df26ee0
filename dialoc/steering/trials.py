"""Sweeps a steering direction over layers and strengths, and erases the variety, each beside a random control."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from matplotlib.axes import Axes
from scipy.stats import ttest_1samp

from dialoc import hooks, stats, work
from dialoc.activations import Activations, capture
from dialoc.contrasts.classifier import VarietyClassifier
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.sharing import linked_groups
from dialoc.contrasts.text import words
from dialoc.direction import Direction
from dialoc.errors import DialocError, check_index
from dialoc.models.hooked import Hook, HookedModel
from dialoc.models.pairs import MAX_TOKENS, tokenize_pairs
from dialoc.models.points import point
from dialoc.probes import direction
from dialoc.protocols import ProtocolName
from dialoc.results.findings import Finding
from dialoc.results.notebook import Result
from dialoc.results.steering import draw_strengths, steering_findings
from dialoc.steering.measures import HeldOutTest

Trial = tuple[str, int | None, float | None]  # the kind of direction, the layer and the strength
CONTROLS = {"variety": "random", "erased": "erased-random"}
_ERASER_TOKENS = 32  # from each sentence
_TRIALS_A_PAIR = {"target_rate": 1, "kept_rate": 1, "probe_accuracy": 2}  # the measures that are shares


@dataclass(frozen=True)
class Steering(Result):
    table: pd.DataFrame  # a row for each direction, layer and strength; each measure has `_low` and `_high`
    samples: pd.DataFrame  # direction, layer, strength, pair_id, side, prompt, continuation, in_target
    directions: dict[int, Direction]
    reference_rates: dict[str, float]  # by side: how often the classifier takes held-out sentences for b
    skipped: dict[str, str]
    contrast: str = ""

    def to_frame(self) -> pd.DataFrame:
        return self.table

    def _draw(self, axes: Axes) -> None:
        draw_strengths(axes, self.table)

    def _findings(self) -> Iterable[Finding]:
        return steering_findings(self.contrast, self.table, self.reference_rates)


def _eraser(acts: Activations, layer: int, seed: int | None) -> Hook:
    """LEACE on single tokens. With a `seed`, the control: each sentence's label is drawn at random."""
    values, labels = [], []
    coins = np.random.default_rng(seed).integers(2, size=(2, len(acts.data)))
    for side, row in product(range(2), range(len(acts.data))):
        tokens = acts.tokens(side, row)
        values.append(tokens.values[tokens.ordinary[:, acts.index(layer)], acts.index(layer)])
        labels += [side if seed is None else int(coins[side, row])] * len(values[-1])
    # The first token is far outside what the eraser was fitted on.
    return hooks.erase(hooks.fit_eraser(torch.cat(values), torch.tensor(labels)), layer, positions=slice(1, None))


def _by_side(rows: list[float]) -> np.ndarray:
    return rearrange(np.array(rows), "(side pair) -> side pair", side=2)


def _per_pair(raw: dict[str, Any], classifier: VarietyClassifier) -> dict[str, np.ndarray]:
    losses, tokens = (_by_side(raw[name]) for name in ("losses", "tokens"))
    each = losses / np.maximum(tokens, 1)
    found = {"preference": each[0] - each[1], "probe_accuracy": np.array(raw["accuracy"])}
    found["target_rate"] = classifier.is_variety(raw["a"], "b")
    if "b" in raw:
        found["kept_rate"] = classifier.is_variety(raw["b"], "b")
    found["distinct_words"] = np.array([len(set(own)) / max(len(own), 1) for own in map(words, raw["a"])])
    return found


def _tabulate(
    raws: dict[Trial, dict[str, Any]], classifier: VarietyClassifier, groups: list[int], seed: int
) -> pd.DataFrame:
    weights = stats.resample_weights(groups, seed)
    counts = np.vstack([np.ones(len(groups)), weights])  # the sample itself, then its resamples
    measures = {trial: _per_pair(raw, classifier) for trial, raw in raws.items()}

    def perplexities(raw: dict[str, Any]) -> dict[str, np.ndarray]:
        losses, tokens = (counts @ _by_side(raw[name]).T for name in ("losses", "tokens"))
        both = np.exp(losses.sum(axis=1) / tokens.sum(axis=1))
        return dict(
            zip(("perplexity_a", "perplexity_b", "perplexity"), [*np.exp(losses / tokens).T, both], strict=True)
        )

    rows, plain = [], ("none", None, 0.0)
    for trial, own in measures.items():
        row: dict[str, Any] = dict(zip(("direction", "layer", "strength"), trial, strict=True))
        own = own | {"preference_shift": own["preference"] - measures[plain]["preference"]}
        if trial[0] in CONTROLS:
            own["lead"] = own["preference"] - measures[CONTROLS[trial[0]], *trial[1:]]["preference"]
            independent = pd.Series(own["lead"]).groupby(groups).mean()
            row["lead_p"] = ttest_1samp(independent, 0).pvalue if independent.any() else 1.0
        resampled = {name: stats.weighted_mean(values.astype(float), counts) for name, values in own.items()}
        resampled |= perplexities(raws[trial])
        resampled["perplexity_ratio"] = resampled["perplexity"] / perplexities(raws[plain])["perplexity"]
        for name, values in resampled.items():
            if name in _TRIALS_A_PAIR:
                low, high = stats.share_interval(values[0], values[1:], _TRIALS_A_PAIR[name] * len(groups))
            else:
                low, high = stats.interval(values[1:])
            row |= {name: values[0], f"{name}_low": low, f"{name}_high": high}
        rows.append(row)
    table = pd.DataFrame(rows).astype({"layer": "Int64"})
    return table.assign(lead_p=table.dropna(subset="lead_p").groupby("direction")["lead_p"].transform(stats.holm))


def sweep(
    model: HookedModel,
    train: Pairs,
    test: Pairs,
    *,
    layers: Sequence[int] = (),
    strengths: Sequence[float] = (0.5, 1.0, 2.0),
    method: Literal["mean", "probe"] = "mean",
    erase: bool = True,
    protocol: ProtocolName = "controlled",
    max_new_tokens: int = 24,
    temperature: float = 0.7,
    seed: int = 0,
    store: bool = True,
    max_tokens: int = MAX_TOKENS,
) -> Steering:
    """Fits a direction from a to b at each layer, and measures its effect on other pairs.

    Each trial has a control: a random direction of the same norm, or an eraser fitted to random labels. `lead` is
    the preference over that control's.

    Args:
        model: The model, with any active hooks.
        train: The pairs to fit on. A `Contrast`, a list of pairs of strings, or a DataFrame.
        test: The pairs to measure on. They may share no sentence with `train`.
        layers: By default at a quarter, a half and three quarters of the depth.
        strengths: 1 is the gap between the two sides' means.
        method: "mean" for the difference of the means, or "probe" for a logistic probe's normal.
        erase: Also erases the variety at each layer.
        protocol: "paper" makes the paper's choices, and "controlled" mends their weaknesses.
        max_new_tokens: Generated after the first three words of each test sentence.
        temperature: 0 is greedy.
        seed: Seeds every random choice, resampling included.
        store: Whether to read and write the activation store.
        max_tokens: Longer pairs are skipped and counted.
    """
    train, test = as_contrast(train), as_contrast(test)
    layers = sorted(set(layers or [model.n_layers * quarters // 4 for quarters in (1, 2, 3)]))
    for layer in layers:
        check_index("layer", layer, model.n_layers)
    groups = linked_groups([(pair.text_a, pair.text_b) for pair in [*train, *test]])
    if shared := set(groups[: len(train)]) & set(groups[len(train) :]):
        raise DialocError(f"{len(shared)} sentences are in both the training and the test pairs. Use `Contrast.split`.")
    tester = HeldOutTest(model, tokenize_pairs(model, test, max_tokens), max_new_tokens, temperature, seed)
    points = [point(layer) for layer in layers]
    acts = capture(
        model,
        train,
        points=points,
        protocol=protocol,
        tokens=_ERASER_TOKENS if erase else 0,
        seed=seed,
        store=store,
        max_tokens=max_tokens,
    )
    directions = {layer: direction(acts, layer, method=method) for layer in layers}

    def hook_of(kind: str, layer: int, strength: float) -> Hook:
        if kind.startswith("erased"):
            return _eraser(acts, layer, None if kind == "erased" else seed)
        vector = directions[layer].vector
        if kind == "random":
            noise = torch.from_numpy(np.random.default_rng([seed, layer]).normal(size=len(vector))).float()
            vector = noise * vector.norm() / noise.norm()
        return hooks.steer(vector, layer, strength)

    def attempt(trial: Trial) -> work.Step:
        with model.hooks(*([] if trial[0] == "none" else [hook_of(*trial)])):  # type: ignore[arg-type]
            sides = "a" if trial[0] in ("variety", "random") else "ab"
            return work.as_step(tester.reading() | {side: tester.continuations(side) for side in sides})

    trials: list[Trial] = [("none", None, 0.0), *product(("variety", "random"), layers, sorted(set(strengths)))]
    trials += product(("erased", "erased-random"), layers, [None]) if erase else []
    steps = work.steps(f"Steering {train.name}", trials, attempt, key=[train.digest(), test.digest()])
    raws = dict(zip(trials, map(work.from_step, steps), strict=True))

    classifier, held = VarietyClassifier(dict(zip("ab", acts.texts, strict=True))), tester.pairs.contrast
    samples = [
        (*trial, pair.id, side, prompt, text, hit)
        for trial, raw in raws.items()
        for side in sorted(raw.keys() & {"a", "b"})
        for pair, prompt, text, hit in zip(
            held, tester.prompts(side), raw[side], classifier.is_variety(raw[side], "b"), strict=True
        )
    ]
    names = ["direction", "layer", "strength", "pair_id", "side", "prompt", "continuation", "in_target"]
    rates = {
        side: float(classifier.is_variety(texts, "b").mean())
        for side, texts in zip("ab", (held.texts_a, held.texts_b), strict=True)
    }
    table, skipped = _tabulate(raws, classifier, tester.groups, seed), acts.skipped | tester.pairs.skipped
    return Steering(
        table, pd.DataFrame(samples, columns=names).astype({"layer": "Int64"}), directions, rates, skipped, train.name
    )
