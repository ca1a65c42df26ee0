import math

import pytest
import torch
from hypothesis import given, settings, strategies as st

import dialoc
from dialoc import DialocError, behaviour, hooks
from dialoc.contrasts.text import separator
from dialoc.models import scoring
from tests.support import BACKENDS, plain_logits, plain_model, tokenizer, torch_hook, twins


def nats(plain, ids, first=1):
    """By Hugging Face's own loss."""
    labels = torch.tensor([[-100] * first + ids[first:]])
    return -float(plain(torch.tensor([ids]), labels=labels).loss) * (len(ids) - first)


@pytest.mark.parametrize("template", ["$A", "<|endoftext|> $A <|endoftext|>"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_bits_are_hugging_faces_loss_with_and_without_a_bos(template, backend, d1):
    model, plain = dialoc.HookedModel(plain_model(), tokenizer(template), backend=backend), twins()[1]
    table = behaviour.gap(model, d1[:6]).to_frame()
    for side, texts in {"a": d1[:6].texts_a, "b": d1[:6].texts_b}.items():
        ids = tokenizer()(texts)["input_ids"]
        expected = [nats(plain, [0, *own]) for own in ids]
        assert model.logprob(texts) == pytest.approx(expected, rel=1e-5)
        assert table[f"bits_{side}"].tolist() == pytest.approx([-own / math.log(2) for own in expected], rel=1e-5)
        assert table[f"tokens_{side}"].tolist() == list(map(len, ids))
        assert table[f"bytes_{side}"].tolist() == [len(text.encode()) for text in texts]


def test_a_prompt_is_joined_as_running_text_and_is_not_scored():
    model, plain = twins()
    prompt, both = (tokenizer()(text)["input_ids"] for text in ("Jeg vet", "Jeg vet ikke hvor"))
    expected = nats(plain, [0, *both], 1 + len(prompt))
    spellings = {"Jeg vet": "ikke hvor", "Jeg vet ": "ikke hvor"}
    assert model.logprob(list(spellings.values()), given=list(spellings)) == pytest.approx([expected] * 2, rel=1e-5)
    assert model.logprob("Jeg vet") + model.logprob(" ikke hvor", given="Jeg vet") == pytest.approx(
        model.logprob("Jeg vet ikke hvor"), rel=1e-5
    )
    assert model.logprob([]) == []
    for texts, prompts, message in [(["a", ""], "", "Text 2 is empty"), (["a"], ["x", "y"], "one for each")]:
        with pytest.raises(DialocError, match=message):
            model.logprob(texts, given=prompts)


def test_only_scripts_with_spaces_get_one():
    spaced = [("Yes.", "No"), ("نعم.", "لا"), ("네.", "아니"), ("ใช่", "ไม่"), ("It is", ".5"), ("Say", "(no)")]
    close = [("好。", "我们"), ("好。", "2020年"), ("はい", "そう"), ("Yes\n", "No"), ("Yes", ", no"), ("", "No")]
    assert {separator(*texts) for texts in spaced} == {" "} and {separator(*texts) for texts in close} == {""}


def test_logprob_sees_hooks():
    (model, plain), vector, texts = twins(), torch.linspace(-2, 2, 32), ["Jeg vet ikke", "Jeg vet ikke hvor"] * 4
    with model.hooks(hooks.steer(vector, 1, positions=-2)):
        found = model.logprob(texts)
    with torch_hook(plain, 1, "resid", lambda x: x[:, -2].add_(vector)):
        assert found == pytest.approx([nats(plain, [0, *ids]) for ids in tokenizer()(texts)["input_ids"]], rel=1e-5)
    assert abs(found[0] - model.logprob(texts[0])) > 0.01


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "neo", "bloom", "lfm2"])
@settings(max_examples=8)
@given(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=3), min_size=2, max_size=5))
def test_sentences_that_begin_alike_score_as_they_do_alone(architecture, endings):
    model, plain = twins(architecture)
    sentences = [[*range(10, 22), *ending] for ending in endings]
    found = scoring.logprobs(model, sentences, [scoring.every_token(own, 9) for own in sentences], "Scoring")
    for ids, own in zip(sentences, found, strict=True):
        expected = plain_logits(plain, ids).log_softmax(-1)[range(8, len(ids) - 1), ids[9:]]
        assert own == pytest.approx(expected.numpy(), abs=1e-4)


def test_a_shared_beginning_is_run_once(monkeypatch):
    model, slots, run = twins()[0], [], dialoc.HookedModel.run
    monkeypatch.setattr(
        dialoc.HookedModel,
        "run",
        lambda self, batch, *a, **k: slots.append(batch.ids.numel()) or run(self, batch, *a, **k),
    )
    prompt = "Kommunen har bestemt at den gamle skolen skal rives før sommeren."
    model.logprob(["Ja", "Nei", "Kanskje", "Aldri", "Snart", "Nå"], given=prompt)
    assert sum(slots) < 3 * len(model.tokenize(prompt)) + 10  # once shared, and once alone as a check
