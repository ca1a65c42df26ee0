from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from placebos import language
from placebos.language import COMMON, FORMS

import dialoc
from dialoc import DialocError, behaviour, hooks
from dialoc.behaviour import drift
from dialoc.behaviour.reply_counts import reply_test
from dialoc.models import generation
from dialoc.results import load_run
from dialoc.running import progress
from tests.released.freeze import killed_after
from tests.support import chat_ids, chat_twins, command, plain_logprob, tokenizer, twins

OF_A, OF_B = map(set, zip(*FORMS, strict=True))
QUICK = {"samples": 48, "max_new_tokens": 10, "cues": 2, "drift": 0}
FILLER = [" ".join(np.random.default_rng(number).choice(COMMON, 8)) + "." for number in range(6)]


@pytest.fixture(scope="module")
def pairs():
    return language.varieties(np.random.default_rng(0), 40)


@pytest.fixture(scope="module")
def result(pairs):
    return behaviour.replies(language.trained(), pairs, words=FORMS, filler=FILLER, **QUICK | {"drift": 128})


def words_in(texts):
    return {word for text in texts for word in text.replace(".", " ").split()}


def test_a_model_that_knows_the_varieties_writes_that_of_its_cue(result):
    (finding,), rates = result.findings().itertuples(), result.rates.set_index("cue")["rate"]
    assert finding.outcome == "found" and finding.low > 0 and rates["a"] < 0.3 < 0.6 < rates["b"]
    assert (
        f"{rates['b']:.0%}" in finding.sentence and "the filler has only 54 tokens" in result.test["drift_left_out"][0]
    )
    assert result.drift["tokens"].tolist() == [0, 32] and result.drift["holds"][0]


def test_the_marks_are_the_replys_own_words_of_one_side(result):
    for _, versions in result.replies.groupby("prompt_id"):
        shown = words_in(versions["prompt"])
        for row in versions.itertuples():
            new = words_in([row.reply]) - shown
            assert (row.marks_a, row.marks_b) == (len(new & OF_A), len(new & OF_B))
    sums = result.replies.groupby("cue", sort=False)[["marks_a", "marks_b"]].sum()
    assert result.rates["rate"].tolist() == pytest.approx((sums["marks_b"] / sums.sum(axis=1)).tolist())


def test_exchanging_the_columns_changes_no_reply_and_no_verdict(result, pairs):
    swapped = behaviour.replies(language.trained(), pairs.with_pairs(p.swapped() for p in pairs), words=FORMS, **QUICK)
    ours, theirs = (each.replies.query(f"cue == '{cue}'")["reply"] for each, cue in ((result, "a"), (swapped, "b")))
    assert ours.tolist() == theirs.tolist()
    columns = ["rise", "rise_p", "evened", "evened_p"]
    pd.testing.assert_frame_equal(swapped.test[columns], result.test[columns])


def test_a_model_that_ignores_its_cue_is_not_found_to_follow_it(pairs):
    model = language.trained()
    with model.hooks(hooks.patch(torch.zeros(()), range(3), positions="all", component="attn")):
        (finding,) = behaviour.replies(model, pairs, words=FORMS, **QUICK).findings().itertuples()
    assert finding.outcome == "not found" and "no rise" in finding.sentence


def test_a_rise_that_goes_with_the_evened_cues_is_called_noise(result):
    table = result.replies.copy()
    for cue in ("a_evened", "b_evened"):
        table.loc[table["cue"] == cue, ["marks_a", "marks_b"]] = table.query("cue == 'b'")[
            ["marks_a", "marks_b"]
        ].values
    noisy = behaviour.Replies("x", table, result.rates, result.test.assign(**reply_test(table, 0)), result.drift, {})
    assert "more than noise" in noisy.findings()["sentence"][0] and noisy.findings()["outcome"][0] == "not found"


def test_a_blind_counter_gives_untested_after_one_round(pairs):
    swapped = language.swapped_at_random(np.random.default_rng(0), pairs)
    blind = behaviour.replies(language.trained(), swapped, **QUICK | {"samples": 500, "marks": 10**6})
    (finding,) = blind.findings().itertuples()
    assert finding.outcome == "untested" and "counter" in finding.sentence and blind.replies["prompt_id"].max() < 48


