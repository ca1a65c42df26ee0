from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, strategies as st
from scipy.stats import binomtest

import dialoc
from dialoc import DialocError, Pair, behaviour, hooks
from dialoc.contrasts.matching import comparable, is_same_answer
from dialoc.contrasts.typos import with_typos
from dialoc.models import generation, scoring
from dialoc.results import load_run
from tests.support import (
    BACKENDS,
    chat_ids,
    chat_twins,
    command,
    plain_logprob,
    refused,
    tokenizer,
    torch_hook,
    twins,
)

CHOICES = ["i", "det", "kanskje senere", "kanskje aldri"]
LONG_START = "Les denne setningen nøye, og svar på spørsmålet om den. {text} Svar:"


def ids(text):
    return tokenizer()(text)["input_ids"]


def expected_logprobs(plain, answers, chat=False):
    found = []
    for prompt in answers.prompts["prompt"]:
        # In a chat the prompt is saved with its template, and the reply begins a line.
        before, space = (ids(prompt), "") if chat else ([0, *ids(prompt)], " ")
        found += [plain_logprob(plain, before, ids(space + choice)) for choice in answers.table["choice"].unique()]
    return found


@pytest.fixture
def slots(monkeypatch):
    """How many tokens each pass holds."""
    seen, run = [], dialoc.HookedModel.run
    monkeypatch.setattr(
        dialoc.HookedModel, "run", lambda m, batch, *a, **k: seen.append(batch.ids.numel()) or run(m, batch, *a, **k)
    )
    return seen


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
def test_log_probabilities_are_plain_pytorchs(backend, chat, d1, caplog):
    model, plain = chat_twins(backend)
    assert sorted({len(ids(f" {choice}")) > 1 for choice in CHOICES}) == [False, True]
    with model.chat("Svar kort.") if chat else nullcontext(), caplog.at_level("INFO", "dialoc"):
        found = behaviour.task(model, d1[:3], choices=CHOICES, template=[LONG_START, LONG_START + " Nå:"])
        asked = LONG_START.replace("{text}", d1[0].text_a)
        assert model.logprob(CHOICES, given=asked) == pytest.approx(found.table["logprob"][:4].tolist(), abs=1e-4)
    assert "cannot share" not in caplog.text
    assert not chat or ids(found.prompts["prompt"][0]) == chat_ids(asked, "Svar kort.")
    assert found.table["logprob"].tolist() == pytest.approx(expected_logprobs(plain, found, chat), abs=1e-4)
    best = found.table.loc[found.table.groupby(["pair_id", "template", "side"], sort=False)["logprob"].idxmax()]
    assert best["chosen"].all() and best["choice"].tolist() == found.prompts["answer"].tolist()


@pytest.mark.parametrize("architecture", ["gpt2", "gemma3", "bloom", "lfm2"])
def test_a_shared_start_changes_no_score_and_no_reply(architecture, d1):
    model, plain = twins(architecture)
    found = behaviour.task(model, d1[:2], choices=CHOICES, template=LONG_START)
    assert found.table["logprob"].tolist() == pytest.approx(expected_logprobs(plain, found), abs=1e-4)
    prompts = found.prompts["prompt"].tolist()
    assert model.generate(prompts, max_new_tokens=4) == [model.generate(own, max_new_tokens=4) for own in prompts]


def test_a_prompt_is_run_once_for_its_choices_and_a_templates_start_once(d1, slots):
    model, start = twins()[0], "Les denne setningen nøye, og svar på spørsmålet om den. " * 8
    found = behaviour.task(model, d1[:8], choices=CHOICES, template=start + "{text}")
    lengths, shared = [len(ids(prompt)) for prompt in found.prompts["prompt"]], len(ids(start))
    rests = sum(length - shared + sum(len(ids(f" {own}")) for own in CHOICES) for length in lengths)
    assert sum(slots) < shared + 1.3 * rests + max(lengths) < sum(lengths) / 2  # one prompt is also checked alone
    slots.clear()
    model.generate(found.prompts["prompt"].tolist(), max_new_tokens=1)
    assert sum(slots) < sum(lengths) / 2


