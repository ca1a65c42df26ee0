"""The core, as a researcher uses it: with cases and a kind of site of their own."""

from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pytest
import torch
from placebos import language

import dialoc
from dialoc import DialocError, causal, fast_paths, hooks, patching
from dialoc.causal import Ablation, Case, Cases, Site
from tests.support import BACKENDS, plain_activations, plain_logits, plain_model, tokenizer, torch_hook, twins

RAW = ("blocks.0.hook_mlp_out", lambda x, hook: x)
SPANS = {"word": (range(1, 3), range(2, 4))}
CASES = [
    Case([5, 9, 14, 3], [7, 2, 30, 31, 32, 3], [40], [41], null_source=[6, 3], spans=SPANS),
    Case([5, 9, 6, 4], [9, 6, 11, 12, 4], [50], [51], spans=SPANS),
]
UNIT = torch.nn.functional.normalize(torch.linspace(-1, 2, 32), dim=0)


@dataclass(frozen=True)
class Along(Site):
    """A new kind of site: only the part along one direction."""

    unit: torch.Tensor = field(default=None, repr=False)

    def mix(self, target, source):
        return target + ((source - target) @ self.unit)[:, None] * self.unit


def plainly(plain, case, *edits):
    """`m` with plain hooks. An edit is a layer, a component, and a function of both runs' activations there."""
    with ExitStack() as stack:
        sources = [plain_activations(plain, list(case.source), part, [layer])[0][0] for layer, part, _ in edits]
        for (layer, part, edit), source in zip(edits, sources, strict=True):
            stack.enter_context(torch_hook(plain, layer, part, lambda x, edit=edit, source=source: edit(x[0], source)))
        logits = plain_logits(plain, list(case.target))[-1]
    return float(logits[case.answer_b[0]] - logits[case.answer_a[0]])


def along(x, source):
    x[-1] += (source[-1] - x[-1]) @ UNIT * UNIT


# Not in order of layer. Each has what the plain hooks do.
KINDS = [
    (Along(2, unit=UNIT), [(2, "resid", along)]),
    (Along(0, "mlp", unit=UNIT), [(0, "mlp", along)]),
    (Site(2, "resid_pre"), [(1, "resid", lambda x, source: x[-1].copy_(source[-1]))]),
    (Ablation(1, "head", 2), [(1, "head", lambda x, _: x[-1, 2].zero_())]),
    (Ablation(3, "attn", value=UNIT), [(3, "attn", lambda x, _: x[-1].copy_(UNIT))]),
    (
        (Site(0, "head", (0, 1)), Site(0, "head", 3), Along(2, unit=UNIT)),
        [(0, "head", lambda x, source: x[-1].index_copy_(0, torch.tensor([0, 1, 3]), source[-1, [0, 1, 3]]))]
        + [(2, "resid", along)],
    ),
]


@pytest.mark.parametrize(("backend", "is_raw"), [*((name, False) for name in BACKENDS), ("lens", True)])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_new_kind_of_site_gets_forks_and_a_null_and_equals_plain_hooks(architecture, backend, is_raw):
    model, plain = twins(architecture, backend)
    with model.hooks(*[RAW] * is_raw):
        effects = causal.patch(model, Cases(CASES), [site for site, _ in KINDS])
    assert effects.method == ("rerun" if is_raw else "forks")
    expected = [[plainly(plain, case, *edits) for _, edits in KINDS] for case in CASES]
    np.testing.assert_allclose(effects.m_patched, expected, atol=1e-3)
    assert np.abs(effects.moved).max(axis=0).min() > 0.01
    null = Case(CASES[0].target, CASES[0].null_source, [40], [41])
    np.testing.assert_allclose(effects.null.m_patched, [[plainly(plain, null, *e) for _, e in KINDS]], atol=1e-3)
    assert effects.curves()["layer"].tolist() == [2, 0, 2, 1, 3, 0] and len(effects.to_frame()) == 12


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_span_is_patched_by_reruns(backend):
    model, plain = twins("llama", backend)
    with fast_paths.recording() as paths:
        effects = causal.patch(
            model, Cases(CASES), [Site(1, span="word"), Site(1), Site(0, "mlp", span="word")], null=False
        )
    word, last = (lambda x, source: x[1:3].copy_(source[2:4])), (lambda x, source: x[-1].copy_(source[-1]))
    edits = [(1, "resid", word), (1, "resid", last), (0, "mlp", word)]
    np.testing.assert_allclose(effects.m_patched, [[plainly(plain, c, e) for e in edits] for c in CASES], atol=1e-3)
    assert {"job": "patching", "path": "rerun", "cause": "a site lies before the last token"} in paths


@dataclass(frozen=True)
class Slightly(Site):
    def mix(self, target, source):
        return target + 0.01 * (super().mix(target.clone(), source) - target)


def test_attribution_is_the_mean_of_both_sides_slopes():
    model, cases = twins()[0], Cases(CASES)
    sites = [Slightly(1), Slightly(0, "head", 1), (Slightly(2, "mlp"), Slightly(1, "neuron", (3, 4)))]
    exact = [causal.patch(model, each, sites).moved for each in (cases, cases.reversed())]
    estimated = causal.attribute(model, cases, sites)
    np.testing.assert_allclose(estimated.moved, (exact[0] + exact[1]) / 2, rtol=0.05, atol=2e-5)
    assert np.abs(estimated.moved).max(axis=0).min() > 2e-4 and len(estimated.null.points) == 1