def test_sampling_goes_on_until_there_are_enough_marks(pairs):
    rates = behaviour.replies(language.trained(), pairs, **QUICK | {"samples": 500, "marks": 100}).rates.set_index(
        "cue"
    )
    assert rates["marks"][["a", "b"]].mean() >= 100 and 48 < rates["replies"]["a"] < 500


def test_drift_is_the_choice_after_the_cue_and_the_filler():
    (model, plain), spelling = twins(), dialoc.load_contrast("spelling")
    scoring = mock.Mock(wraps=drift.leads_in_writing)
    with mock.patch.object(drift, "leads_in_writing", scoring):
        table = behaviour.replies(model, spelling[:16], samples=1, max_new_tokens=1, cues=1, drift=32).drift
    asked = [each for each in scoring.call_args.args[1] if each.written]

    def whole_word(each, word):
        text = tokenizer()(f"{each.prompt} {each.written} {each.facing.start}{word}")["input_ids"]
        ends = [
            n
            for n in range(len(tokenizer()))
            if not (piece := tokenizer().decode([n]))[:1].isalnum() and "�" not in piece
        ]
        with torch.no_grad():
            ending = plain(torch.tensor([[0, *text]])).logits[0, -1].log_softmax(-1)[ends].logsumexp(0)
        return plain_logprob(plain, [0], text) + float(ending)

    real = [each for number, each in enumerate(asked) if number % 4 < 2]
    leads = np.reshape([whole_word(e, e.facing.word_b) - whole_word(e, e.facing.word_a) for e in real], (-1, 2))
    assert table["shift"][1] == pytest.approx(np.diff(leads).mean(), abs=5e-3)
    assert table["tokens"].tolist() == [0, 32] and 16 < table["filler_tokens"][1] < 64


def test_long_lines_of_filler_are_counted_as_they_are(pairs):
    long = behaviour.replies(
        language.trained(), pairs, filler=[" ".join(COMMON + COMMON[:10])], **QUICK | {"drift": 32}
    )
    assert long.drift["filler_tokens"].tolist() == [0, 70] and "across 70 tokens" in long.findings()["sentence"][0]


def test_in_a_chat_the_model_replies_to_the_cue_and_the_users_prompt(d1):
    model, writing = chat_twins()[0], mock.Mock(wraps=generation.complete)
    with model.chat(), mock.patch.object(generation, "complete", writing):
        table = behaviour.replies(model, d1[:12], prompts=["Svar kort."], samples=2, max_new_tokens=2, cues=1).replies
    assert set(map(tuple, writing.call_args.args[1])) == {tuple(chat_ids(text)) for text in table["prompt"]}
    assert table["prompt"].str.endswith("Svar kort.").all() and table["prompt"][0] == "Svar kort."
    with pytest.raises(DialocError, match="Prompt 2 and its reply"):
        behaviour.replies(model, d1[:12], prompts=["Ja.", "ja " * 9000])


def test_a_killed_run_resumes_to_the_same_replies_with_any_batch_size(knowing, pairs):
    pairs.save("pairs.jsonl")
    Path("filler.txt").write_text("\n".join(FILLER))
    line = ["replies", "--model", knowing, "--contrast", "pairs.jsonl", "--filler", "filler.txt", "--cues", 2]
    line += ["--samples", 30, "--max-new-tokens", 8, "--out"]
    command(*line, "whole")

    def killing(*given, **options):
        with killed_after(progress, "_keep"):
            return complete(*given, **options)

    complete = generation.complete
    with mock.patch.object(generation, "complete", killing), pytest.raises(SystemExit):
        command(*line, "broken", "--batch-tokens", 200)
    kept = len(list(Path("broken/partial").iterdir()))
    command(*line, "broken", "--batch-tokens", 300)
    whole, resumed = load_run("whole"), load_run("broken")
    assert kept and {"replies.png", "drift.png"} < set(whole.record["files"])
    assert {"contrast", "prompt_id", "cue", "reply", "marks_a", "marks_b"} < set(whole.table("replies"))
    pd.testing.assert_frame_equal(resumed.table("replies"), whole.table("replies"))
