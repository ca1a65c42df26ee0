import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sacrebleu
import transformers
from hypothesis import given, strategies as st
from tokenizers import Tokenizer, models, normalizers

import dialoc
from dialoc import Corpus, stats
from dialoc.decoupling import Task, evaluate
from dialoc.decoupling.chrf import corpus_chrf, sentence_statistics
from dialoc.decoupling.comet import comet_scores
from dialoc.decoupling.score_claims import gain_in_words
from dialoc.decoupling.significance import compare_systems
from dialoc.inference import Units
from dialoc.results import load_run
from tests.support import chat_tokenizer, command, data, refused, tokenizer

texts = st.text(st.sampled_from("abå .,"), max_size=14)


@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=5))
def test_chrf_equals_sacrebleus(rows):
    outputs, references = zip(*rows, strict=True)
    expected = sacrebleu.corpus_chrf(outputs, [references], word_order=2).score
    assert corpus_chrf(sentence_statistics(outputs, references).sum(axis=0)) == pytest.approx(expected)


def test_copying_finnish_into_kven_scores_as_sacrebleu_says_and_is_not_kven():
    task = Task.of(dialoc.load_corpus("finnish-kven", path=data("tatoeba")))
    row = evaluate(None, task).scores.iloc[0]
    assert row["chrf"] == pytest.approx(
        sacrebleu.corpus_chrf(task.test.columns["fin"], [task.test.columns["fkv"]], word_order=2).score
    )
    assert row["low"] < row["chrf"] < row["high"] and row["target_rate"] < 0.25 < 0.75 < row["reference_rate"]


def task_of(*columns):
    return Task.of(Corpus("x", {name: [f"{name} {row}" for row in range(40)] for name in columns}))


def test_the_papers_directions_and_prompts():
    german, czech, arabic = task_of("nds", "deu"), task_of("ces", "slk", "eng"), task_of("MSA", "CAI", "eng")
    assert german.routes == [("deu", "nds"), ("nds", "deu")] and czech.routes == [("eng", "ces"), ("eng", "slk")]
    assert german.prompt(("deu", "nds"), "Ja.") == (
        "Translate the following sentence from Standard German to Low German:\nStandard German: Ja.\nLow German:"
    )
    assert [arabic.prompt(route, "x") for route in arabic.routes[:3]] == [
        "Rewrite the following MSA sentence to the dialect of Cairo:\nMSA: x\nCairo:",
        "Rewrite the following Cairo sentence to MSA:\nCairo: x\nMSA:",
        "Rewrite the following MSA sentence to English:\nMSA: x\nEnglish:",
    ]
    assert [len(part) for part in (german.train, german.validation, german.test)] == [23, 2, 15]


BRACKETS = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def test_a_chat_model_gets_its_template_unless_told_not_to():
    chat, task = chat_tokenizer(BRACKETS), task_of("deu", "nds")
    example = task.examples(task.train, chat)[0]
    assert chat.decode(example.prompt).endswith("Low German:<|endoftext|>[assistant]")
    assert chat.decode(example.answer) == task.train.columns["nds"][0] + "<|endoftext|>"
    assert replace(task, chat=False).examples(task.train, chat) == task.examples(task.train, tokenizer())
    for own in (chat, tokenizer()):
        example = task.examples(task.train, own)[0]
        spans = [
            [(example.prompt + example.answer)[n] for n in example.span(name)] for name in ("source", "translation")
        ]
        assert [text.strip() for text in own.batch_decode(spans)] == [task.train.columns[n][0] for n in ("deu", "nds")]


def test_a_template_with_todays_date_gives_a_fixed_prompt():
    dated, task = chat_tokenizer("Today is {{ strftime_now('%d %B %Y') }}." + BRACKETS), task_of("deu", "nds")
    assert dated.decode(task.examples(task.train, dated)[0].prompt).startswith("Today is 01 January 2026.")


