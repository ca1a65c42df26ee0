from contextlib import ExitStack

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from sklearn.linear_model import LogisticRegression

import dialoc
from dialoc import DialocError, hooks, patching, probes
from dialoc.hooks.selection import ranks
from tests.support import (
    BACKENDS,
    plain_activations,
    plain_logits,
    plain_model,
    plain_transfer,
    tokenizer,
    torch_hook,
    twins,
)

TEXTS = ["Jeg vet ikke hva de sa til deg i går.", "Hun kom hjem til oss.", "Eg veit ikkje kva dei sa."]
RANDOM = torch.Generator().manual_seed(0)
VECTOR, SPAN, MEANS = (torch.randn(shape, generator=RANDOM) for shape in [(32,), (32, 3), (4, 4, 8)])
PROJECTOR = SPAN @ torch.linalg.pinv(SPAN)
ERASER = hooks.fit_eraser(torch.randn(200, 32, generator=RANDOM) + 1, torch.arange(200) % 2)
HEAD = torch.arange(4)[:, None] == 2
# By name: the hook from its layers and positions, its component, and what it does to [position, ...] at a layer.
KINDS = {
    "patch": (lambda **at: hooks.patch(VECTOR, component="attn", **at), "attn", lambda x, _: VECTOR.expand_as(x)),
    "zero": (lambda **at: hooks.ablate_head(head=2, **at), "head", lambda z, _: z * ~HEAD),
    "mean": (
        lambda **at: hooks.ablate_head(head=2, mean=MEANS, **at),
        "head",
        lambda z, n: torch.where(HEAD, MEANS[n], z),
    ),
    "steer": (lambda **at: hooks.steer(VECTOR, strength=0.7, **at), "resid", lambda x, _: x + 0.7 * VECTOR),
    "project": (lambda **at: hooks.project_out(SPAN, **at), "resid", lambda x, _: x - x @ PROJECTOR),
    "interchange": (
        lambda **at: hooks.interchange(VECTOR, SPAN, **at),
        "resid",
        lambda x, _: x + (VECTOR - x) @ PROJECTOR,
    ),
    "erase": (lambda **at: hooks.erase(ERASER, **at), "resid", lambda x, _: ERASER(x.double()).float()),
}
POSITIONS = [
    ("all", slice(None)),
    ("last", [-1]),
    ([1, -2], [1, -2]),
    (slice(1, None), slice(1, None)),
    (torch.tensor([False, True, True]), [1, 2]),
]


