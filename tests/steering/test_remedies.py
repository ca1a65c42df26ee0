import copy
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import peft
import pytest
import torch
from placebos import language
from placebos.language import COMMON, FORMS
from scipy.stats import binomtest

import dialoc
from dialoc import DialocError, steering
from dialoc.contrasts.marks import Marks
from dialoc.experiments import remedies
from dialoc.results import load_run
from dialoc.steering import Remedy, comparison, lora
from dialoc.steering.bench import Bench, SharedText
from dialoc.steering.remedy_claims import outcome
from tests.released.freeze import killed_after
from tests.support import BACKENDS, chat_ids, chat_twins, command, plain_logits, plain_model, refused, tokenizer, twins

QUICK = {"epochs": 1, "cues": 1, "samples": 24, "max_new_tokens": 6}
TEXTS = ["Jeg vet ikke hva hun heter.", "Det regner.", "Vi kommer hjem i morgen tidlig.", "Hvorfor ikke?"]


@pytest.fixture(scope="module")
def pairs():
    return language.varieties(np.random.default_rng(0), 70, differences=1)


@pytest.fixture(scope="module")
def result(pairs):
    return steering.remedies(language.trained(), pairs, names=COMMON[:2], instruction="{variety} .", **QUICK)


def ids(text):
    return language.tokenizer()(text)["input_ids"]


def test_what_must_work_is_recommended_and_what_cannot_is_not(result):
    tests, findings = result.tests.set_index(["remedy", "layers"]), result.findings()
    assert len(findings) == len(tests) == 9 and not tests["left_out"].any()
    assert tests.query("recommended").index.tolist() == [("examples", "")] and tests["rate"]["none", ""] < 0.2
    assert findings["outcome"][0] == "found" and "use example sentences" in findings["sentence"][0]
    # The model knows no instructions, and a bias knows no new word.
    assert not tests["works"][["prompt", "bias"]].any() and tests["rate"]["bias", ""] == tests["rate"]["none", ""]
    assert tests["new_reply_rate"]["examples", ""] > 0.5 > tests["control_reply_rate"]["examples", ""]
    strongest = result.table.query("remedy == 'vector' and strength == 2").iloc[0]
    assert strongest.rate > 0.9 > 0.4 > strongest.control_rate and strongest.bits_ratio > 1.05 and not strongest.chosen
    circuit, other = result.tests.query("remedy == 'lora'")["layers"].tolist()[1:]
    assert (circuit, other) == ("circuit", "other") and set(result.chosen) == set(comparison.KINDS)


def test_a_strength_is_chosen_on_the_training_pairs_alone(result):
    for _, rungs in result.table.groupby(["remedy", "layers"]):
        allowed = [row for row in rungs.itertuples() if row.training_bits_ratio <= 1.05]
        best = sorted(allowed, key=lambda row: (-row.training_rate, row.strength))[:1]
        assert rungs.query("chosen")["strength"].tolist() == [row.strength for row in best]


def test_the_rates_are_those_of_plain_passes_at_words_that_no_training_pair_has(result, pairs):
    bench, plain = Bench(language.trained(), pairs, 0.4, 0), language.trained_weights()
    trained_on = {word for pair in bench.training for word in f"{pair.text_a} {pair.text_b}".replace(".", "").split()}
    choices, by_id = result.choices.query("remedy == 'examples'"), {pair.id: pair for pair in pairs}
    assert len(choices) > 20 and trained_on.isdisjoint([*choices["word_a"], *choices["word_b"]])
    assert result.chosen["examples"].texts[0] in bench.fitting.texts_b
    picks = []
    for row in choices.itertuples():
        start = by_id[row.pair_id].text_a.partition(row.word_a)[0]
        logits = plain_logits(plain, [0, *ids(f"{result.chosen['examples'].lead} {start}")])[-1]
        picks.append(float(logits[ids(row.word_b)] - logits[ids(row.word_a)]))
    assert choices["lead"].tolist() == pytest.approx(picks, abs=0.02)  # the end of the word counts too
    row = result.tests.query("remedy == 'examples'").iloc[0]
    assert row.rate == np.mean(np.array(picks) > 0) and row.gain == pytest.approx(row.rate - row.control_rate)
    assert binomtest(int(row.units), int(row.units)).pvalue < row.p < 0.05


def test_the_bits_are_those_of_the_tokens_that_both_sides_have():
    pair, lead = ("Han sa at hun ikke kommer hjem.", "W sa at ZQX kommer hjem."), "Det regner."
    (model, plain), expected = twins(), 0
    for text, middle in zip(pair, (" hun ikke", " ZQX"), strict=True):
        tokens = [0, *tokenizer()(f"{lead} {text}")["input_ids"]]
        nats = -plain_logits(plain, tokens).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
        before, differing, after = (len(tokenizer()(part)["input_ids"]) for part in (" sa at", middle, " kommer hjem."))
        expected += float(nats[-after:].sum() + nats[-after - differing - before : -after - differing].sum())
    shared = SharedText(model, dialoc.Contrast("x", [pair]), 0)
    assert shared.bits(lead).tolist() == pytest.approx([expected / np.log(2)], rel=1e-4)
    assert not model.refusals.known.get("scoring"), "a cached beginning must end before the prompt does"


