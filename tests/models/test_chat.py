import math
from datetime import date

import numpy as np
import pytest
import torch

import dialoc
from dialoc import DialocError, behaviour, patching
from dialoc.activations.stream import TokenStream
from dialoc.models.encoders import ChatEncoder
from dialoc.models.losses import sentence_losses
from dialoc.results import load_run
from tests.support import (
    CHAT,
    chat_ids,
    chat_tokenizer,
    chat_twins,
    command,
    downloaded,
    plain_activations,
    plain_logits,
    plain_logprob,
    plain_model,
    plain_transfer,
    tokenizer,
)

OPENING = tokenizer()("<|endoftext|>user:\n")["input_ids"]
POOLED = {
    "probes": ("norms", "mean_norm"),
    "heads": ("clean", "margin"),
    "geometry": ("norms", "mean_norm"),
    "sae": ("quality", "loss_recovered"),
    "steering": ("steering", "perplexity_b"),
}


def ids(text):
    return tokenizer()(text)["input_ids"]


def test_the_turn_is_hugging_faces_and_ends_with_the_block():
    model, _ = chat_twins()
    with model.chat("Svar kort."):
        assert model.tokenize(" Jeg {vet} \\ ikke\n") == chat_ids(" Jeg {vet} \\ ikke\n", "Svar kort.")
        with model.chat(reply="Jeg tror "):
            assert model.tokenize("Hei") == chat_ids("Hei") + ids("Jeg tror")
            assert model.encoder.answered("Hei", "det")[0] == chat_ids("Hei") + ids("Jeg tror det")
        quoted = model.tokenize("Hva er <|endoftext|>?")
        assert quoted.count(0) == model.tokenize("Hei").count(0)
        assert tokenizer().decode([quoted[n] for n in model.encoder.own(quoted)]) == "Hva er <|endoftext|>?"
    assert model.tokenize("Hei") == ids("Hei")


def test_a_real_template_has_only_the_texts_tokens_as_its_own():
    real = downloaded("smollm2-135m").tokenizer()
    encoder = ChatEncoder(real)
    for text in ["Jeg vet ikke.", "7 + 5?\n", "时间", "a"]:
        (whole,) = encoder.whole([text])
        assert (
            whole == real.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True).input_ids
        )
        assert real.decode([whole[position] for position in encoder.own(whole)]) == text


def test_a_template_that_states_the_date_always_states_the_same():
    encoder = ChatEncoder(chat_tokenizer("{{ strftime_now('%d %B %Y, %b') }}" + CHAT))
    assert encoder.shown("x").startswith(date(2026, 1, 1).strftime("%d %B %Y, %b<"))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('System role not supported') }}", "refuses the conversation: System role"),
        ("{{ messages[-1].content }}:", "ignores a system prompt"),
        ("Hello", "does not hold the user's message"),
    ],
)
def test_a_template_that_cannot_take_the_conversation_is_refused(template, message):
    with pytest.raises(DialocError, match=message):
        ChatEncoder(chat_tokenizer(template), "Svar kort.")


