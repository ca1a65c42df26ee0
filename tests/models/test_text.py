"""A user's text reaches the model as it is, after the right start, on each kind of tokenizer."""

import copy
import math
from pathlib import Path

import pytest
import stand_ins
import transformers
from hypothesis import given, settings, strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import dialoc
from dialoc import DialocError, behaviour, patching
from dialoc.contrasts.templates import escaped, filled, filled_choice
from dialoc.decoupling import Task
from dialoc.models import sampling, tokens
from dialoc.models.encoders import ChatEncoder, Encoder
from dialoc.results import load_run
from tests.support import command, downloaded, plain_logprob, plain_model, tokenizer, twins

PIECES = ["<unk>", "<s>", "</s>", "▁", "\n", *"ABab:(.nswer", "(A", "▁A", "▁("]


def sentencepiece(style="normaliser", unknown="<unk>"):
    pieces = Tokenizer(
        models.BPE({piece: n for n, piece in enumerate(PIECES)}, [("(", "A"), ("▁", "A")], unk_token=unknown)
    )
    if style == "normaliser":
        pieces.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        pieces.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    pieces.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, unk_token=unknown, eos_token="</s>")


def test_plain_text_follows_the_document_separator_and_a_bos_that_is_added_stays():
    real = downloaded("smollm2-135m").tokenizer()
    assert real.bos_token == "<|im_start|>" and stand_ins.qwen_tokenizer(False).eos_token == "<|im_end|>"
    for each, start in [(real, "<|endoftext|>"), (stand_ins.qwen_tokenizer(False), "<|endoftext|>")]:
        for ids in (Encoder(each).scored("Hei")[0], Encoder(each).answered("Hei", "du")[0]):
            assert each.convert_ids_to_tokens(ids[0]) == start
    gemma = stand_ins.gemma_tokenizer()
    assert Encoder(gemma).scored("Hei") == (gemma("Hei")["input_ids"], 1) and gemma("Hei")["input_ids"][0] == 2


@pytest.mark.parametrize(
    ("bos", "eos", "others", "start"),
    [
        (None, "<|im_end|>", ["<|end_of_text|>", "<|begin_of_text|>"], "<|begin_of_text|>"),  # SmolLM3
        ("<s>", "<|endoftext|>", [], "<s>"),  # Phi-3
        (None, "<|im_end|>", [], "<|im_end|>"),
    ],
)
def test_a_token_that_begins_a_document_goes_before_one_that_ends_it(bos, eos, others, start):
    pieces = sentencepiece()
    pieces.add_special_tokens(
        {"eos_token": eos, "additional_special_tokens": others} | ({"bos_token": bos} if bos else {})
    )
    assert pieces.convert_ids_to_tokens(tokens.start_tokens(pieces)) == [start]


@pytest.mark.parametrize("style", ["normaliser", "metaspace"])
def test_an_answer_gets_no_space_that_the_text_lacks(style):
    pieces = sentencepiece(style)
    ids, first = Encoder(pieces).answered("Answer: (", "A")
    assert pieces.convert_ids_to_tokens(ids[first - 1 :]) == ["(", "A"]
    ids, first = Encoder(pieces).answered("Answer:", "A")
    assert pieces.convert_ids_to_tokens(ids[first - 1 :]) == [":", "▁A"]

    corpus = dialoc.contrasts.Corpus("x", {"a": ["a"], "b": ["Ab"]})
    (example,) = Task(corpus, corpus, corpus, "a").examples(corpus, pieces, [("a", "b")])
    assert pieces.convert_ids_to_tokens(example.answer) == ["▁A", "b", "\n"]


@pytest.mark.parametrize("unknown", ["<unk>", None])
def test_text_that_the_tokenizer_loses_is_skipped_for_that_reason_or_refused(unknown):
    model = dialoc.HookedModel(plain_model(), sentencepiece(unknown=unknown))
    pairs = [("ab 软件.", "ab 軟體."), ("ab 软", "ba 软"), ("Ab.", "Ba.")]
    lacking = dict.fromkeys("01", "with characters that the tokenizer lacks")
    assert behaviour.gap(model, pairs).skipped == patching.layer_sweep(model, pairs).skipped == lacking
    assert dialoc.capture(model, pairs, store=False).skipped == lacking
    with pytest.raises(DialocError, match="no usable pair .2 with characters that the tokenizer lacks"):
        behaviour.gap(model, pairs[:2])
    for refused in (lambda: model.logprob("软件"), lambda: behaviour.task(model, pairs, choices=["是", "否"])):
        with pytest.raises(DialocError, match="lacks some of the characters"):
            refused()


@pytest.mark.parametrize("make", [lambda: stand_ins.qwen_tokenizer(False), stand_ins.gemma_tokenizer, sentencepiece])
def test_a_special_tokens_name_is_text_in_a_sentence_and_that_token_in_a_template(make):
    each, encoder = make(), Encoder(make())
    name, number, text = each.eos_token, each.eos_token_id, f"a b {each.eos_token} a"
    assert number not in encoder.whole([text])[0] and number not in encoder.scored(text)[0][1:]
    assert number not in encoder.with_offsets(text)[0]
    for template, count in [("{text}", 0), (f"a{name}{{text}}{name}", 2), (f"{name[:2]}{{text}}", 0)]:
        for sentence in (text, name[2:], "a"):
            ids, offsets = encoder.with_offsets(prompt := filled(template, {"text": sentence}))
            assert ids.count(number) == count and len(ids) == len(offsets)
            assert {prompt[start:end] for token, (start, end) in zip(ids, offsets, strict=True) if token == number} <= {
                name
            }
            assert encoder.answered(prompt, name)[0][1:].count(number) == count
            if encoder.can_read(prompt):
                assert each.decode(ids[len(tokens.leading_tokens(each)) :]) == prompt


