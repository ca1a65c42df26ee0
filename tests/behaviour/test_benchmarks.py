"""Tasks as benchmarks define them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from placebos import language

import dialoc
from dialoc import Contrast, DialocError, Pair, behaviour, patching
from dialoc.models import scoring
from dialoc.results import load_run
from dialoc.running import guided
from dialoc.running.study_file import read_study
from tests.support import command, plain_logits, plain_logprob, refused, tokenizer, twins

FILES = Path(__file__).parents[1] / "contrasts/files"
CHOICES = ["{choice1}", "{choice2}"]


def ids(text):
    return tokenizer()(text)["input_ids"]


def with_columns(contrast, **columns):
    rows = pd.DataFrame(columns).to_dict("records")
    return contrast.with_pairs(replace(pair, columns=row) for pair, row in zip(contrast, rows, strict=False))


@pytest.mark.parametrize("shots_in", ["same", "a"])
@pytest.mark.parametrize("shots", [0, 1])
def test_each_sides_own_cells_and_shots_are_scored_as_in_plain_passes(shots, shots_in):
    (model, plain), rows = twins(), pd.read_csv(FILES / "row_choices.csv")
    options = {
        "shots": shots,
        "shots_in": shots_in,
        "normalise_length": True,
        "template": r"{text}\n{choice2}? \{label}",
    }
    found = behaviour.task(
        model, dialoc.load_contrast(FILES / "row_choices.csv"), answer="label", choices=CHOICES, **options
    )
    shown = [int(pair_id) for pair_id in found.skipped]
    assert len(shown) == shots and set(found.table["pair_id"]) == {str(n) for n in range(3) if n not in shown}

    def prompt(row, side):
        return f"{rows[f'text_{side}'][row]}\n{rows[f'choice2_{side}'][row]}? {{label}}"

    for (pair_id, side), scored in found.table.query("side != 'typos'").groupby(["pair_id", "side"]):
        row, of_shots = int(pair_id), side if shots_in == "same" else "a"
        before = "".join(f"{prompt(n, of_shots)} {rows[f'choice{rows.label[n]}_{of_shots}'][n]}\n\n" for n in shown)
        texts = [rows[f"choice{number}_{side}"][row] for number in (1, 2)]
        expected = [plain_logprob(plain, [0, *ids(before + prompt(row, side))], ids(f" {text}")) for text in texts]
        assert scored["choice"].tolist() == texts and scored["logprob"].tolist() == pytest.approx(expected, abs=1e-3)
        pick = np.argmax(np.divide(expected, list(map(len, texts))))
        (asked,) = found.prompts.query(f"pair_id == '{pair_id}' and side == '{side}'").itertuples()
        assert (asked.answer, asked.correct) == (texts[pick], pick + 1 == rows.label[row])
    mistyped = found.table.query("side == 'typos' and option == '{choice1}'")["choice"]
    assert not set(mistyped) & {*rows["choice1_a"], *rows["choice1_b"]}


@pytest.mark.parametrize(
    "labels, base, right",
    [
        ([0, 1, 0], None, "xyx"),
        (["1.0", "2.0", "٢"], None, "xyy"),
        (["y", "X", "x"], None, "yxx"),
        ([1, 1, 1], 0, "yyy"),
        ([1, 1, 1], None, "--label-base"),
        ([0, 1, 2], None, "--label-base"),
        ([0, 0, 2], None, "has the answer '2'"),
        ([0, 1, 1], 1, "has the answer '0'"),
        ([0, 1, "#DIV/0!"], None, "a spreadsheet's error"),
    ],
)
def test_a_label_is_a_choices_text_or_its_index_where_only_one_reading_fits(labels, base, right, d1):
    def ask():
        pairs = with_columns(d1, label=labels)
        return behaviour.task(twins()[0], pairs, answer="label", choices=["x", "y"], label_base=base).prompts

    if len(right) == 3:
        assert "".join(ask().query("side == 'b'")["right"]) == right
    else:
        with pytest.raises(DialocError, match=right):
            ask()


def test_a_stray_label_does_not_shift_the_others(d1):
    with pytest.raises(DialocError, match="not all among the choices"):
        behaviour.task(twins()[0], with_columns(d1, label=[1, 1, 2, 2, 0]), answer="label", choices=["1", "2", "3"])


def test_sides_that_are_not_asked_alike_are_not_compared(d1):
    pairs = with_columns(d1, q_a=["Ja?"] * 2, q_b=["Jau?", ""])
    with pytest.raises(DialocError, match="the same choices"):
        behaviour.task(twins()[0], pairs, choices=["{q}", "nei"])
    found = behaviour.task(twins()[0], pairs, choices=["ja", "nei"], template="{text} {q}")
    assert found.skipped == {pairs[1].id: "with a cell that is empty on one side"}


def test_one_row_with_two_answers_does_not_hide_a_side_that_knows_the_task(monkeypatch, d1):
    pairs = with_columns(d1, answer_a=["ja", "nei"] * 15, answer_b=["nei"] * 2 + ["ja", "nei"] * 14)
    right = {(pair.text_a, pair.columns["answer_a"]) for pair in pairs}

    def answering(_, answered, label):
        return np.array([float(tuple(tokenizer().decode(ids[1:]).rsplit(" ", 1)) in right) for ids, _ in answered])

    monkeypatch.setattr(scoring, "answer_logprobs", answering)
    assert behaviour.task(twins()[0], pairs, answer="answer", choices=["ja", "nei"]).findings()["outcome"][0] == "found"


def test_the_one_command_merges_equal_labels_and_asks_about_unused_choices(d1):
    assert guided._choices_in(with_columns(d1, label=["Yes", "yes", "no", ".5", "0.50"]), "label") == [
        "0.50",
        "no",
        "yes",
    ]
    with pytest.raises(DialocError, match="mc_answer1, mc_answer2"):
        guided._choices_in(with_columns(d1, label=[1, 2], mc_answer1="x", mc_answer2="y"), "label")


def test_the_whole_file_settles_what_the_first_rows_leave_open(tiny, d1):
    with_columns(d1, label=[1, 1, 2]).save("q.jsonl")
    line = ["--contrast", "q.jsonl", "--answer", "label", "--choices", "x", "y", "--limit", 2]
    command("task", "--model", tiny, *line, "--out", "run")
    assert set(load_run("run").table("prompts")["right"]) == {"x"}


def test_rows_may_have_fewer_choices_but_not_one_twice(d1):
    columns = {"choice1": ["ja", "ja", "ja"], "choice2": ["nei", "", "ja"], "choice3": ["tja", "tja", "tja"]}
    found = behaviour.task(twins()[0], with_columns(d1, **columns), choices=[*CHOICES, "{choice3}"])
    assert found.table.query("side == 'a'")["choice"].tolist() == ["ja", "nei", "tja", "ja", "tja"]
    assert (
        list(found.skipped.values()) == ["with a choice twice, or only one"]
        and found.summary()["relative"].notna().all()
    )


def test_a_choice_that_begins_another_is_scored_with_its_end(d1):
    model, plain = twins()
    choices, prompt = ["1", "10", "2", "2 i"], [0, *ids(d1[0].text_a)]
    pieces = [tokenizer().decode([token]) for token in range(len(tokenizer()))]
    ends = [token for token, piece in enumerate(pieces) if not (piece[:1].isalnum() or piece[:1] == "\ufffd")]
    expected = []
    for choice in choices:
        after = plain_logits(plain, prompt + ids(f" {choice}"))[-1].softmax(-1)
        ending = after[ends].sum() - (after[ids(" i")].sum() if choice == "2" else 0)
        expected.append(plain_logprob(plain, prompt, ids(f" {choice}")) + float(ending.log()))
    found = behaviour.task(model, d1[:1], choices=choices).table.query("side == 'a'")
    assert found["logprob"].tolist() == pytest.approx(expected, abs=0.01) and len(ids(" i")) == 1


@pytest.mark.parametrize("knows", [True, False])
def test_with_an_answer_for_each_side_a_guess_is_one_answer_for_both(knows, monkeypatch, d1):
    def answering(_, answered, label):
        texts = [tokenizer().decode(tokens[1:]).rsplit(" ", 1) for tokens, _ in answered]
        return np.array([float((word == "south") == (prompt in d1.texts_b or not knows)) for prompt, word in texts])

    monkeypatch.setattr(scoring, "answer_logprobs", answering)
    pairs = with_columns(d1, answer_a=["north"] * 30, answer_b="south")
    found = behaviour.task(twins()[0], pairs, answer="answer", choices=["north", "south"])
    assert found.summary()["most_frequent"][0] == 0.5 and ("can't do" not in found.findings()["sentence"][0]) == knows


@pytest.mark.parametrize("answer", ["label", None])
def test_typing_errors_that_outgrow_the_context_are_skipped_and_counted(answer, d1, monkeypatch):
    model, long = twins("gpt2")[0], Pair("det er " * 280 + "bra", "i og " * 280 + "godt", "long")
    monkeypatch.setattr("dialoc.behaviour.prompts.with_typos", lambda a, b, seed: a + "q" * 500 * (a == long.text_a))
    pairs = with_columns(Contrast("x", [long, *d1[:12]]), label=["ja", "nei"] * 6)
    found = behaviour.task(model, pairs, answer=answer, choices=["ja", "nei"], max_tokens=900)
    assert found.prompts.query("pair_id == 'long'")["side"].tolist() == ["a", "b"]
    assert found.summary()["from_typos"].notna().all() and "In 1 pairs they outgrow" in found.findings()["sentence"][1]


def test_patching_on_answers_fills_each_sides_cells_also_in_reverse(d1):
    hinted = with_columns(d1, hint_a=["Ja.", ""], hint_b=["Nei.", "Tja."], other="x")
    by_hand = [(f"{p.columns['hint_a']}{p.text_a}", f"{p.columns['hint_b']}{p.text_b}") for p in hinted]
    for reverse in (False, True):
        options = {"answers": ["det", "i"], "reverse": reverse}
        ours = patching.answer_sweep(twins()[0], hinted, template="{hint}{text}", **options).to_frame()
        theirs = patching.answer_sweep(twins()[0], by_hand, **options).to_frame()
        torch.testing.assert_close(*(torch.tensor(each["m_patched"].to_numpy()) for each in (ours, theirs)))


def test_an_older_study_keeps_its_braces_as_text():
    Path("s.toml").write_text('[task]\ncontrast = "d1"\ntemplate = "{text} {label}"\nchoices = ["{a}", "b"]\n')
    (entry,) = read_study(Path("s.toml"), {}).entries
    assert (entry.settings.template, entry.settings.choices) == ((r"{text} \{label}",), (r"\{a}", "b"))


@pytest.fixture
def only_the_task(monkeypatch):
    study_for, others = guided.study_for, {"gap", "replies", "probes", "patching", "circuit", "route", "steering"}
    monkeypatch.setattr(
        guided, "study_for", lambda *given: {k: v for k, v in study_for(*given).items() if k not in others}
    )


@pytest.mark.usefixtures("only_the_task")
def test_two_published_files_become_a_report_in_two_commands(tiny, capsys):
    command("contrasts", "import", FILES / "causes_id.jsonl", FILES / "causes_jakarta.jsonl", "--out", "copa.jsonl")
    command("study", "--contrast", "copa.jsonl", "--model", tiny, "--template", "{text} The {question}:", "--out", "s")
    prompts = load_run(next(Path("s").rglob("prompts.csv")).parent).table("prompts").query("side == 'b'")
    assert prompts[["prompt", "right"]].iloc[1].tolist() == ["Gue nggak sempet sarapan. The effect:", "Gue laper."]
    assert "Gue laper." in Path("s/report.html").read_text(encoding="utf-8")
    refused(capsys, "study", "--contrast", "copa.jsonl", "--model", tiny, "--template", "{text}" + " ord" * 3000)
    page = Path("runs/copa/report.html").read_text(encoding="utf-8")
    assert "--max-tokens" not in page and "max_tokens" in page


@pytest.mark.usefixtures("only_the_task")
def test_the_one_command_takes_ratings_from_1_to_10(tiny):
    pairs = language.varieties(np.random.default_rng(0), 20)
    pd.DataFrame({"text_a": pairs.texts_a, "text_b": pairs.texts_b, "label": np.arange(20.0) % 10 + 1}).to_csv("r.csv")
    command("study", "--contrast", "r.csv", "--model", tiny, "--out", "s")
    answers = load_run(next(Path("s").rglob("answers.csv")).parent).table("answers")
    assert answers["choice"].unique().tolist() == [str(number) for number in range(1, 11)]