def test_means_counts_and_single_tokens_are_of_the_text_alone_and_the_last_token_is_the_templates(d1):
    (model, plain), text = chat_twins(), d1[0].text_b
    values = plain_activations(plain, chat_ids(text))[0][2]
    own = values[len(OPENING) : len(OPENING) + len(ids(text))]
    with model.chat():
        for protocol in ("paper", "controlled"):
            acts = dialoc.capture(model, d1[:3], protocol=protocol, tokens=4)
            torch.testing.assert_close(acts.mean[1, 0, acts.index(2)], own.mean(dim=0), atol=1e-4, rtol=1e-4)
        stream = TokenStream(model, [text], "blocks.2.hook_resid_post")
        with_the_longest = dialoc.capture(model, d1[:1], max_tokens=max(len(ids(d1[0].text_a)), len(ids(text))))
    torch.testing.assert_close(acts.last[1, 0, acts.index(2)], values[-1], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(stream.rows(text, every_token=True), own, atol=1e-4, rtol=1e-4)
    assert acts.token_counts[1, 0] == len(own) and not acts.outliers.any() and not with_the_longest.skipped
    assert set(acts.tokens(1, 0).positions.tolist()) <= set(range(len(OPENING), len(OPENING) + len(own)))


def test_bits_and_choices_are_read_inside_the_turn(d1):
    (model, plain), contrast = chat_twins(), d1[:6]
    with model.chat():
        gap, decisions = behaviour.gap(model, contrast, cues=1), patching.decision_sweep(model, contrast)
        ((_, batch),) = model.batches(model.tokenize(contrast.texts_b[:1]))
        loss = sentence_losses(model, batch, model.final_residual(batch))
    nats = [-plain_logprob(plain, OPENING, ids(text)) for text in contrast.texts_b]
    assert (gap.table["bits_b"] * math.log(2)).tolist() == pytest.approx(nats, rel=1e-5)
    assert float(loss) == pytest.approx(nats[0], rel=1e-5)
    assert gap.table["tokens_b"].tolist() == [len(ids(text)) for text in contrast.texts_b]
    assert set(gap.words["word_b"]) == set(behaviour.gap(model, contrast, cues=1).words["word_b"])
    assert decisions.points["word_b"].tolist() == patching.decision_sweep(model, contrast).points["word_b"].tolist()

    case, by_id = gap.cues.iloc[0], {pair.id: pair for pair in contrast}
    cue, pair = by_id[case.cue_id], by_id[case.pair_id]
    a, b = (ids(f"{cue.text_b} {text}") for text in (pair.text_a, pair.text_b))
    cut = next(n for n in range(len(a)) if a[n] != b[n])
    logits = plain_logits(plain, OPENING + a[:cut])[-1]
    assert case.m_b == pytest.approx(float(logits[b[cut]] - logits[a[cut]]), abs=1e-4)


def test_last_token_patching_is_at_the_start_of_the_reply(d1):
    model, plain = chat_twins()
    with model.chat():
        found = patching.layer_sweep(model, d1[:2]).transfer
        # Every turn ends alike, but a null needs sentences that do.
        with pytest.raises(DialocError, match="final token"):
            patching.layer_sweep(model, [("Jeg vet.", "Eg veit."), ("Hvor da?", "Kvar då?")], null=True)
    expected = plain_transfer(plain, d1[:2], lambda text: {"input_ids": chat_ids(text)})
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(
    "line",
    [
        "probes --contrast d1 --limit 6",
        "heads --contrast d1 --limit 12 --top 1",
        "geometry --limit 6 --probe-tokens 0",
        "sae --contrast d1 --limit 10 --width 16 --k 4 --epochs 1",
        "steering --contrast d1 --limit 24 --layers 1 --strengths 1 --max-new-tokens 2",
    ],
    ids=lambda line: line.split()[0],
)
def test_the_templates_closing_changes_nothing_that_is_pooled_over_the_text(line, tmp_path, monkeypatch):
    for part in (plain_model(), chat_tokenizer()):
        part.save_pretrained(tmp_path / "m")
    monkeypatch.setattr("dialoc.running.driver._present", lambda run: None)
    monkeypatch.setattr("dialoc.running.console.show_run", lambda run: None)
    name, table, column = line.split()[0], *POOLED[line.split()[0]]
    found = []
    for number, flags in enumerate([[], ["--reply", "Det er helt klart at"], ["--system", "Svar kort."]]):
        command(*line.split(), "--model", tmp_path / "m", "--chat", *flags, "--out", f"{name}{number}")
        found.append(load_run(f"{name}{number}").table(table)[column].to_numpy())
    assert found[0] == pytest.approx(found[1], abs=1e-3, rel=2e-4, nan_ok=True) and found[0] != pytest.approx(
        found[2], nan_ok=True
    )