@pytest.mark.parametrize("before_reply", ["\\n", " "])
def test_a_reply_has_the_tokens_that_it_has_in_the_conversation(before_reply):
    """Alone, SentencePiece would put a space before it."""
    vocabulary = ["</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces = Tokenizer(models.BPE({piece: n for n, piece in enumerate(vocabulary)}, [], byte_fallback=True))
    pieces.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    own, task = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="</s>"), task_of("deu", "nds")
    own.chat_template = (
        "[INST] {{ messages[0].content }} [/INST]"
        f"{{% if messages[1] %}}{{{{ '{before_reply}' + messages[1].content }}}}</s>{{% endif %}}"
    )
    example, (source, target) = task.examples(task.train, own)[0], (task.train.columns[n][0] for n in ("deu", "nds"))
    turns = [{"role": "user", "content": task.prompt(task.routes[0], source)}, {"role": "assistant", "content": target}]
    assert example.prompt + example.answer == own.apply_chat_template(turns)["input_ids"]


@pytest.mark.usefixtures("brief_outputs")
def test_no_chat_is_recorded_and_goes_with_the_checkpoint(tiny):
    shutil.copytree(tiny, "chat")
    chat_tokenizer().save_pretrained("chat")
    split = ["--train-pairs", 6, "--test-pairs", 1, "--comet", "off"]
    flags = ["--arms", "baseline", "--seeds", 0, "--max-steps", 1, "--track-sentences", 0]
    command("decoupling", "--model", "chat", *split, *flags, "--no-chat", "--out", "run")
    assert load_run("run").record["training"] == {"precision": "float32", "packed": True}
    for name, model in {"before": "chat", "after": "run/baseline/seed-0/model"}.items():
        command("evaluate", "--model", model, *split, "--out", name)
    assert [load_run(name).record["chat_template"] for name in ("run", "before", "after")] == [False, True, False]


def test_holm():
    assert stats.holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


@pytest.mark.parametrize(
    ("online", "random", "expected"),
    [
        ([0.7] * 3, [0.5] * 3, "gains over both"),
        ([0.7] * 3, [0.7] * 3, "not above a random direction"),
        ([0.3] * 3, [0.5] * 3, "worse"),
        ([0.5] * 3, [0.5] * 3, "within noise"),
        ([0.95, 0.4, 0.4], [0.5] * 3, "within noise"),  # one lucky seed, which sentences alone would call a gain
        ([0.95, 0.6, 0.55], [0.5] * 3, "within noise"),  # three of one sign, which a bootstrap alone would trust
        ([0.7], [0.5], "one seed"),
    ],
)
def test_the_verdict_on_planted_systems(online, random, expected, d1):
    generator, frames = np.random.default_rng(0), []
    for system, qualities in {"online": online, "random": random, "baseline": [0.5] * len(online)}.items():
        for seed, quality in enumerate(qualities):
            outputs = [" ".join(w for w in text.split() if generator.random() < quality) for text in d1.texts_b]
            frames.append(
                pd.DataFrame({"output": outputs, "reference": d1.texts_b}).assign(
                    system=system, seed=seed, source="a", target="b"
                )
            )
    tests = compare_systems(
        pd.concat(frames), [("online", "baseline"), ("online", "random")], Units(range(200)).weights()
    )
    found, words = gain_in_words(tests, acted=True)
    assert expected in words and bool(found) == words.startswith("gains")
    assert gain_in_words(tests, acted=False) == (None, "is untested, since its penalty is not shown to act")


@pytest.fixture
def stand_in_comet():
    """A program with comet-score's flags and output, which scores a line by its length."""
    path = Path("comet-score").resolve()
    path.write_text(f"""#!{sys.executable}
import json, sys
value = lambda flag: sys.argv[sys.argv.index(flag) + 1]
rows = zip(*(open(value(flag), encoding="utf-8").read().split("\\n")[:-1] for flag in ("-s", "-t", "-r")), strict=True)
json.dump({{value("-t"): [{{"COMET": len(mt) / 100}} for _, mt, _ in rows]}}, open(value("--to_json"), "w"))
""")
    path.chmod(0o755)
    return path