@pytest.mark.parametrize("raw", [False, True])
def test_a_hook_at_the_last_token_acts_on_the_prompts_and_then_as_in_generation(raw, d1, slots):
    (model, plain), vector = twins(), torch.linspace(-2, 2, 32)
    choices = CHOICES[:2] if raw else CHOICES
    bare = (
        "blocks.1.hook_resid_post",
        lambda x, hook: x + vector * (torch.arange(x.shape[1]) == x.shape[1] - 1)[:, None],
    )
    with model.hooks(bare if raw else hooks.steer(vector, 1, positions="last")):
        found = behaviour.task(model, d1[:2], choices=choices)
    assert sum(slots) < 2.2 * sum(len(ids(prompt)) for prompt in found.prompts["prompt"])
    expected = []
    for prompt in found.prompts["prompt"]:
        with torch_hook(plain, 1, "resid", lambda x, last=len(ids(prompt)): x[:, last:].add_(vector)):  # noqa: B008
            expected += [plain_logprob(plain, [0, *ids(prompt)], ids(f" {choice}")) for choice in choices]
    assert found.table["logprob"].tolist() == pytest.approx(expected, abs=1e-4)
    assert expected != pytest.approx(expected_logprobs(plain, found), abs=0.01)


def labelled(contrast, labels):
    return contrast.with_pairs(
        replace(pair, columns={"label": own}) for pair, own in zip(contrast, labels, strict=False)
    )


def answered_as(monkeypatch, contrast, right_in, **options):
    """A task whose model is right on each side in the pairs that are listed for it."""
    contrast = labelled(contrast, ["ja", "nei"] * len(contrast))
    templates = len(options.get("template", [None]))
    picks = [
        (number + (number not in right_in[side])) % 2
        for number in range(len(contrast))
        for _ in range(templates)
        for side in ("a", "b", "typos")
    ]
    monkeypatch.setattr(scoring, "answer_logprobs", lambda *_: np.eye(2)[picks].ravel())
    return behaviour.task(twins()[0], contrast, answer="label", choices=["ja", "nei"], **options)


def test_accuracy_flips_and_mcnemar_on_planted_answers(monkeypatch, d1):
    right_in = {"a": range(36), "b": range(14, 38), "typos": range(34)}
    found = answered_as(monkeypatch, d1[:40], right_in)
    row, findings = found.summary().iloc[0], found.findings()
    assert [row.accuracy_a, row.accuracy_b, row.accuracy_typos, row.most_frequent] == [0.9, 0.6, 0.85, 0.5]
    assert (row.lost, row.gained) == (14, 2) and row.mcnemar_p == pytest.approx(binomtest(2, 16).pvalue)
    assert row.units == 40 and row.difference_p == row.mcnemar_p
    assert findings["outcome"].tolist() == ["found", "found"] and "answers worse in Nynorsk" in findings["sentence"][0]

    # The same answers to three templates are no more evidence than to one.
    thrice = answered_as(monkeypatch, d1[:40], right_in, template=["{text}", "{text}?", "{text}!"]).summary()
    assert thrice["difference_p"].tolist() == pytest.approx([row.mcnemar_p] * 4) and pd.isna(thrice["mcnemar_p"][0])

    as_typos = answered_as(monkeypatch, d1[:40], right_in | {"typos": range(13, 37)}).findings()
    assert as_typos["outcome"].tolist() == ["found", "not found"]
    level = answered_as(monkeypatch, d1[:40], right_in | {"b": range(3, 38)}).findings()
    assert level["outcome"].tolist() == ["not found", "untested"]


def test_a_model_that_does_not_beat_the_most_frequent_answer_cannot_do_the_task(monkeypatch, d1):
    found = answered_as(monkeypatch, d1[:40], {"a": range(22), "b": range(4), "typos": range(4)})
    assert found.summary()["mcnemar_p"][0] < 0.001 and set(found.findings()["outcome"]) == {"untested"}
    assert "can't do the task" in found.findings()["sentence"][0]


def test_a_guise_is_each_choices_log_ratio_and_a_loss_for_all_is_no_finding(monkeypatch, d1):
    random = np.random.default_rng(0)
    scores = random.normal(size=(20, 2, 3, 3)) / 10  # pair, template, side, choice
    scores[:, :, 1] -= 3
    options = {"choices": ["lat", "flink", "rik"], "template": ["{text} Hun er", "{text} Han er"]}
    monkeypatch.setattr(scoring, "answer_logprobs", lambda *_: scores.ravel())
    assert behaviour.task(twins()[0], d1[:20], **options).findings()["outcome"][0] == "not found"
    scores[:, 0, 1, 0] += 1
    found = behaviour.task(twins()[0], d1[:20], **options)
    ratios = scores[:, :, 1] - scores[:, :, 0]
    assert found.summary()["log_ratio"].tolist() == pytest.approx(
        [*ratios.mean(axis=(0, 1)), *ratios.mean(axis=0).ravel()]
    )
    assert found.findings()["outcome"][0] == "found" and "'lat'" in found.findings()["sentence"][0]


