import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

import dialoc
from dialoc import patching
from dialoc.causal import at_last_token
from dialoc.causal.builders import null_partners
from dialoc.models.packing import Packer, Text
from dialoc.patching.last_token import layer_sweeps
from tests.support import plain_model, plain_transfer, tokenizer, twins

sentences = st.lists(st.integers(1, 2), min_size=1, max_size=6).map(tuple)


@given(
    st.lists(st.tuples(sentences, sentences), min_size=1, max_size=12),
    st.integers(1, 80),
    st.booleans(),
    st.integers(0, 2),
)
def test_every_token_and_fork_sees_exactly_its_own_text_in_a_pass_that_holds_its_source(cases, budget, hooked, tail):
    jobs = [[Text(a + (3,) * tail, len(a), True), Text(b + (3,) * tail, len(b))] for a, b in cases]
    packer = Packer(8, hooked, [1, 2], 3, 1 + tail)
    plan = packer.passes(jobs, budget)
    assert sorted(number for numbers in plan for number in numbers) == list(range(len(cases)))
    for numbers in plan:
        texts = [text for number in numbers for text in jobs[number]]
        packed = packer.lay_out(texts)
        batch, width = packed.batch, packed.batch.ids.shape[1]
        expected = [
            (slot, text, text.ids[: position + 1])
            for text, slots in zip(texts, packed.slots, strict=True)
            for position, slot in enumerate(slots)
        ]
        for text, forks in zip(texts[::2], packed.forks.tolist(), strict=True):
            expected += [(fork + n, text, text.ids[: text.prompt + n]) for fork in forks for n in range(1 + tail)]
        assert len(packed.forks.unique()) == 2 * len(numbers)
        visible = batch.sight.visible("cpu")
        for slot, text, tokens in expected:
            row, slot = divmod(slot, width)
            assert tuple(batch.ids[row, visible[row, slot]].tolist()) == tokens
            assert batch.layout.positions[row, visible[row, slot]].tolist() == list(range(len(tokens)))
            assert not hooked or batch.layout.lengths[row, slot] == text.prompt
        for row, end in enumerate(batch.ends[:, 0]):
            assert batch.ids[row, visible[row, -1]].tolist() == batch.ids[row, visible[row, end]].tolist()


def test_rows_hold_little_padding_and_no_beginning_twice():
    random = np.random.default_rng(0)
    cues = [tuple(random.integers(999, size=random.integers(8, 30))) for _ in range(40)]
    texts = [cue + tuple(random.integers(999, size=random.integers(1, 9))) for cue in cues for _ in range(4)]
    distinct = {ids[:end] for ids in texts for end in range(1, len(ids) + 1)}
    packed = Packer(768).lay_out([Text(ids, len(ids)) for ids in texts])
    assert len(packed.batch.ids) > 4 and packed.batch.ids.numel() < 1.1 * len(distinct)


def test_rows_with_forks_hold_little_padding_when_their_texts_differ_in_length():
    random, slots, tokens = np.random.default_rng(0), 0, 0
    for _ in range(20):
        lengths = random.integers(20, 110, size=24)
        texts = [Text(tuple(random.integers(999, size=n)), n, number % 2 == 0) for number, n in enumerate(lengths)]
        batch = Packer(576, first_blocks=range(30), n_layers=30).lay_out(texts).batch
        slots, tokens = slots + int((~batch.layout.fork).sum()), tokens + lengths.sum()
    assert slots < 1.045 * tokens  # 1.06 without trades between the rows


@given(st.lists(sentences, max_size=12), st.integers(0, 9))
def test_null_partners_end_alike_are_unrelated_and_ignore_the_order(some, seed):
    def suits(prompt, other):
        return prompt != other and prompt[-1] == other[-1] and len(prompt) != len(other)

    def partners_in(prompts):
        return null_partners(prompts, lambda x, y: len(prompts[x]) != len(prompts[y]), 0, seed)

    partners = partners_in(some)
    assert partners == partners_in(some[::-1])[::-1]
    for prompt, partner in zip(some, partners, strict=True):
        assert suits(prompt, partner) if partner else not any(suits(prompt, other) for other in some)


def test_a_null_shares_at_most_half_of_its_words():
    pairs = [(text, "Ja.") for text in ("Vi ser en hund.", "Vi ser en katt.", "Vi kommer hjem nå.", "Hvor bor du?")]
    nulls = [tokenizer().decode(case.null_source) for case in at_last_token(twins()[0], pairs).rows]
    assert nulls[:2] == ["Vi kommer hjem nå."] * 2 and nulls[2].startswith("Vi ser") and not nulls[3]


@pytest.fixture
def starters():
    return [dialoc.load_contrast(name)[:8] for name in ("d1", "d2", "d3")]


@pytest.mark.parametrize(("budget", "extra"), [(10_000, 0), (700, 2)])
def test_the_default_job_runs_each_sentence_once_and_at_most_two_more_for_each_further_pass(
    budget, extra, starters, monkeypatch
):
    passes, lay_out = [], Packer.lay_out
    monkeypatch.setattr(Packer, "lay_out", lambda packer, texts: passes.append(texts) or lay_out(packer, texts))
    monkeypatch.setattr(twins()[0], "batch_tokens", budget)
    layer_sweeps(twins()[0], starters, null=True)
    assert (len(passes) > 1) == bool(extra)
    assert sum(len({text.ids for text in texts}) for texts in passes) <= 4 * 8 + extra * len(passes)
    assert sum(text.is_forked for texts in passes for text in texts) == 4 * 8


@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"component": "head"}], ids=str)
def test_company_order_and_batch_size_change_no_sweep_and_no_null(options, starters):
    model = dialoc.HookedModel(plain_model(), tokenizer(), batch_tokens=300)
    sweeps = layer_sweeps(model, [contrast[::-1] for contrast in starters], null=True, **options)
    for contrast, sweep in zip(starters, sweeps.values(), strict=True):
        real, null = (patching.layer_sweep(twins()[0], contrast, null=own, **options) for own in (False, True))
        for shared, alone in [(sweep, real.against(null)), (sweep.null, null)]:
            np.testing.assert_allclose(shared.transfer[::-1], alone.transfer, atol=1e-3)
            pd.testing.assert_frame_equal(shared.curves(), alone.curves(), atol=1e-3)


def test_shared_nulls_equal_plain_reruns(starters):
    model, plain = twins()
    cases = at_last_token(model, starters[0]).rows
    pairs = [dialoc.Pair(case.pair.text_a, tokenizer().decode(case.null_source)) for case in cases]
    null = layer_sweeps(model, starters, null=True)["d3"].null
    np.testing.assert_allclose(null.transfer, plain_transfer(plain, pairs), atol=1e-3)


def test_the_null_at_decision_points_ignores_the_order(d1):
    forwards, backwards = (patching.decision_sweep(twins()[0], pairs, null=True) for pairs in (d1[:30], d1[29::-1]))
    pd.testing.assert_frame_equal(forwards.curves(fewest=99), backwards.curves(fewest=99), atol=1e-3)