@pytest.mark.comet
@pytest.mark.skipif(not shutil.which("comet-score"), reason="needs COMET and its weights")
def test_real_comet_prefers_the_reference():
    good, bad = comet_scores("comet-score", ["Jeg vet."] * 2, ["I know.", "Bananas fly."], ["I know."] * 2)
    assert good > bad


@pytest.mark.usefixtures("brief_outputs")
def test_a_sweep_end_to_end_and_its_models_in_other_commands(tiny, d1, stand_in_comet, capsys):
    columns = {"nob": d1.texts_a, "nno": d1.texts_b, "other": dialoc.load_contrast("d3").texts_b}
    table = pd.DataFrame(columns)[:30].map(lambda text: " ".join(text.split()[:4]))  # short, to generate less
    table.loc[3, "nno"] = "ord " * 300
    table.to_csv("three.csv", index=False)
    split = ["--corpus", "three.csv", "--test-pairs", 4, "--max-tokens", 300]
    sweep = [
        "--arms",
        "baseline",
        "online",
        "--seeds",
        0,
        "--penalty-weight",
        0.1,
        1,
        "--max-steps",
        2,
        "--protocol",
        "paper",
    ]
    command(
        "decoupling", "--model", tiny, *split, *sweep, "--track-sentences", 5, "--comet", stand_in_comet, "--out", "run"
    )
    run, printed = load_run("run"), capsys.readouterr()
    scores = run.table("scores")
    assert list(scores)[:7] == ["arm", "seed", "penalty_weight", "refresh_every", "source", "target", "chrf"]
    assert list(scores["system"].unique()) == ["copy", "untuned", "baseline", "online-lambda0.1", "online-lambda1"]
    assert (
        "untested against copying the source: among the test pairs" in printed.out
        and "over 300 tokens" in printed.err
        and "nw:2" in run.record["chrf_signature"]
    )
    assert scores["comet"][0] == pytest.approx(run.table("outputs")["text"][:4].str.len().mean())
    assert run.table("tracking").query("variety != 'nob'")["angle"].notna().all()
    assert set(run.table("correlations")["variety"]) == set(run.table("tracking")["variety"]) - {"nob"}
    assert {"gains.png", "codelength.png", "angles.png", "distances.png", "doses.png"} < set(run.record["files"])
    command("evaluate", "--model", "run/online-lambda1/seed-0/model", *split, "--comet", "off", "--out", "alone")
    assert load_run("alone").table("scores")["chrf"][4:].tolist() == scores["chrf"][-4:].tolist()
    leaky = ["evaluate", "--model", "run/baseline/seed-0/model", *split, "--seed", 1]
    assert "was trained on" in refused(capsys, *leaky)
    command("patching", "--model", "run/baseline/seed-0/model", "--limit", 2)


def test_bad_input(tiny, capsys):
    for flags, message in [
        (["--dominant", "nynorks"], "Unknown variety"),
        (["--limit", 3], "too small to split"),
        (["--max-tokens", 5], "over 5 tokens"),
        (["--points", "blocks.0.hook_resid_pots"], "Did you mean"),
        (["--corpus", "germann"], "Did you mean 'german'"),
        (["--penalty-share", 0.1, 0], "--penalty-share) must be above 0"),
        (["--penalty-share", "nan"], "--penalty-share) must be above 0"),
        (["--penalty-share", "inf"], "must be finite"),
        (["--penalty-share", 0.1, "--penalty-weight", 1e-4], "not both"),
        (["--comet", shutil.which("false")], "setuptools<82"),
    ]:
        assert message in refused(capsys, "decoupling", "--model", tiny, *flags)
    assert not list(Path("runs").rglob("*.json"))  # each was refused before any training
