"""Patching the last token before a choice: after a cue, within a sentence, or before your own answers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from dialoc.causal.builders import after_cues, at_answers, at_decisions, at_last_token
from dialoc.causal.cases import Cases
from dialoc.causal.claims import ANSWERS
from dialoc.causal.effects import Effects, patch
from dialoc.causal.metrics import Metric, checked_metric
from dialoc.causal.sites import sites_of
from dialoc.contrasts import Contrast
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.templates import TEXT
from dialoc.contrasts.varieties import side_names
from dialoc.cues.choices import CUES
from dialoc.cues.following import CuedCases, cued_cases
from dialoc.errors import DialocError
from dialoc.models import HookedModel
from dialoc.models.pairs import MAX_TOKENS, tokenize_pairs
from dialoc.patching.claims import no_decision_point
from dialoc.patching.results import CueSweep, DecisionSweep, MetricSweep, layers_and_heads
from dialoc.results.sides import languages_of

S = TypeVar("S", bound=MetricSweep)


def _as(kind: type[S], effects: Effects, **fields: Any) -> S:
    null: Any = effects.null and _as(kind, effects.null, **fields)
    return kind(**vars(effects) | fields | {"null": null, "sites": layers_and_heads(effects.sites)})


def _with_cue_test(sweep: CueSweep, cued: CuedCases, cases: Cases) -> CueSweep:
    known = dict(zip((case.after_a for case in cued.cases), sweep.points["m_a"], strict=True))
    known |= zip((case.after_b for case in cued.cases), sweep.points["m_b"], strict=True)
    table = cued.table(known)
    null = sweep.null and replace(sweep.null, points=table.iloc[cases.with_null].reset_index(drop=True))
    return replace(sweep, points=table, null=null)


def sweep_at(
    at: str,
    model: HookedModel,
    contrast: Contrast,
    *,
    component: str = "resid",
    metric: Metric | None = None,
    reverse: bool = False,
    null: bool = False,
    cues: int = CUES,
    answers: Sequence[str] | None = None,
    template: str = TEXT,
    seed: int = 0,
    max_tokens: int = MAX_TOKENS,
) -> Any:
    """The sweep, which may have no points; and with `null` its null attached, if it has one."""
    sites, turned = sites_of(model, component), contrast.swapped() if reverse else contrast
    measure = checked_metric(metric) if metric is not None else ANSWERS if at == "answer" else ""
    fields = {"component": component, "reverse": reverse, "languages": languages_of(contrast), "measure": measure}
    if at == "cue":
        pairs = tokenize_pairs(model, turned, max_tokens)
        cued, names = cued_cases(model, pairs.contrast, cues, seed), side_names(contrast[0].lang_a, contrast[0].lang_b)
        cases = after_cues(cued, pairs.skipped)
        effects = patch(model, cases, sites, metric, null=null)
        sweep = _as(CueSweep, effects, names=names[::-1] if reverse else names, seed=seed, **fields)
        return sweep if measure else _with_cue_test(sweep, cued, cases)
    options: dict[str, Any] = {"seed": seed, "max_tokens": max_tokens}
    if at == "answer":
        cases = at_answers(model, contrast, answers=answers, template=template, reverse=reverse, **options)
    elif at == "decision":
        cases = at_decisions(model, turned, **options)
    else:
        cases = at_last_token(model, turned, unrelated="unit", **options)
    return _as(
        DecisionSweep if at == "decision" else MetricSweep, patch(model, cases, sites, metric, null=null), **fields
    )


def sweep_or_null(at: str, model: HookedModel, contrast: Pairs, null: bool, **options: Any) -> Any:
    sweep = sweep_at(at, model, as_contrast(contrast), null=null, **options)
    if at == "decision" and sweep.points.empty:
        raise DialocError(f"{sweep.contrast} has {no_decision_point(sweep.passed_over)}")
    if null and sweep.null is None:
        raise DialocError(f"{sweep.contrast} has no null: {sweep.no_null}.")
    return sweep.null or sweep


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
    options = {"component": component, "metric": metric, "reverse": reverse, "seed": seed, "max_tokens": max_tokens}
    return sweep_or_null("cue", model, contrast, null, cues=cues, **options)


def decision_sweep(
    model: HookedModel,
    contrast: Pairs,
    *,
    component: str = "resid",
    metric: Metric | None = None,
    reverse: bool = False,
    null: bool = False,
    seed: int = 0,
    max_tokens: int = MAX_TOKENS,
) -> DecisionSweep:
    """Cuts both sides just before a word's two forms part, and patches a's last token from b's.

    Only words whose preceding text already differs count: there the context can tell which form is due.

    Args:
        model: The model, with any active hooks.
        contrast: Pairs that align word by word. A `Contrast`, a list of pairs of strings, or a DataFrame.
        component: "resid", "attn", "mlp", or "head" for each head.
        metric: `metric(logits, pair)` takes the place of `m`. The two forms' tokens are in `pair.columns`, as
            `token_a` and `token_b`.
        reverse: Runs `b`, and patches from `a`.
        null: Patches from side a of another sentence that faces the same choice. That changes the context and
            not the variety, so its curve should stay near 0.
        seed: Chooses that other sentence.
        max_tokens: Longer pairs are skipped and counted.
    """
    options = {"component": component, "metric": metric, "reverse": reverse, "seed": seed, "max_tokens": max_tokens}
    return sweep_or_null("decision", model, contrast, null, **options)


def answer_sweep(
    model: HookedModel,
    contrast: Pairs,
    *,
    answers: Sequence[str] | None = None,
    template: str = TEXT,
    component: str = "resid",
    metric: Metric | None = None,
    reverse: bool = False,
    null: bool = False,
    seed: int = 0,
    max_tokens: int = MAX_TOKENS,
) -> MetricSweep:
    """Runs each prompt in side a, patches its last token from side b, and reads how far the answer follows.

    `m` is the summed log-probability of b's answer less that of a's. For answers of one token that is the difference
    of their logits. Tokens with which both answers begin count as the prompt's.

    Args:
        model: The model, with any active hooks.
        contrast: A `Contrast`, a list of pairs of strings, or a DataFrame.
        answers: Side a's answer and side b's, for all pairs. By default each pair's columns `answer_a` and `answer_b`.
        template: The prompt, in which `{text}` marks the sentence's place.
        component: "resid", "attn", "mlp", or "head" for each head.
        metric: `metric(logits, pair)` takes the place of `m`. The answers' first tokens are in `pair.columns`, as
            `token_a` and `token_b`.
        reverse: Runs `b`, and patches from `a`. The answers change places too.
        null: Patches from side a of another pair, whose prompt ends in the same token.
        seed: Chooses that other pair.
        max_tokens: Longer pairs are skipped and counted.
    """
    options = {"component": component, "metric": metric, "reverse": reverse, "seed": seed, "max_tokens": max_tokens}
    return sweep_or_null("answer", model, contrast, null, answers=answers, template=template, **options)