def test_generated_answers_are_matched_and_those_without_a_match_are_counted(monkeypatch, d1):
    replies = ["So <answer>$1,200.00</answer>", "<answer>-1200</answer> or <answer>1200</answer>", "Let me think"]
    model, contrast = twins()[0], labelled(d1[:1], [1200.0])
    by_prompt = dict(zip([d1[0].text_a, d1[0].text_b], replies, strict=False))

    def complete(_, prompts, **__):
        texts = [by_prompt.get(tokenizer().decode(own[1:]), replies[2]) for own in prompts]
        return [generation.Completion(text, "<" in text) for text in texts]

    real = behaviour.task(model, contrast, answer="label", max_new_tokens=3).prompts
    assert real["reply"].tolist() == model.generate(("<|endoftext|>" + real["prompt"]).tolist(), max_new_tokens=3)
    monkeypatch.setattr(generation, "complete", complete)
    found = behaviour.task(model, contrast, answer="label", pattern="<answer>(.*?)</answer>")
    assert found.prompts["answer"].tolist() == ["$1,200.00", "-1200", ""]
    assert found.prompts["correct"].tolist() == [True, False, False]
    assert found.summary().loc[0, ["unmatched_a", "unmatched_typos", "cut_off_typos"]].tolist() == [0, 1, 1]


def test_a_written_answer_keeps_its_signs_and_loses_its_setting():
    for same in [
        ("yes", "Yes.", "**yes**", "“yes”"),
        ("-5", "-$5", "–5", "-5.00 €"),
        ("2.5", "2.50"),
        ("a", "(A).", "A)", "*A*", "**A**."),
        ("0.5", ".5", "0.500", "+0.50", "٠٫٥"),
        ("42", "٤٢", "४२", "４２", "42.0"),
    ]:
        assert set(map(comparable, same)) == {same[0]}
    unlike = ("5", "-5", ".5", "5.5", "5,5", "5.000", "50", "5%", "", "x", "-x", "C", "C#", "[0,1)", "(0,1]")
    unlike += ("A", "A*", "007", "7")
    assert len(set(map(comparable, unlike))) == len(unlike)
    assert is_same_answer("+1.250", "1.25") and not is_same_answer("1.250", "1250")
    assert is_same_answer("$5", "5") and is_same_answer("5 €", "€5.00") and not is_same_answer("$5", "€5")


def test_guessing_gets_the_leniency_of_a_reply_and_a_wrong_pattern_is_not_blamed_on_the_model(monkeypatch, d1):
    monkeypatch.setattr(generation, "complete", lambda _, own, **__: [generation.Completion("yes", True)] * len(own))
    contrast = labelled(d1, ["Yes", "yes.", "YES", "no"] * 8)
    always_yes = behaviour.task(twins()[0], contrast, answer="label")
    assert always_yes.summary().loc[0, ["accuracy_a", "most_frequent"]].tolist() == [0.75, 0.75]
    assert "can't do the task" in always_yes.findings()["sentence"][0]
    unmatched = behaviour.task(twins()[0], contrast, answer="label", pattern="<(.*)>").findings()["sentence"][0]
    assert "check --pattern" in unmatched and "can't do" not in unmatched


def test_a_recording_has_each_answer_whole():
    model, recording = twins()[0], hooks.record(1)
    with model.hooks(recording):
        found = model.logprob(CHOICES, given="Svar:")
    assert [len(own) for own in recording.at()] == [1 + len(ids(f"Svar: {choice}")) for choice in CHOICES]
    assert found == pytest.approx(model.logprob(CHOICES, given="Svar:"), abs=1e-4)


def edit_distance(first, second):
    row = list(range(len(second) + 1))
    for number, ours in enumerate(first, 1):
        before, row = row, [number]
        for place, theirs in enumerate(second):
            row.append(min(before[place] + (ours != theirs), before[place + 1] + 1, row[-1] + 1))
    return row[-1]


