"""The test of `follows cue`, and the rates beside it."""

import math
import re

import numpy as np
import pandas as pd
import pytest
from placebos import language
from placebos.noise import KINDS

import dialoc
from dialoc import behaviour, circuits, patching, steering
from dialoc.contrasts.typos import ever_more_typos, with_typos
from dialoc.cues import evening
from dialoc.cues.choices import cued_choices
from dialoc.cues.claims import CueVerdict, cue_test, cue_verdict, follows_cue
from dialoc.cues.following import cued_cases
from tests.support import plain_logits, pretrained, tokenizer, twins


def outcomes(result):
    return dict(result.findings().drop_duplicates("claim")[["claim", "outcome"]].to_numpy())


def plain_bits(plain, text):
    ids = [0, *tokenizer()(text, add_special_tokens=False)["input_ids"]]
    return -float(plain_logits(plain, ids)[:-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]].sum()) / math.log(2)


def plain_word(plain, text, has_end=True, start=()):
    """The log-probability of the text, and of no letter or digit after it."""
    ids = [*start, *tokenizer()(text)["input_ids"]]
    logprobs = plain_logits(plain, ids).log_softmax(-1)
    starts = [tokenizer().decode([token])[:1] for token in range(len(tokenizer()))]
    ends = [token for token, start in enumerate(starts) if not (start.isalnum() or start == "\ufffd")]
    return float(logprobs[range(len(ids) - 1), ids[1:]].sum() + has_end * logprobs[-1, ends].logsumexp(0))