@pytest.mark.parametrize(
    "change, reason",
    [
        ({"p": 0.06}, "beat both"),
        ({"gain_low": -0.01}, "beat both"),
        ({"best_control_rate": 1.0}, "beat both"),
        ({"lift_low": 0.0}, "unchanged"),
        ({"bits_ratio": 1.06}, "held-out text"),
        ({"training_bits_ratio": 1.06}, "every strength"),
    ],
)
def test_each_part_of_the_test_can_fail_it(result, change, reason):
    works = result.tests.query("recommended")
    found, why = outcome(works.assign(**change).iloc[0])
    assert outcome(works.iloc[0])[0] and found is False and reason in why


def test_without_a_circuit_the_other_remedies_are_still_tried_and_none_is_recommended(pairs):
    result = steering.remedies(language.untrained(), pairs, **QUICK | {"samples": 0})
    left_out = result.tests.query("left_out != ''")
    assert left_out["remedy"].tolist() == ["prompt", "vector", "heads", "lora", "lora"]
    assert "--names" in left_out["left_out"].iloc[0] and left_out["left_out"][1:].str.contains("follows the cue").all()
    assert set(result.table["remedy"]) == {"examples", "bias", "lora"}
    findings = result.findings()
    assert "no remedy is recommended" in findings["sentence"][0] and findings["outcome"][0] == "not found"
    assert findings["outcome"].tolist().count("untested") == 5 and not findings["sentence"].str.contains("nan").any()


def test_sides_that_share_no_text_have_no_cost_and_so_no_verdict():
    words = [(f"{a} {c}", f"{b} {d}") for (a, b), (c, d) in zip(FORMS[::2], FORMS[1::2], strict=True)]
    findings = steering.remedies(language.trained(), words, remedy="examples", samples=0).findings()
    assert set(findings["outcome"]) == {"untested"} and findings["sentence"].str.contains("share no text").all()


def test_the_sentence_counts_new_words_in_replies_apart_and_no_lead_favours_a_side(result, pairs):
    bias, sentence = result.tests.query("remedy == 'bias'").iloc[0], result.findings()["sentence"][3]
    of_b = result.replies.query("remedy == 'bias'")["new_b"].sum()
    assert (
        bias.reply_rate > bias.new_reply_rate
        and f"has {of_b} of {bias.new_reply_marks:.0f}," in sentence.partition("Of the new words")[2]
    )
    bench = Bench(language.trained(), pairs, 0.4, 0)
    both = [Remedy("examples", 1, texts=[f"{form}."]) for form in FORMS[0]]
    observer = comparison.Observer(bench, Marks(*map(set, zip(*FORMS, strict=True))), True, 2, 1)
    with mock.patch.object(bench, "replies", return_value=[" ".join(FORMS[0] + FORMS[1])] * 2):
        effects = observer.observe(comparison.Rung(both[0], both[1:], *[None] * 5))
    assert effects.row["reply_rate"] == effects.row["control_reply_rate"] == 0.5 and effects.row["reply_marks"] == 4


def test_a_word_that_a_remedy_brings_along_is_named(pairs, monkeypatch):
    def bias(maker):
        tokens = torch.tensor(ids(" ".join([COMMON[7], *(form for _, form in FORMS)])))
        yield comparison.Candidate(Remedy("bias", tensors={"tokens": tokens}), (), [4])

    monkeypatch.setattr(comparison.Maker, "bias", bias)
    result = steering.remedies(language.trained(), pairs, remedy="bias", words=FORMS, samples=96)
    assert result.changes.query("p < 0.05 and after > before")["word"].tolist() == [COMMON[7]]
    sentence = result.findings()["sentence"][1]
    assert not result.table["chosen"].any() and result.tests["rate"].notna().all()
    assert f"“{COMMON[7]}” from" in sentence and "every strength costs over 5%" in sentence and "word list" in sentence