def test_a_files_sentences_stay_text_and_the_models_own_methods_take_control_tokens(tiny):
    model, plain = twins()
    text = "Hun kom. <|endoftext|>"
    Path("special.csv").write_text(f"text_a,text_b\n{text},Ho kom. <|endoftext|>\n")
    command("gap", "--model", tiny, "--contrast", "special.csv", "--out", "run")
    letters = tokenizer()(text, split_special_tokens=True)["input_ids"]
    assert load_run("run").table("gap")["bits_a"][0] == pytest.approx(
        -plain_logprob(plain, [0], letters) / math.log(2), 1e-4
    )
    assert model.tokenize(text) == tokenizer()(text, split_special_tokens=False)["input_ids"] != letters


def test_a_token_that_the_model_has_no_row_for_is_refused():
    model = dialoc.load_model(stand_ins.save("gemma3-1b", Path("gemma")))
    with pytest.raises(DialocError, match="<image_soft_token>, which the model lacks"):
        model.logits("a <image_soft_token>")
    assert len(behaviour.gap(model, [("a <image_soft_token>", "b")]).to_frame()) == 1


def test_a_backslash_n_is_a_line_break_in_a_template_alone(tiny):
    assert filled(r"{text}\nAnswer:\\n\t", {"text": r"C:\new {text}"}) == "C:\\new {text}\nAnswer:\\n\\t"
    command(
        "task",
        "--model",
        tiny,
        "--contrast",
        "d1",
        "--limit",
        1,
        "--choices",
        "ja",
        "nei",
        "--template",
        r"{text}\nSvar:",
        "--out",
        "run",
    )
    assert load_run("run").table("prompts")["prompt"].str.endswith("\nSvar:").all()
    assert not load_run("run").record["warnings"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(["\\", "n", "\n", "{", "}", "a", "{a}", "{text}"]), max_size=8).map("".join))
def test_an_escaped_template_or_choice_is_read_as_it_was_before_there_were_escapes(wording):
    cells = {"text": "n\\", "a": "cell"}
    assert filled(escaped(wording, is_template=True), cells) == wording.replace("{text}", cells["text"])
    assert filled_choice(escaped(wording, is_template=False), cells) == wording


def turns(turn, begun):
    return f"{{% for turn in messages %}}{{{{ {turn} }}}}{{% endfor %}}{{{{ '{begun}' if add_generation_prompt }}}}"


# A template, and what stands between the user's message and the reply.
TEMPLATES = {
    "line break": (turns(r"'<|' + turn.role + '|>\n' + turn.content + eos_token", "<|assistant|>"), "<|assistant|>\n"),
    "space": (turns("'<' + turn.role + '> ' + turn.content + eos_token", "<assistant>"), "<assistant> "),
    "space in both": (turns("turn.role + ': ' + turn.content + eos_token", "assistant: "), "assistant: "),
    "nothing": (turns("turn.role + ':' + turn.content + eos_token", "assistant:"), "assistant:"),
    "unlike the history": (turns("turn.role + ': ' + turn.content + eos_token", "Reply:"), "Reply: "),
    "no history": (
        "{{ raise_exception('one turn') if messages[1:] }}{{ messages[0].content + eos_token }}Reply:",
        "Reply: ",
    ),
    "a thought in every turn": (
        turns("'<|START_THINKING|>' * (turn.role != 'user') + turn.content + eos_token", "<|START_THINKING|>"),
        "<|START_THINKING|>\n<|END_THINKING|>\n\n",
    ),
    "open thought": (
        turns(r"turn.role + '\n' + turn.content + eos_token", r"assistant\n<think>\n"),
        "assistant\n<think>\n\n</think>\n\n",
    ),
}


def with_template(template):
    own = copy.deepcopy(tokenizer())
    own.chat_template = template
    return own


@pytest.mark.parametrize("reply", [None, "Svaret er"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_choice_stands_where_the_template_puts_a_reply(name, reply):
    template, between = TEMPLATES[name]
    own = with_template(template)
    encoder = ChatEncoder(own, reply=reply)
    ids, first = encoder.answered("Hvem kom?", "det")
    expected = f"Hvem kom?<|endoftext|>{between}{f'{reply} ' if reply else ''}det"
    assert own.decode(ids).endswith(expected) and ids == own(own.decode(ids))["input_ids"]
    assert own.decode(ids[first:]).strip(" ") == "det" and ids[:first] == encoder.whole(["Hvem kom?"])[0]


@pytest.mark.parametrize("end", ["<|turn_over|>", "\n\n###"])
def test_generation_stops_where_the_turn_ends(end, monkeypatch):
    own = with_template(turns(rf"turn.role + '\n' + turn.content + {end!r}", r"assistant\n"))
    own.add_tokens(["<|turn_over|>"], special_tokens=True)
    plain = plain_model()
    plain.resize_token_embeddings(len(own), mean_resizing=False)
    script = iter(own(f"Hun kom{end}user\nHvem kom?")["input_ids"])
    monkeypatch.setattr(sampling, "choose", lambda logits, *_: logits.new_tensor([next(script)]).long())
    model = dialoc.HookedModel(plain, own)
    with model.chat():
        assert model.generate("Hvem kom?") == "Hun kom"
