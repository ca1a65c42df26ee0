"""The claims that a reader takes for knowledge of a variety, with noise as side b of a real model."""

import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from unittest import mock

import dialoc
from dialoc import Contrast, HookedModel, circuits, probes, sae, steering
from dialoc.cues.choices import CUES
from dialoc.cues.claims import CueVerdict, cue_verdict
from dialoc.cues.following import cued_cases
from placebos.noise import KINDS

PAIRS = 60
Outcomes = dict[str, str]  # by what a row of the table is called
_ALONE = ", by its own test alone"


def _outcomes(result, *claims: str) -> Outcomes:
    found = result.findings().drop_duplicates("claim").set_index("claim")["outcome"]
    return {f"`{claim}`": found[claim] for claim in claims}


def gate_off():
    """Behind `follows cue`, a claim's own test would seldom meet a placebo."""
    return mock.patch("dialoc.cues.claims.cue_verdict", return_value=CueVerdict.FOLLOWS)


def _with_and_without_gate(claim: str, analyse: Callable) -> Outcomes:
    with gate_off():
        result = analyse()
        alone = {name + _ALONE: outcome for name, outcome in _outcomes(result, claim).items()}
    return _outcomes(result, claim) | alone


def follows_cue(model: HookedModel, pairs: Contrast, seed: int) -> Outcomes:
    row = cued_cases(model, pairs, CUES, seed).test().iloc[0]
    outcome = {True: "found", False: "not found", None: "untested"}[cue_verdict(row).found]
    shift = "not found" if cue_verdict(row) is CueVerdict.NO_SHIFT else "found"
    return {"`follows cue`": outcome, "a shift after the real cues alone": shift}


def steers(model: HookedModel, pairs: Contrast, seed: int) -> Outcomes:
    options = {"layers": [model.n_layers * 3 // 4], "strengths": [2], "erase": False, "max_new_tokens": 1}
    parts = pairs.split(0.4, seed=seed)
    return _with_and_without_gate(
        "steers", lambda: steering.sweep(model, *parts, cues=2, seed=seed, store=False, **options)
    )


def beats_surface(model: HookedModel, pairs: Contrast, seed: int) -> Outcomes:
    return _outcomes(probes.linear_probe(dialoc.capture(model, pairs, store=False), seed=seed), "beats surface")


@cache
def _one_sae(model: HookedModel):
    """It has read every kind of noise, in pairs of other seeds."""
    contrasts = [make(2 * PAIRS, 0) for make in KINDS.values()]
    texts = sorted({text for contrast in contrasts for text in contrast.texts_a + contrast.texts_b})
    point = f"blocks.{model.n_layers * 2 // 3}.hook_resid_post"
    with tempfile.TemporaryDirectory() as folder:
        recipe = sae.Recipe(width=2048, k=32, epochs=10)
        return sae.train(model, texts, point, Path(folder, "sae"), recipe, store=False)


def features_differ(model: HookedModel, pairs: Contrast, seed: int) -> Outcomes:
    return _outcomes(sae.differences(model, _one_sae(model), pairs, seed=seed, store=False), "features differ")


def heads_matter(model: HookedModel, pairs: Contrast, seed: int) -> Outcomes:
    return _outcomes(probes.screen_heads(model, pairs, top=4, seed=seed), "heads matter")


def circuit_recovers(model: HookedModel, pairs: Contrast, seed: int) -> Outcomes:
    options = {"component": "head", "top": 1, "cues": 2, "seed": seed}
    return _with_and_without_gate("circuit recovers", lambda: circuits.find(model, pairs, **options))


TRIALS: dict[str, Callable[[HookedModel, Contrast, int], Outcomes]] = {
    "gap": follows_cue,
    "steering": steers,
    "probes": beats_surface,
    "sae": features_differ,
    "heads": heads_matter,
    "circuit": circuit_recovers,
}
# The others show only that the sides can be told apart, as noise can, and their sentences say so.
MUST_FAIL = ("`follows cue`", "`steers`", "`circuit recovers`")