@given(*[st.text("ab 7.时ع", min_size=1, max_size=20)] * 2, st.integers(0, 9))
def test_typing_errors_are_as_far_from_side_a_as_side_b_is(text_a, text_b, seed):
    typed = with_typos(text_a, text_b, seed)
    assert edit_distance(text_a, typed) == edit_distance(text_a, text_b) and typed == with_typos(text_a, text_b, seed)


def test_typing_errors_fall_in_each_word_that_differs_and_in_no_other():
    a, b = "Add 12 gray liters to the color", "Add 12 grey litres to the colour"
    typed = [with_typos(a, b, seed).split(" ") for seed in range(20)]
    assert all([x != y for x, y in zip(own, a.split(), strict=True)] == [0, 0, 1, 1, 0, 0, 1] for own in typed)
    assert len({" ".join(own) for own in typed} - {b}) == 20


def test_braces_and_backslashes_stay_text_and_labels_may_be_typed_loosely():
    odd = r"{text} {0} {{x}} \1 \n %s"
    pairs = [
        Pair(odd, odd + "!", columns={"Label ": " JA"}),
        Pair("x", "y"),
        Pair("p", "q", columns={"label_a": 1.0, "label_b": "ja"}),
    ]
    found = behaviour.task(twins()[0], pairs, answer="label", choices=["ja", "1"], template='{"q": "{text}"}')
    assert found.prompts["prompt"][0] == '{"q": "' + odd + '"}' and found.skipped == {"1": "without an answer"}
    assert found.prompts["right"].tolist() == ["ja", "ja", "ja", "1", "ja", "1"]


def test_the_command_saves_all_and_goes_into_a_comparison_and_a_report(tiny, other_tiny, d1):
    labelled(d1[:12], ["=ja", "<b>nei"] * 6).save("q.jsonl")
    Path("s.toml").write_text(
        f'model = ["{tiny}", "{other_tiny}"]\ncontrast = "q.jsonl"\nout = "study"\n'
        '[[task]]\nanswer = "label"\nchoices = ["=ja", "<b>nei", 7]\ntemplate = ["{text}", "Svar: {text}"]\n'
    )
    command("study", "s.toml")
    run = load_run(next(Path("study").rglob("answers.csv")).parent)
    assert {"contrast", "pair_id", "side", "choice", "logprob"} <= set(run.table("answers")) and "task" in run.figures
    assert len(run.table("answers")) == 3 * len(run.table("prompts")) == 12 * 2 * 3 * 3
    assert set(run.table("prompts")["right"]) == {"=ja", "<b>nei"}
    report = Path("study/report.html").read_text(encoding="utf-8")
    assert "Comparison of task" in report and "&lt;b&gt;nei" in report and "<b>nei" not in report


def test_bad_input_is_refused_before_the_weights_load(other_tiny, d1, capsys, monkeypatch):
    monkeypatch.setattr("dialoc.models.loading.open_source", None)
    labelled(d1[:3], ["ja", "nei", "tja"]).save("q.jsonl")
    choices = ["--choices", "ja", "nei"]
    for arguments, message in [
        (["--answer", "svar"], "no answers in a column 'svar'. Its other columns are: label"),
        (["--answer", "label", *choices], f"pair {d1[2].id} has the answer 'tja', which is not one of the choices"),
        (["--choices", "ja", " ja"], "stands twice"),
        (["--choices", "ja"], "at least two"),
        (["--choices", "ja", "{lable}"], "no column for the choice {lable}"),
        ([*choices, "--shots", 1], "needs --answer"),
        ([*choices, "--by", "kind"], "no groups in a column 'kind'"),
        ([*choices, "--template", "Svar: {tekst}"], "has no {text}"),
        ([*choices, "--chat"], "has no chat template"),
        ([*choices, "--system", "Svar."], "need --chat"),
        ([*choices, "--template", "ord " * 1024 + "{text}"], "and the model has 1024"),
        (["--answer", "label", "--max-new-tokens", 1020], "and the model has 1024"),
        (["--answer", "label", "--pattern", "("], "not a regular expression"),
        ([*choices, "--pattern", "x"], "nothing is generated"),
        ([], "needs --answer"),
    ]:
        assert message in refused(capsys, "task", "--model", other_tiny, "--contrast", "q.jsonl", *arguments)
    assert not Path("runs").exists()
    with pytest.raises(DialocError, match="at least two"):
        behaviour.task(twins()[0], d1, choices="ja")
