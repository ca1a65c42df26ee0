import pandas as pd
import pytest
import torch
from hypothesis import given, strategies as st
from scipy.stats import chi2_contingency, chisquare

import dialoc
from dialoc import DialocError, hooks
from dialoc.models import sampling
from dialoc.models.layout import plan_batches
from dialoc.models.points import COMPONENTS, point
from tests.support import (
    ARCHITECTURES,
    BACKENDS,
    plain_activations,
    plain_logits,
    plain_model,
    tokenizer,
    twins,
)

TEXTS = ["Jeg vet ikke hva de sa til deg i går.", "Hun kom.", "Eg veit ikkje kva dei sa."]
both_backends = pytest.mark.parametrize("backend", BACKENDS)


@both_backends
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_hook_points_and_logits_equal_the_stock_models(architecture, backend):
    model, plain = twins(architecture, backend)
    for component in COMPONENTS:
        seen = []
        with model.hooks((point(2, component), lambda activation, hook, seen=seen: seen.append(activation[0]))):
            model.logits(TEXTS[0])
        torch.testing.assert_close(seen[0], plain_activations(plain, TEXTS[0], component)[0][2], atol=1e-4, rtol=1e-4)
    for text, logits in zip(TEXTS, model.logits(TEXTS), strict=True):
        torch.testing.assert_close(logits, plain_logits(plain, text), atol=1e-4, rtol=1e-4)


@both_backends
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_batched_cached_generation_equals_hugging_faces(architecture, backend):
    model, plain = twins(architecture, backend)
    expected = []
    for ids in model.tokenize(TEXTS):
        tokens = plain.generate(torch.tensor([ids]), max_new_tokens=7, do_sample=False, pad_token_id=0)[0].tolist()
        expected.append(tokenizer().decode(tokens[len(ids) :], skip_special_tokens=True))
    assert model.generate(TEXTS, max_new_tokens=7) == expected


def test_sampling_is_seeded_and_a_stop_text_ends_only_its_own_row():
    model = twins()[0]
    sampled = model.generate(TEXTS, temperature=1.0, seed=1, max_new_tokens=12)
    assert sampled != model.generate(TEXTS, temperature=1.0, seed=2, max_new_tokens=12)
    stopped = model.generate(TEXTS, temperature=1.0, seed=1, max_new_tokens=12, stop="e")
    assert stopped == [text.split("e")[0] for text in sampled] != sampled


@both_backends
def test_hooks_nest_in_order_and_leave_after_an_exception(backend):
    model, calls = twins("llama", backend)[0], []
    clean = model.logits(TEXTS[0])

    def note(label):
        return point(1), lambda activation, hook: calls.append(label)

    def broken(activation, hook):
        activation.zero_()
        raise KeyError("mine")

    with model.hooks(note("outer")):
        with pytest.raises(KeyError) as raised, model.hooks(note("inner"), (point(2), broken)):
            model.logits(TEXTS[0])
        assert "blocks.2.hook_resid_post" in raised.value.__notes__[0]
        model.logits(TEXTS[0])
    assert torch.equal(model.logits(TEXTS[0]), clean)
    assert calls == ["outer", "inner", "outer"] and not model.hooked


def test_a_hook_of_the_bridges_own_outlives_ours():
    model, calls = twins()[0], []
    with model.native.hooks(fwd_hooks=[(point(1), lambda activation, hook: calls.append(1))]):
        with model.hooks(hooks.patch(torch.ones(32), 1)):
            model.logits(TEXTS[0])
        model.logits(TEXTS[0])
    assert len(calls) == 2


@both_backends
@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (("blocks.1.hook_resid_pots", print), "Did you mean 'blocks.1.hook_resid_post'"),
        (hooks.ablate_head(4, 0), "Layer 4 is out of range"),
        (hooks.ablate_head([1, 9], 0), "Layer 9 is out of range"),
        (hooks.ablate_head(1, 4), "Head 4 is out of range"),
        (hooks.patch(torch.ones(31), 1), r"shape \(31,\)"),
        (hooks.patch(torch.ones(32), 1, positions=99), "Position 99 is out of range"),
        ((point(1), lambda activation, hook: activation[0]), "must return None or a tensor"),
        ((point(1), lambda activation, hook: activation * torch.nan), "Layer 1 gives non-finite"),
        (print, "A hook is a pair"),
    ],
)
def test_a_wrong_hook_is_named(hook, message, backend):
    model = twins("llama", backend)[0]
    with pytest.raises(DialocError, match=message), model.hooks(hook):
        model.logits(TEXTS[0])
    assert not model.hooked


@both_backends
def test_the_callers_tokenizer_is_left_alone(backend):
    own = tokenizer.__wrapped__()  # other tests give the shared one to TransformerLens, which changes it

    def state():
        return own.padding_side, own.bos_token, own.pad_token, own("Hei")["input_ids"]

    before = state()
    model = dialoc.HookedModel(plain_model("qwen2"), own, backend=backend)
    assert state() == before and before[1:3] == (None, None)
    assert model.tokenize("Hei") == model.tokenize(["Hei"])[0] == before[3]


def test_hooks_inside_attention_still_see_it_spelt_out():
    model, patterns = twins()[0], []
    with model.hooks(("blocks.1.attn.hook_pattern", lambda pattern, hook: patterns.append(pattern))):
        logits = model.logits(TEXTS[0])
    torch.testing.assert_close(patterns[0].sum(dim=-1), torch.ones(1, 4, len(logits)))
    torch.testing.assert_close(logits, model.logits(TEXTS[0]), atol=1e-4, rtol=1e-4)


def test_sampling_follows_the_softmax_anew_at_each_step():
    logits, seeds = torch.randn(30, generator=torch.Generator().manual_seed(0)), sampling.seeds_for(20_000, 0)
    expected = (logits / 1.5).double().softmax(-1)
    first, second = (sampling.choose(logits.expand(len(seeds), -1), 1.5, seeds, step) for step in (0, 1))
    assert chisquare(first.bincount(), len(seeds) * expected).pvalue > 0.01
    assert chisquare(first.bincount(), len(seeds) * logits.double().softmax(-1)).pvalue < 1e-6
    assert chi2_contingency(pd.crosstab(first % 5, second % 5)).pvalue > 0.01


@given(st.lists(st.integers(1, 300), min_size=1, max_size=60), st.integers(1, 2000))
def test_a_plan_holds_every_index_once_within_the_budget(sizes, budget):
    plan = plan_batches(sizes, budget)
    assert sorted(index for batch in plan for index in batch) == list(range(len(sizes)))
    assert all(len(batch) == 1 or len(batch) * max(sizes[i] for i in batch) <= budget for batch in plan)