def plain_equivalent(plain, kind, index, layers=(1, 2)):
    _, component, change = KINDS[kind]
    stack = ExitStack()
    for layer in layers:

        def edit(activation, layer=layer):
            activation[0, index] = change(activation[0, index], layer)

        stack.enter_context(torch_hook(plain, layer, component, edit))
    return stack


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_hook_equals_plain_pytorch_in_a_batch_under_forks_and_in_generation(kind, backend, d1):
    model, plain = twins("llama", backend)
    for positions, index in POSITIONS:
        with model.hooks(KINDS[kind][0](layer=[1, 2], positions=positions)):
            batched, sweep = model.logits(TEXTS), patching.layer_sweep(model, d1[:2])
            cached = model.generate(TEXTS, max_new_tokens=4)
            assert cached == [model.generate(text, max_new_tokens=4, use_cache=False) for text in TEXTS]
        with plain_equivalent(plain, kind, index):
            for text, logits in zip(TEXTS, batched, strict=True):
                close(logits, plain_logits(plain, text))
            np.testing.assert_allclose(sweep.transfer, plain_transfer(plain, d1[:2]), atol=1e-3)
        assert sweep.method == "forks" and not torch.allclose(batched[0], plain_logits(plain, TEXTS[0]), atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_each_hook_runs_in_transformer_lenses_own_call(kind):
    model, plain = twins()
    for layers in ([1], [1, 2]):
        hook = KINDS[kind][0](layer=layers, positions="last")
        logits = model.native.run_with_hooks(torch.tensor(model.tokenize(TEXTS[:1])), fwd_hooks=[hook])
        with plain_equivalent(plain, kind, [-1], layers):
            close(logits[0], plain_logits(plain, TEXTS[0]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_hooks_compose_in_order_with_a_raw_one_and_strength_zero_changes_nothing(backend):
    model, plain = twins("llama", backend)
    clean = model.logits(TEXTS)
    with model.hooks(hooks.steer(VECTOR, [0, 3], strength=0)):
        assert all(map(torch.equal, model.logits(TEXTS), clean))
    triple = ("blocks.1.hook_resid_post", lambda activation, hook: activation * 3)
    with model.hooks(hooks.steer(VECTOR, 1), triple), model.hooks(hooks.project_out(SPAN, 1)):
        logits = model.logits(TEXTS)[1]
    with torch_hook(plain, 1, "resid", lambda x: x.copy_(3 * (x + VECTOR) @ (torch.eye(32) - PROJECTOR))):
        close(logits, plain_logits(plain, TEXTS[1]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_recording_has_each_text_in_order_and_can_be_patched_back(backend):
    model, plain = twins("llama", backend)
    seen = hooks.record([1, 3])
    with model.hooks(seen):
        model.logits(TEXTS)
        model.logits(TEXTS[1])
    for text, values in zip([*TEXTS, TEXTS[1]], seen.at(1), strict=True):
        close(values, plain_activations(plain, text)[0][1])
    with model.hooks(hooks.steer(VECTOR, 0), hooks.patch(seen.at(1)[0], 1, positions="all")):
        close(model.logits(TEXTS[0]), plain_logits(plain, TEXTS[0]))
    cached, uncached = hooks.record(2, positions="last"), hooks.record(2, positions="last")
    for recording in (cached, uncached):
        with model.hooks(recording):
            model.generate(TEXTS, max_new_tokens=3, use_cache=recording is cached)
    close(cached.at(), uncached.at())
    assert cached.at()[0].shape == (3, 32)


def test_a_mask_may_have_a_row_for_each_text():
    model, plain = twins()
    with model.hooks(hooks.steer(VECTOR, [1, 2], 0.7, positions=torch.eye(3, dtype=torch.bool))):
        logits = model.logits(TEXTS)
    for row, text in enumerate(TEXTS):
        with plain_equivalent(plain, "steer", [row]):
            close(logits[row], plain_logits(plain, text))


bounds = st.none() | st.integers(-9, 9)


@given(st.lists(st.integers(1, 8), min_size=1, max_size=4), bounds, bounds, st.booleans())
def test_a_slice_selects_what_python_does(lengths, start, stop, left):
    for row, length in zip(ranks(hooks.Layout.of(lengths, pad_left=left), slice(start, stop)), lengths, strict=True):
        assert row[row >= 0].tolist() == list(range(length))[start:stop]


def test_after_leace_a_linear_classifier_is_at_chance():
    model, pairs = twins()[0], dialoc.load_contrast("d2")

    def features():
        return dialoc.capture(model, pairs, points=["blocks.2.hook_resid_post"]).last.flatten(0, 2)

    def accuracy(x):
        return LogisticRegression(max_iter=1000).fit(x, labels).score(x, labels)

    before, labels = features(), torch.arange(2).repeat_interleave(len(pairs))
    with model.hooks(hooks.erase(hooks.fit_eraser(before, labels), 2)):
        after = features()
    assert accuracy(before) > 0.62 and abs(accuracy(after) - 0.5) < 0.03
    close(after[:200].mean(dim=0), after[200:].mean(dim=0))


def test_head_means_are_the_means_of_later_tokens(d1):
    model, plain = twins()
    heads = torch.cat(
        [plain_activations(plain, text, "head")[0][:, 1:] for text in d1[:3].texts_a + d1[:3].texts_b], dim=1
    )
    close(probes.head_means(model, d1[:3]), heads.mean(dim=1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hooks.steer(probes.Direction(torch.ones(576), 1)), "width 576.*another model"),
        (lambda: hooks.project_out(torch.zeros(32), 1), "not zero"),
        (lambda: hooks.steer(VECTOR), "which layer"),
        (lambda: hooks.steer(VECTOR, 1, positions=[-40]), "Position -40 is out of range"),
        (lambda: hooks.steer(VECTOR, 1, positions="lsat"), "Did you mean 'last'"),
        (lambda: hooks.steer(VECTOR, 1, positions=torch.ones(99, dtype=torch.bool)), "mask is out of range"),
        (lambda: hooks.patch(torch.ones(3, 32), 1, positions=[0, 1]), "3 rows"),
        (lambda: hooks.patch(torch.ones(3, 32), 1, positions="all"), "3 rows"),
    ],
)
def test_a_mistake_is_explained_and_the_model_is_as_it_was(make, message):
    model, plain = twins()
    with pytest.raises(DialocError, match=message), model.hooks(make()):
        model.logits(TEXTS)
    close(model.logits(TEXTS[0]), plain_logits(plain, TEXTS[0]))


@pytest.mark.parametrize("make", [hooks.steer, hooks.project_out])
def test_a_direction_is_refused_in_another_model_of_the_same_shape_but_its_vector_is_not(make, d1):
    probes.direction(dialoc.capture(twins()[0], d1[:4], store=False), 1).save("direction.safetensors")
    direction = probes.Direction.load("direction.safetensors")
    other, same = dialoc.HookedModel(plain_model(seed=1), tokenizer()), twins("llama", "nnsight")[0]
    with pytest.raises(dialoc.DialocError, match="fitted in another model"), other.hooks(make(direction)):
        pass
    for model, hook in [(other, make(direction.vector, 1)), (same, make(direction))]:
        with model.hooks(hook):
            changed = model.logits("Ja visst")
        assert not torch.allclose(changed, model.logits("Ja visst"), atol=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_recorded_attention_is_the_models_own(architecture, backend, d1):
    model, plain = twins(architecture, backend)[0], plain_model(architecture).requires_grad_(False)
    plain.set_attn_implementation("eager")
    with model.hooks(recording := hooks.record([0, 2], component="pattern")):
        model.logits(d1.texts_a[:3])
    for found, ids in zip(recording.at(2), model.tokenize(d1.texts_a[:3]), strict=True):
        expected = plain(torch.tensor([ids]), output_attentions=True).attentions[2][0].transpose(0, 1)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    with pytest.raises(DialocError, match="only be recorded"):
        hooks.steer(torch.ones(32), 0, component="pattern")
