"""Splicing a span, against plain PyTorch and TransformerLens; and how a case is cut into spans."""

import numpy as np
import pytest
import torch
from placebos import language

import dialoc
from dialoc import causal, fast_paths
from dialoc.causal import Case, Cases, Site
from dialoc.causal.spans import SPANS, spans_between, with_spans
from tests.support import BACKENDS, plain_activations, plain_logits, plain_model, tokenizer, torch_hook, twins

LAYERS = range(4)


def drawn_case(random, lengths=(0, 4), answer=1):
    """Stretches take turns in the spans `odd` and `even`, and have any lengths."""
    sides, spans = ([7], [7]), {"odd": [], "even": []}
    for name in ["odd", "even"] * 2:
        new = [random.integers(3, 90, random.integers(*lengths)).tolist() for _ in sides]
        spans[name].append(tuple(range(len(ids), len(ids + more)) for ids, more in zip(sides, new, strict=True)))
        sides = tuple(ids + more for ids, more in zip(sides, new, strict=True))
    return Case(*(ids + [9] for ids in sides), *random.choice(90, (2, answer), replace=False), spans=spans)


def plainly_spliced(plain, case, layer, span):
    """A row of the right length is run with any tokens, and its residual replaced whole."""
    m = 0
    for sign, answer in [(-1, case.answer_a), (1, case.answer_b)]:
        target, source = (plain_activations(plain, [*ids, *answer])[0][layer] for ids in (case.target, case.source))
        rows = list(target)
        for ours, theirs in reversed(case.stretches(span)):
            rows[ours.start : ours.stop] = source[theirs.start : theirs.stop]
        with torch_hook(plain, layer, "resid", lambda x, rows=rows: x[0].copy_(torch.stack(rows))):
            predicted = plain_logits(plain, [1] * len(rows))[-1 - len(answer) : -1].log_softmax(-1)
        m += sign * float(predicted[range(len(answer)), list(answer)].sum())
    return m


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma3", "bloom"])
def test_splicing_equals_a_plain_rerun_whatever_the_lengths(architecture, backend):
    (model, plain), random = twins(architecture, backend), np.random.default_rng(0)
    cases = [drawn_case(random, answer=length) for length in (1, 1, 1, 3)]
    places = [(layer, span) for span in ("even", "last", "odd") for layer in LAYERS]
    with fast_paths.recording() as paths:
        effects = causal.patch(model, Cases(cases), [Site(layer, span=span) for layer, span in places])
    expected = [[plainly_spliced(plain, case, *place) for place in places] for case in cases]
    np.testing.assert_allclose(effects.m_patched, expected, atol=1e-3)
    assert (
        len({len(case.source) - len(case.target) for case in cases}) > 2 and np.abs(effects.moved[:, 0]).min() > 0.005
    )
    if architecture in ("gpt2", "llama"):
        assert effects.method == "splices" and "shared rows" in [path["path"] for path in paths]


def test_a_spliced_row_may_pass_a_window_that_neither_side_does():
    model, plain = twins("gemma3")
    case = Case([5, 6, 7, 8], [9, 10, 11, 12], [40], [41], spans={"word": (range(1), range(4))})
    effects = causal.patch(model, Cases([case]), [Site(0, span="word"), Site(1, span="word")])
    np.testing.assert_allclose(
        effects.m_patched, [[plainly_spliced(plain, case, n, "word") for n in (0, 1)]], atol=1e-3
    )


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_with_equal_lengths_it_is_the_patching_of_transformer_lens(architecture):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    module, case = plain_model(architecture), drawn_case(np.random.default_rng(1), lengths=(2, 3))
    bridge = build_bridge_from_module(module, type(module).__name__, hf_config=module.config, tokenizer=tokenizer())
    places, expected = case.positions("even")[0], []
    with torch.no_grad():
        _, cache = bridge.run_with_cache(torch.tensor([case.source]))
        for name in (f"blocks.{layer}.hook_resid_post" for layer in LAYERS):

            def patched(x, hook, name=name):
                return x.index_copy(1, torch.tensor(places), cache[name][:, places])

            logits = bridge.run_with_hooks(torch.tensor([case.target]), fwd_hooks=[(name, patched)])[0, -1]
            expected.append(float(logits[case.answer_b[0]] - logits[case.answer_a[0]]))
    effects = causal.patch(twins(architecture)[0], Cases([case]), [Site(layer, span="even") for layer in LAYERS])
    np.testing.assert_allclose(effects.m_patched, [expected], atol=1e-3)
    assert np.ptp(expected) > 0.05


def texts_of(case, span):
    decode = tokenizer().decode
    sides = case.target, case.source
    return [tuple(decode(ids[at.start : at.stop]) for ids, at in zip(sides, both)) for both in case.stretches(span)]  # noqa: B905


@pytest.mark.parametrize(
    ("a", "b", "before", "words"),
    [
        ("Han vet ikke det nå.", "Han veit ikkje det no.", "Han", [("vet ikke", "veit ikkje"), ("nå", "no")]),
        ("Jeg er her.", "Eg er her.", "", [("Jeg", "Eg")]),
        ("Vi ser det.", "Vi ser jo det.", "Vi ser", [("", "jo")]),
        ("ماذا تريد الآن؟", "شو تريد هلق؟", "", [("ماذا", "شو"), ("الآن", "هلق")]),
    ],
)
def test_whole_words_differ_however_they_are_cut_into_tokens(a, b, before, words):
    after = tokenizer()(" Det er")["input_ids"]
    target, source = (tuple(tokenizer()(text)["input_ids"] + after) for text in (a, b))
    case = Case(target, source, spans=spans_between(tokenizer(), target, source, len(after)))
    assert texts_of(case, "before") == [(before, before)]
    assert [tuple(map(str.strip, both)) for both in texts_of(case, "word")] == words
    assert texts_of(case, "start")[0][0] + texts_of(case, "last")[0][0] == " Det er"


def test_the_spans_of_a_case_and_of_its_null_hold_each_token_once(d1):
    model = twins()[0]
    cases = with_spans(model, causal.at_cues(model, d1[:20], cues=1), d1, "{text}", 0)
    assert len(cases.null().rows) == len(cases.rows) > 10
    for case in [*cases.rows, *cases.null().rows]:
        for side, ids in enumerate([case.target, case.source]):
            assert sorted(n for span in SPANS for n in case.positions(span)[side]) == list(range(len(ids)))
        assert all(a == b for span in SPANS if span != "word" for a, b in texts_of(case, span))
        assert all(a != b for a, b in texts_of(case, "word")) and texts_of(case, "word")


def test_in_a_small_trained_model_the_words_alone_hold_all_at_first():
    model, pairs = language.trained(), language.varieties(np.random.default_rng(0), 20)
    cases = with_spans(model, causal.at_cues(model, pairs, cues=1), dialoc.Contrast("pairs", pairs), "{text}", 0)
    sites = [Site(0, "resid_pre", span=span) for span in ("before", "word", "rest")]
    assert causal.patch(model, cases, sites, null=False).curves()["transfer"].tolist() == pytest.approx(
        [0, 1, 0], abs=1e-3
    )
