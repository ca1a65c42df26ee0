"""Patching at a cued choice: at which layer, or through which head, does one sentence's variety reach the next?"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from dialoc import inference
from dialoc.contrasts import Contrast
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.varieties import side_names
from dialoc.cues.choices import CUES, CuedChoice, case_table, cued_choices
from dialoc.cues.evening import evened
from dialoc.cues.following import cue_table
from dialoc.errors import DialocError
from dialoc.models.hooked import HookedModel
from dialoc.models.pairs import MAX_TOKENS, tokenize_pairs
from dialoc.patching import forks
from dialoc.patching.decisions import DecisionSweep
from dialoc.patching.measures import Reading, by_readings
from dialoc.patching.metrics import Metric, as_measure, checked_metric, with_tokens
from dialoc.patching.sites import site_table, sites_of
from dialoc.results import cues as cue_results
from dialoc.results.findings import Finding
from dialoc.results.sides import languages_of
from dialoc.results.site_findings import cue_findings


@dataclass(frozen=True)
class CueSweep(DecisionSweep):
    """Its `points` are the cued choices, with the columns of `Gap.cues` but those of the whole words."""

    names: tuple[str, str] = ("side a", "side b")
    seed: int = 0

    def _groups(self, fewest: int) -> dict[str, np.ndarray]:
        """A single word pair is one unit, which gives no interval."""
        return {cue_results.EVERY_WORD: np.ones(len(self.points), dtype=bool)}

    @staticmethod
    def _units(points: pd.DataFrame) -> tuple[pd.Series, ...]:
        return points["unit"], points["cue_unit"]

    def _weights(self, points: pd.DataFrame, seed: int) -> np.ndarray:
        weights = inference.unit_weights(*self._units(points), seed=seed)
        return weights[weights.any(axis=1)]  # with few units, a draw may hold no pair together with its cue

    def preferences(self, *, fewest: int = 5, seed: int = 0) -> pd.DataFrame:
        """One row: the share of cases with `m_b > m_a`, the mean of that shift as `gap`, and the tests."""
        summarise = cue_results.preferences if self.measure else cue_results.cue_test
        return summarise(self.contrast, self.points, seed)

    def _claims(self, commits: pd.DataFrame | None) -> Iterable[Finding]:
        about = {self.contrast: self.passed_over}, {self.contrast: self.names}
        return cue_findings(self.curves(), self.preferences(seed=self.seed), commits, *about)


def _other_cues(cases: Sequence[CuedChoice]) -> dict[int, int]:
    """For each case whose pair has several cues, the case with the next of them."""
    by_pair = defaultdict(list)
    for index, case in enumerate(cases):
        by_pair[case.chooser.pair.id].append(index)
    rings = [ring for ring in by_pair.values() if len(ring) > 1]
    following = {index: ring[(place + 1) % len(ring)] for ring in rings for place, index in enumerate(ring)}
    return {own: other for own, other in following.items() if cases[own].after_a.tokens == cases[other].after_a.tokens}


def _with_null(
    model: HookedModel, contrast: Contrast, *, component: str, cues: int, reverse: bool, null: bool, **options: Any
) -> CueSweep:
    """The sweep, which may have no points; and with `null` its null attached, if it has one."""
    metric = options.get("metric")
    described = "" if metric is None else checked_metric(metric)
    pairs = tokenize_pairs(model, contrast.swapped() if reverse else contrast, options["max_tokens"])
    cases, passed_over = cued_choices(model, pairs.contrast, cues, options["seed"])
    others = _other_cues(cases) if null else {}
    patches = [(case.after_a, case.after_b) for case in cases]
    patches += [(cases[own].after_a, cases[other].after_a) for own, other in others.items()]

    sites = sites_of(model, component)
    measure = by_readings([Reading.between(*choice.tokens) for choice, _ in patches])
    if metric is not None:
        asked = [*cases, *(cases[own] for own in others)]
        measure = as_measure(metric, [with_tokens(case.chooser.pair, *case.after_a.tokens) for case in asked])
    contexts = [(target.context, source.context) for target, source in patches]
    m, method = forks.sweep(model, contexts, sites, measure, f"Patching the cued choices of {contrast.name}")
    real, patched_by_null = m[: len(cases)], m[len(cases) :, 2:]
    table = case_table(cases).assign(m_a=real[:, 0], m_b=real[:, 1])
    if metric is None:
        known = {case.after_a: m_a for case, m_a in zip(cases, table["m_a"], strict=True)}
        known |= {case.after_b: m_b for case, m_b in zip(cases, table["m_b"], strict=True)}
        table = cue_table(model, cases, evened(model, cases, options["seed"], contrast.name), contrast.name, known)
    name_a, name_b = side_names(contrast[0].lang_a, contrast[0].lang_b)
    names = (name_b, name_a) if reverse else (name_a, name_b)
    parts = table, real[:, 2:], site_table(sites), passed_over, pairs.skipped, method, component
    sweep = CueSweep(
        contrast.name,
        *parts,
        names=names,
        seed=options["seed"],
        measure=described,
        reverse=reverse,
        languages=languages_of(contrast),
    )
    if not others:
        return sweep
    # The null's scale is still the shift that the real side b gives.
    points = table.loc[list(others)].reset_index(drop=True)
    return sweep.against(replace(sweep, points=points, m_patched=patched_by_null, is_null=True))


def cue_sweep(
    model: HookedModel,
    contrast: Pairs,
    *,
    component: str = "resid",
    metric: Metric | None = None,
    cues: int = CUES,
    reverse: bool = False,
    null: bool = False,
    seed: int = 0,
    max_tokens: int = MAX_TOKENS,
) -> CueSweep:
    """Runs each choice after a cue's side a, and patches its last token from the run after the cue's side b.

    Args:
        model: The model, with any active hooks.
        contrast: A `Contrast`, a list of pairs of strings, or a DataFrame.
        component: "resid", "attn", "mlp", or "head" for each head.
        metric: `metric(logits, pair)` takes the place of `m`. The two forms' tokens are in `pair.columns`, as
            `token_a` and `token_b`.
        cues: How many other pairs to put before each choice. More give a steadier curve, and take longer.
        reverse: Runs after the cue's side b, and patches from its side a.
        null: Patches from side a of another of the choice's cues. That changes the sentence and not the variety, so
            its curve should stay near 0.
        seed: Chooses the cues.
        max_tokens: Longer pairs are skipped and counted.
    """
    options = {"component": component, "cues": cues, "reverse": reverse, "seed": seed, "max_tokens": max_tokens}
    sweep = _with_null(model, as_contrast(contrast), null=null, metric=metric, **options)  # type: ignore[arg-type]
    if null and not isinstance(sweep.null, CueSweep):
        raise DialocError(f"{sweep.contrast} has no null: no choice has two cues.")
    return sweep.null if isinstance(sweep.null, CueSweep) else sweep


def cue_sweeps(model: HookedModel, contrasts: Sequence[Contrast], **options: Any) -> dict[str, CueSweep]:
    """By name. With `null`, each that has one is set against it."""
    return {contrast.name: _with_null(model, contrast, **options) for contrast in contrasts}