def test_a_planted_effect_leads_its_null_and_swapped_sides_shift_nothing():
    random = np.random.default_rng(0)
    model, pairs = language.trained(), language.varieties(random, 40)
    real, swapped = (
        causal.patch(model, causal.at_cues(model, each, cues=2), causal.sites_of(model))
        for each in (pairs, language.swapped_at_random(random, pairs))
    )
    curve = real.curves().iloc[1]
    assert curve.low > 0.5 > 0.2 > abs(curve.null) and curve.lead_p < 0.01 > real.preferences()["p"][0]
    assert swapped.preferences()["p"][0] > 0.01


def test_copies_of_a_case_are_one_unit_and_narrow_no_interval(d1):
    model = twins()[0]
    rows = [Case(*model.tokenize([pair.text_a, pair.text_b])) for pair in d1[:14]]
    once, thrice = (causal.patch(model, Cases(rows * count), causal.sites_of(model)).curves() for count in (1, 3))
    assert (thrice["high"] - thrice["low"])[0] == pytest.approx((once["high"] - once["low"])[0], rel=0.15)
    np.testing.assert_allclose(once["transfer"], patching.layer_sweep(model, d1[:14]).curves()["mean"], atol=1e-3)


def test_pairs_that_differ_in_the_same_words_narrow_no_interval_of_a_layer_sweep():
    frames = ["Vi ser", "De vil ha", "Han tok", "Jeg fant", "Du har", "Hun gav"]
    words = [(f"b{vowel}{end}", f"sk{vowel}{end}e") for vowel in "aeiouy" for end in "lt"]
    sweep = patching.layer_sweep(twins()[0], [(f"{start} {a}", f"{start} {b}") for a, b in words for start in frames])
    by_unit = sweep.to_frame().query("layer == 0").groupby("unit")["transfer"].mean()
    first = sweep.curves().iloc[0]
    assert len(by_unit) == 12 and first.high - first.low == pytest.approx(3.92 * by_unit.std(ddof=0) / 12**0.5, 0.15)


def test_a_lead_of_rounding_error_is_no_evidence(d1):
    model = twins()[0]
    assert causal.patch(model, causal.at_last_token(model, d1[:30]), [Site(3)]).curves()["lead_p"].tolist() == [1]


class Shrinking(Site):
    def mix(self, target, source):
        return source[:1, :1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: Case("Jeg vet", "Eg veit"), "token ids"),
        (lambda model: Case([1], [2], [3]), "both answers or none"),
        (lambda model: Cases(CASES, pd.DataFrame({"unit": ["x"]})), "one a case"),
        (lambda model: causal.patch(model, Cases([CASES[0], Case([1], [2])]), [Site(0)]), "all cases have answers"),
        (lambda model: causal.patch(model, Cases(CASES), []), "no sites"),
        (lambda model: causal.patch(model, Cases(CASES), [Site(9)]), "layer"),
        (lambda model: causal.patch(model, Cases(CASES), [Site(0, "head", 9)]), "head"),
        (lambda model: causal.patch(model, Cases(CASES), [Site(0, "resid", span="verb")]), "span 'verb'"),
        (lambda model: causal.patch(model, Cases(CASES), [Shrinking(0)]), "Shrinking.mix must return"),
        (lambda model: causal.patch(model, Cases([Case([10**6], [2])]), [Site(0)]), "which the model lacks"),
        (lambda model: causal.attribute(model, Cases([Case([1], [2])]), [Site(0)]), "with answers"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(DialocError, match=message):
        call(twins()[0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_with_kept_inputs_a_hooked_pass_starts_at_its_layer_and_gives_the_same(backend, d1, monkeypatch):
    model, texts, spans = twins("llama", backend)[0], d1.texts_a[:5], []
    trials = [hooks.steer(UNIT, layer, strength) for layer, strength in [(1, 2), (1, 4), (3, 2), (2, 2), (0, 2)]]

    def each_trial():
        for trial in trials:
            with model.hooks(trial):
                yield torch.cat(model.logits(texts)), torch.tensor(model.logprob(texts))

    with model.hooks(hooks.ablate_head(0, 1)):
        expected, run = list(each_trial()), model._backend.run
        monkeypatch.setattr(model._backend, "run", lambda p: spans.append((p.start, p.stop)) or run(p))
        with model.keeping_inputs():
            torch.testing.assert_close(list(each_trial()), expected)
    blocks = [span for span in spans if span[1] is not None]
    assert list(dict.fromkeys(blocks)) == [(0, 0), (1, 3), (1, 2), (3, 3), (0, 1), (2, 3), (0, 3)]
    assert blocks.count((1, 3)) == 2 * blocks.count((0, 0))


def test_a_script_that_changes_the_weights_is_never_given_earlier_margins(d1):
    model = dialoc.HookedModel(plain_model(), tokenizer())
    before = patching.cue_sweep(model, d1[:8], cues=1).points["m_a_evened"].dropna()
    next(weight for name, weight in model.weights().items() if "embed" in name).neg_()
    after = patching.cue_sweep(model, d1[:8], cues=1).points["m_a_evened"].dropna()
    assert len(before) > 4 and set(before.round(3)).isdisjoint(after.round(3))