def test_the_cheaper_side_gets_just_enough_errors_and_its_margins_equal_a_plain_pass(d1):
    (model, plain), pairs = twins(), d1[:14]
    cases, _ = cued_choices(model, pairs, 1, 3)
    table, changed = behaviour.gap(model, pairs, cues=1, seed=3).cues, set()
    for row, case, even in zip(table.itertuples(), cases, evening.evened(model, cases, 3, "d1"), strict=True):
        sides = [case.cue.pair.text_a, case.cue.pair.text_b]
        if even is None:
            assert math.isnan(row.m_a_evened) and math.isnan(row.m_b_evened)
            continue
        leads, bits = [even.after_a.lead.rstrip(), even.after_b.lead.rstrip()], [plain_bits(plain, s) for s in sides]
        cheap = int(np.argmin(bits))
        doses = ever_more_typos(sides[cheap], sides[1 - cheap], 3)
        one_fewer = doses[doses.index(leads[cheap]) - 1]
        assert leads[1 - cheap] == sides[1 - cheap]
        assert plain_bits(plain, one_fewer) < max(bits) <= plain_bits(plain, leads[cheap])
        for lead, measured in zip(leads, (row.m_a_evened, row.m_b_evened), strict=True):
            a, b = tokenizer()(
                [f"{lead} {text}" for text in (case.words.pair.text_a, case.words.pair.text_b)]
            ).input_ids
            cut = next(place for place, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
            logits = plain_logits(plain, a[:cut])[-1]
            assert measured == pytest.approx(float(logits[b[cut]] - logits[a[cut]]), abs=1e-4)
        changed.add(cheap)
    assert changed == {0, 1}


def test_a_cue_that_cannot_be_evened_is_left_out_and_counted(d1):
    far = dialoc.Pair("Ja å.", "Ja " + "ꙮ" * 40 + ".", "far")
    gap = behaviour.gap(twins()[0], d1.with_pairs([*dialoc.load_contrast("spelling")[:4], far]))
    after_far = gap.cues[gap.cues["cue_id"] == "far"]
    assert len(after_far) and after_far[["m_a_evened", "m_b_evened", "whole_noise"]].isna().all(axis=None)
    assert gap.preferences()["evened_all_points"][0] == gap.cues["m_a_evened"].count() < len(gap.cues)
    assert "the cue could not be evened" in gap.findings()["sentence"].iloc[-1]


def test_whole_words_are_scored_with_their_end_and_give_the_rates():
    model, plain = twins()
    texts = [("Så de kom.", "Så dei kom."), ("A red truck.", "A red lorry."), ("Jeg vet.", "Eg veit.")]
    gap = behaviour.gap(model, texts)
    assert set(gap.cues["word_b"]) == {"dei", "lorry", "Eg"}
    for row in gap.cues.itertuples():
        pair = texts[int(row.pair_id)]
        forms = [
            text[: text.index(word) + len(word)] for text, word in zip(pair, (row.word_a, row.word_b), strict=True)
        ]
        leads = [f"{side} " for side in texts[int(row.cue_id)]]
        for lead, measured in zip([*leads, ""], (row.whole_a, row.whole_b, row.whole_none), strict=True):
            of_a, of_b = (plain_word(plain, lead + form, start=[] if lead else [0]) for form in forms)
            assert measured == pytest.approx(of_b - of_a, abs=1e-3)
    rates = gap.rates().set_index("cue")["rate"]
    assert rates.to_dict() == {
        cue: (gap.cues[f"whole_{cue}"].dropna() > 0).mean() for cue in ("none", "a", "b", "noise")
    }


def test_in_a_script_without_spaces_a_word_has_what_its_longer_form_leaves():
    model, plain = twins()
    row = behaviour.gap(model, [("那是水。", "那是水果。"), ("A red truck.", "A red lorry.")]).cues.iloc[0]
    short, long = (plain_word(plain, f"A red truck.那是{word}", has_end=False) for word in (row.word_a, row.word_b))
    assert (row.word_a, row.word_b) == ("水", "水果")
    assert row.whole_a == pytest.approx(-math.log(math.expm1(short - long)), abs=1e-3)


def test_choices_of_a_mark_or_case_are_left_out_and_counted(d1):
    others = [("Mr. Gray came.", "Mr Gray came."), ("On the internet.", "On the Internet.")]
    gap = behaviour.gap(twins()[0], [*zip(d1.texts_a[:3], d1.texts_b[:3], strict=True), *others])
    assert set(gap.cues["pair_id"]) | set(gap.cues["cue_id"]) == {"0", "1", "2"}
    assert "In 2 pairs the sides first differ in a mark" in gap.findings()["sentence"].iloc[-1]


def planted_cases(real, evened, copied, sharing=2, units=60):
    """Four cases for each unit. Where the cue shares an edit, both shifts are larger by `copied`."""
    random, unit = np.random.default_rng(0), np.repeat(np.arange(units), 4)
    step = np.tile(np.arange(4), units)
    noise, shares = random.normal(size=(2, len(unit))), step < sharing
    noise -= noise.mean(axis=1, keepdims=True)
    cue = ((unit + step + 1) % units).astype(str)
    shifts = {"m_b": real + copied * shares + noise[0], "m_b_evened": evened + copied * shares + noise[1]}
    labels = {"unit": unit.astype(str), "cue_unit": cue, "cue_id": cue, "shares_edit": shares}
    return pd.DataFrame(labels | shifts).assign(m_a=0.0, m_a_evened=shifts["m_b_evened"] * 0)


@pytest.mark.parametrize(
    ("shifts", "outcome", "words"),
    [
        ({"real": 2, "evened": 1, "copied": 1}, "found", "follows the cue"),
        ({"real": 0, "evened": 1, "copied": 0}, "not found", "no shift"),
        ({"real": -2, "evened": -1, "copied": 0}, "not found", "no shift"),
        ({"real": 2, "evened": 0, "copied": 0}, "not found", "more than noise"),
        ({"real": 2, "evened": -1, "copied": 0}, "not found", "more than noise"),
        ({"real": 2, "evened": 0, "copied": 3}, "not found", "only a copying"),
        ({"real": 0, "evened": 1, "copied": 3}, "not found", "only a copying"),
        ({"real": 2, "evened": 1, "copied": 1, "sharing": 4}, "untested", "copying cannot be ruled out"),
        ({"real": 2, "evened": math.nan, "copied": 0}, "untested", "noise cannot be ruled out"),
        ({"real": 2, "evened": 1, "copied": 0, "units": 9}, "untested", "a test needs 10"),
    ],
)
def test_the_sentence_says_which_part_of_the_test_failed(shifts, outcome, words):
    row = cue_test("pairs", planted_cases(**shifts), 0).iloc[0]
    found = follows_cue(row, ("a", "b"), {}, ("Go on.", "Stop."))
    assert found.outcome == outcome and words in found.sentence
    assert not re.search(r"\bn(one|an)\b", found.sentence)


def partly_swapped(seed):
    """From a clear variety to none, so that some outcomes lie near the line."""
    random = np.random.default_rng(seed)
    pairs = language.varieties(random, 44)
    return pairs.with_pairs(pair.swapped() if random.random() < 0.05 * seed else pair for pair in pairs)


def test_exchanging_the_columns_changes_no_outcome():
    seen = []
    for seed in range(6):
        options = {"component": "head", "cues": 2, "top": 1, "seed": seed}
        pairs = partly_swapped(seed)
        first, second = (circuits.find(language.trained(), own, **options) for own in (pairs, pairs.swapped()))
        assert outcomes(first) == outcomes(second)
        pd.testing.assert_frame_equal(first.preferences, second.preferences, atol=1e-3)
        for name in ("recovered", "low", "random", "lead_p", "orders_beaten") if len(first.faithfulness) else ():
            np.testing.assert_allclose(first.faithfulness[name], second.faithfulness[f"reverse_{name}"], atol=2e-3)
        seen.append(outcomes(first))
    assert {row["follows cue"] for row in seen} == {"found", "not found"}
    assert {"found", "untested"} <= {row["circuit recovers"] for row in seen}


@pytest.mark.parametrize(("seed", "outcome"), [(0, "found"), (10, "not found")])
def test_every_analysis_comes_to_the_same_verdict_and_rests_on_it(seed, outcome):
    model, pairs, options = language.trained(), partly_swapped(seed), {"cues": 2, "seed": 5}
    quick = {"layers": [2], "strengths": [1], "erase": False, "max_new_tokens": 1}
    sweep = patching.cue_sweep(model, pairs, **options)
    results = {
        "commits apart from null": sweep.against(patching.cue_sweep(model, pairs, null=True, **options)),
        "circuit recovers": circuits.find(model, pairs, component="head", top=1, **options),
        "steers": steering.sweep(model, *pairs.split(0.5), **quick, **options),
    }
    expected = behaviour.gap(model, pairs, **options).findings().iloc[-1]
    for claim, result in results.items():
        follows = result.findings().iloc[0]
        assert (follows.claim, follows.outcome) == (expected.claim, outcome)
        assert [follows.value, follows.low] == pytest.approx([expected.value, expected.low], abs=1e-3)
        assert (outcomes(result)[claim] == "untested") == (outcome != "found")


def test_the_bits_stand_beside_those_of_as_many_typing_errors(d1):
    (model, plain), pairs = twins(), d1[:12]
    gap = behaviour.gap(model, pairs, cues=1, seed=2)
    mistyped = sum(plain_bits(plain, with_typos(pair.text_a, pair.text_b, 2)) for pair in pairs)
    expected = mistyped / sum(plain_bits(plain, text) for text in pairs.texts_a)
    assert gap.summary()["typos_ratio"][0] == pytest.approx(expected, abs=1e-4)
    assert f"take {expected:.3f} (" in gap.findings()["sentence"][0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["typing errors in most words", "a made-up spelling of most words"])
def test_noise_shifts_a_real_model_and_evening_takes_that_away(kind):
    """One placebo may pass by chance, so the rate is left to benchmarks/placebo.py."""
    row = cued_cases(pretrained("distilgpt2"), KINDS[kind](30, 0), 2, 0).test().iloc[0]
    assert row.gap_low > 1 and abs(row.evened) < row.gap / 4


@pytest.mark.slow
def test_one_rule_of_spelling_alone_cannot_be_told_from_copying():
    ending_in_ise = [pair for pair in dialoc.load_contrast("spelling") if re.search(r"\wiz", pair.text_a)]
    pairs = [(pair.text_a, re.sub(r"(?<=\wi)z", "s", pair.text_a)) for pair in ending_in_ise]
    assert cue_verdict(behaviour.gap(pretrained("distilgpt2"), pairs).preferences().iloc[0]) is CueVerdict.FEW_UNSHARED
