"""Sweeps a steering direction over layers and strengths, and erases the variety, each beside a random control."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes

from dialoc import hooks, work
from dialoc.activations import Activations, capture
from dialoc.contrasts import Contrast
from dialoc.contrasts.marks import Marks
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.sharing import linked_groups
from dialoc.contrasts.word_lists import Words, as_word_list
from dialoc.cues.choices import CUES
from dialoc.cues.following import cued_cases
from dialoc.direction import Direction
from dialoc.errors import DialocError, check_index, check_positive
from dialoc.models.hooked import Hook, HookedModel
from dialoc.models.pairs import MAX_TOKENS, tokenize_pairs
from dialoc.models.points import point
from dialoc.probes import direction
from dialoc.protocols import ProtocolName
from dialoc.results import Finding, Result
from dialoc.results.sides import Sides, languages_of
from dialoc.steering.claims import steering_findings
from dialoc.steering.measures import HeldOutTest
from dialoc.steering.tables import ERASED_SWAPPED, UNSTEERED, Trial, tabulate
from dialoc.steering.view import draw_strengths

_ERASER_TOKENS = 32  # from each sentence
_SWAPPED_ERASERS = 5


@dataclass(frozen=True)
class Steering(Result):
    table: pd.DataFrame  # a row for each direction, layer and strength; each measure has `_low` and `_high`
    samples: pd.DataFrame  # direction, layer, strength, pair_id, side, prompt, continuation, in_target, verdict
    directions: dict[int, Direction]
    reference_rates: dict[str, float]  # by side: how often held-out sentences count for b
    skipped: dict[str, str]
    contrast: str = ""
    # The test of whether the model follows the cue: its one row, and by reason the pairs that face no cued choice.
    preferences: pd.DataFrame = field(default_factory=pd.DataFrame, kw_only=True)
    passed_over: dict[str, int] = field(default_factory=dict, kw_only=True)
    languages: tuple[str, ...] = field(default=(), kw_only=True)

    def to_frame(self) -> pd.DataFrame:
        return self.table

    def _draw(self, axes: Axes) -> None:
        draw_strengths(axes, self.table, Sides.of(self.contrast, self.languages).b)

    def _findings(self) -> Iterable[Finding]:
        names = Sides.of(self.contrast, self.languages)[:2]
        return steering_findings(self.preferences.iloc[0], self.passed_over, names, self.table, self.reference_rates)


def _together(train: Contrast, test: Contrast) -> Contrast:
    """Pairs keep their ids where they can, so that the verdict on them is the one that `gap` gives."""
    pairs = [*train, *test]
    are_distinct = len({pair.id for pair in pairs}) == len(pairs)
    return train.with_pairs(pairs if are_distinct else (replace(pair, id="") for pair in pairs))


def _labels(kind: str, pairs: int, seed: Any) -> np.ndarray:
    """[side, pair]: the real sides, a coin for each sentence, or the sides of half of the pairs swapped."""
    random = np.random.default_rng(seed)
    if kind == "erased-random":
        return random.integers(2, size=(2, pairs))
    of_a = random.permutation(pairs) % 2 if kind == ERASED_SWAPPED else np.zeros(pairs, dtype=int)
    return np.stack([of_a, 1 - of_a])


def _eraser(acts: Activations, layer: int, labels: np.ndarray, opening: int) -> Hook:
    """LEACE on single tokens."""
    values, token_labels = [], []
    for side, row in product(range(2), range(len(acts.data))):
        tokens = acts.tokens(side, row)
        values.append(tokens.values[tokens.ordinary[:, acts.index(layer)], acts.index(layer)])
        token_labels += [int(labels[side, row])] * len(values[-1])
    eraser = hooks.fit_eraser(torch.cat(values), torch.tensor(token_labels))
    # The first token, like a chat template's opening, is far outside what the eraser was fitted on.
    return hooks.erase(eraser, layer, positions=slice(max(opening, 1), None))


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
    words: Words = (),
    cues: int = CUES,
    seed: int = 0,
    store: bool = True,
    max_tokens: int = MAX_TOKENS,
) -> Steering:
    """Fits a direction from a to b at each layer, and measures its effect on other pairs.

    Each trial has a control: a random direction of the same norm, or an eraser fitted to random labels. The
    findings are about one setting, which is chosen on the training pairs. A direction toward typing errors steers
    too, so `steers` is tested only if the model follows the cue.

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
        words: Further marks of the two sides, as for `behaviour.replies`.
        cues: How many other pairs to put before each choice, in the test of whether the model follows the cue.
        seed: Seeds every random choice, resampling included.
        store: Whether to read and write the activation store.
        max_tokens: Longer pairs are skipped and counted.
    """
    check_positive(cues=cues)
    train, test, listed = as_contrast(train), as_contrast(test), as_word_list(words)
    layers = sorted(set(layers or [model.n_layers * quarters // 4 for quarters in (1, 2, 3)]))
    for layer in layers:
        check_index("layer", layer, model.n_layers)
    groups = linked_groups([(pair.text_a, pair.text_b) for pair in [*train, *test]])
    if shared := set(groups[: len(train)]) & set(groups[len(train) :]):
        raise DialocError(f"{len(shared)} sentences are in both the training and the test pairs. Use `Contrast.split`.")
    tested = tokenize_pairs(model, test, max_tokens)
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
    tester = HeldOutTest(model, cast(Contrast, acts.data), tested, max_new_tokens, temperature, seed)

    def hook_of(kind: str, layer: int, strength: float) -> Hook:
        if kind.startswith("erased"):
            draw = [seed, int(strength)] if kind == ERASED_SWAPPED else seed
            return _eraser(acts, layer, _labels(kind, len(acts.data), draw), len(model.encoder.opening))
        vector = directions[layer].vector
        if kind == "random":
            noise = torch.from_numpy(np.random.default_rng([seed, layer]).normal(size=len(vector))).float()
            vector = noise * vector.norm() / noise.norm()
        return hooks.steer(vector, layer, strength)

    def measure(kind: str) -> dict[str, Any]:
        if kind == ERASED_SWAPPED:
            return tester.reading(probe=False)
        found: dict[str, Any] = {**tester.reading(), "m": tester.margins(), "a": tester.continuations("a")}
        if kind not in ("variety", "random"):
            found["b"] = tester.continuations("b")
        if not kind.startswith("erased"):
            found["training"] = tester.on_training_pairs()
        return found

    def attempt(trial: Trial) -> work.Step:
        with model.hooks(*([] if trial == UNSTEERED else [hook_of(*trial)])):  # type: ignore[arg-type]
            return work.as_step(measure(trial[0]))

    trials: list[Trial] = [UNSTEERED, *product(("variety", "random"), layers, sorted(set(strengths)))]
    if erase:
        trials += product(("erased", "erased-random"), layers, [None])
        trials += product([ERASED_SWAPPED], layers, range(1, _SWAPPED_ERASERS + 1))
    by_layer = sorted(trials, key=lambda trial: trial[1] or 0)  # so that the blocks below a layer are run once
    with model.keeping_inputs():
        steps = work.steps(f"Steering {train.name}", by_layer, attempt, key=[train.digest(), test.digest()], whole=True)
        done = dict(zip(by_layer, map(work.from_step, steps), strict=True))
    raws = {trial: done[trial] for trial in trials}

    marks, held = Marks.fit(cast(Contrast, acts.data), listed), tested.contrast
    rows = [
        (*trial, pair.id, side, prompt, text, verdict == "b", verdict)
        for trial, raw in raws.items()
        for side in sorted(raw.keys() & {"a", "b"})
        for pair, prompt, text, verdict in zip(
            held, tester.prompts(side), raw[side], marks.verdicts(raw[side], tester.prompts(side)).tolist(), strict=True
        )
    ]
    names = ["direction", "layer", "strength", "pair_id", "side", "prompt", "continuation", "in_target", "verdict"]
    samples = pd.DataFrame(rows, columns=names).astype({"layer": "Int64"})
    references = {"a": held.texts_a, "b": held.texts_b}
    rates = {side: float(np.mean(marks.verdicts(texts) == "b")) for side, texts in references.items()}
    skipped = acts.skipped | tested.skipped
    cued = cued_cases(model, _together(cast(Contrast, acts.data), held), cues, seed)
    parts = tabulate(raws, marks, tester), samples, directions, rates, skipped, train.name
    return Steering(*parts, preferences=cued.test(), passed_over=cued.passed_over, languages=languages_of(train))