@pytest.mark.parametrize("backend", BACKENDS)
def test_lora_trains_as_peft_does_and_leaves_the_model_as_it_was(backend):
    model = twins("llama", backend)[0]
    before, start = model.logits(TEXTS[0]), lora._untrained(model, [1, 3], np.random.default_rng(0))
    ours = lora.train(model, TEXTS, [1, 3], epochs=3, seed=0)
    paths = [name.removesuffix(lora.DOWN) for name in start if name.endswith(lora.DOWN)]
    theirs = peft.get_peft_model(plain_model(), peft.LoraConfig(r=8, lora_alpha=16, target_modules=paths))
    peft.set_peft_model_state_dict(theirs, {f"base_model.model.{name}": each.detach() for name, each in start.items()})
    weights = [weight for weight in theirs.parameters() if weight.requires_grad]
    optimizer, rows = (
        torch.optim.Adam(weights),
        [torch.tensor([[0, *tokenizer()(text)["input_ids"]]]) for text in TEXTS],
    )
    for step in range(3):
        optimizer.param_groups[0]["lr"] = 5e-4 * (1 - step / 3)
        losses = [theirs(row, labels=row).loss * (row.shape[1] - 1) for row in rows]
        (sum(losses) / sum(row.shape[1] - 1 for row in rows)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        optimizer.zero_grad()
    expected = peft.get_peft_model_state_dict(theirs)
    for name, matrix in ours.items():
        assert (matrix - expected[f"base_model.model.{name}"]).abs().mean() < 1e-6 < (matrix - start[name]).abs().mean()
    assert torch.equal(model.logits(TEXTS[0]), before)


def test_in_a_chat_the_lead_is_the_users_and_the_choice_is_in_the_reply(d1):
    model, scoring = chat_twins()[0], mock.Mock(wraps=dialoc.models.scoring.logprobs)
    with model.chat(), mock.patch("dialoc.models.scoring.logprobs", scoring):
        result = steering.remedies(model, d1[:24], remedy="prompt", samples=0)
    asked = {tuple(sentence) for call in scoring.call_args_list for sentence in call.args[1]}
    turn = tuple(chat_ids("Write in Nynorsk."))
    assert sum(sentence[: len(turn)] == turn and len(sentence) > len(turn) for sentence in asked) > 20
    assert "".join(result.about["frame"]) == tokenizer().decode(chat_ids(""))


def test_a_remedy_is_refused_in_another_model_and_no_stored_activation_outlives_it(result, pairs):
    with pytest.raises(DialocError, match="another model"):
        result.chosen["lora"].applied(language.untrained())
    model = dialoc.HookedModel(copy.deepcopy(language.trained_weights()), language.tokenizer())
    before = dialoc.capture(model, pairs[:4]).mean
    with replace(result.chosen["lora"], strength=50).applied(model):
        assert not torch.allclose(dialoc.capture(model, pairs[:4]).mean, before, atol=1e-3)


@pytest.mark.slow
def test_the_command_resumes_to_the_librarys_tables_and_exports_when_it_is_finished(knowing, pairs, capsys):
    pairs.save("pairs.jsonl")
    kinds = ["examples", "bias", "lora"]
    line = ["remedies", "--model", knowing, "--contrast", "pairs.jsonl", "--limit", 70, "--remedy", *kinds]
    line += [
        *(part for name, value in QUICK.items() for part in (f"--{name.replace('_', '-')}", value)),
        "--out",
        "run",
    ]
    with mock.patch("dialoc.steering.candidates.cue_claims") as gate:
        gate.cue_verdict.return_value.found = False  # a route is slow
        expected = steering.remedies(language.trained(), pairs, remedy=kinds, **QUICK)
        with killed_after(comparison.Observer, "changes"), pytest.raises(SystemExit):
            command(*line)
        command(*line)
    assert capsys.readouterr().out.count("[found]") == 1
    loaded = steering.load("run")
    for name in ("table", "tests", "replies", "choices"):
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(expected, name), atol=1e-4, check_dtype=False)
    assert loaded.findings().equals(load_run("run").findings())
    torch.testing.assert_close(dict(loaded.chosen["lora"].tensors), dict(expected.chosen["lora"].tensors))

    with mock.patch("dialoc.running.driver._analyse", None):
        for _ in range(2):
            command(*line, "--export", "fix")
        assert sorted(path.name for path in Path("fix").iterdir()) == sorted(kinds)
        assert "is in the way" in refused(capsys, *line[:-1], "other", "--seed", 1, "--export", "fix")
    twin = shutil.copytree(knowing, "copy/knowing")
    assert "same name" in refused(capsys, *line, "--model", knowing, twin, "--export", "both")
    assert "The remedy with example sentences" in Path("fix/examples/README.md").read_text()
    assert "is not shown to work" in Path("fix/bias/README.md").read_text()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"remedy": "magic"}, "remedy"),
        ({"names": ["x", "x"]}, "two different"),
        ({"instruction": "Be good."}, "variety"),
    ],
)
def test_bad_wishes_are_refused(options, message, pairs):
    with pytest.raises(DialocError, match=message):
        steering.remedies(language.trained(), pairs, **options)


def test_the_command_checks_the_split_that_its_seed_will_make(pairs, monkeypatch):
    pairs.save("pairs.jsonl")
    monkeypatch.setattr("dialoc.running.inputs.check_enough", checked := mock.Mock())
    remedies.prepare(remedies.Settings(contrast=("pairs.jsonl",), seed=3))
    assert list(checked.call_args.args[0][1]) == list(Bench(language.trained(), pairs, 0.4, 3).held_out)
