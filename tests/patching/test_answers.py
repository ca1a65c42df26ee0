from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import dialoc
from dialoc import DialocError, Pair, hooks, patching, probes
from dialoc.results import load_run
from tests.support import (
    BACKENDS,
    chat_ids,
    chat_twins,
    command,
    downloaded,
    plain_activations,
    plain_logits,
    plain_logprob,
    plain_patched,
    refused,
    tokenizer,
    torch_hook,
    twins,
)

# One token each; one and several; several each, unequally many; and a common beginning.
ANSWERS = [("i", "det"), ("i", "kanskje"), ("aldri mer", "snart igjen, ja"), ("ikke nå", "ikke senere")]


def ids(text):
    return tokenizer()(text)["input_ids"]


def with_answers(contrast):
    columns = [{"answer_a": a, "answer_b": b} for a, b in ANSWERS]
    return contrast.with_pairs(replace(pair, columns=own) for pair, own in zip(contrast, columns, strict=False))


def tokens_of(pair, chat=False):
    """Both prompts, which take in the answers' common beginning, and the rest of both answers."""
    a, b = (ids(pair.columns[name] if chat else " " + pair.columns[name]) for name in ("answer_a", "answer_b"))
    same = next(n for n in range(99) if a[n] != b[n])
    prompts = [(chat_ids(text) if chat else [0, *ids(text)]) + a[:same] for text in (pair.text_a, pair.text_b)]
    return *prompts, a[same:], b[same:]


def margin(plain, prompt, a, b):
    return plain_logprob(plain, prompt, b) - plain_logprob(plain, prompt, a)


def plain_sweep(plain, pair, sites, component, chat=False):
    target, source, a, b = tokens_of(pair, chat)
    values, found = (
        plain_activations(plain, source, component)[0],
        [margin(plain, own, a, b) for own in (target, source)],
    )
    for layer, *head in sites.itertuples(index=False):
        patch = partial(lambda new, head, x: x[0, len(target) - 1, *head].copy_(new), values[layer, -1, *head], head)
        with torch_hook(plain, layer, component, patch):
            found.append(margin(plain, target, a, b))
    return found


def every_m(sweep):
    return np.hstack([sweep.points[["m_a", "m_b"]], sweep.m_patched])


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
def test_answers_of_any_length_agree_with_plain_hooks(backend, chat, d1):
    (model, plain), contrast = chat_twins(backend), with_answers(d1)
    assert {len(own) > 1 for pair in contrast for own in tokens_of(pair, chat)[2:]} == {False, True}
    for component in ("resid", "head"):
        with model.chat() if chat else nullcontext():
            sweep = patching.answer_sweep(model, contrast, component=component)
        expected = [plain_sweep(plain, pair, sweep.sites, component, chat) for pair in contrast]
        assert sweep.method == "forks" and every_m(sweep) == pytest.approx(np.array(expected), abs=2e-4)


@pytest.mark.parametrize("architecture", ["gemma3", "neo"])
def test_windows_and_reruns_take_answers_of_several_tokens_too(architecture, d1):
    (model, plain), contrast = twins(architecture), with_answers(d1)[2:3]
    sweep = patching.answer_sweep(model, contrast, component="mlp")
    assert sweep.method == ("rerun" if architecture == "neo" else "forks")
    assert every_m(sweep)[0] == pytest.approx(plain_sweep(plain, contrast[0], sweep.sites, "mlp"), abs=2e-4)


def test_head_patching_agrees_with_transformer_lens_on_gpt2():
    downloaded("gpt2")
    model = dialoc.load_model("gpt2")
    bridge, prompt = model.native, "When John and Mary went to the shops, {} gave the bag to"
    clean, corrupt = prompt.format("John"), prompt.format("Mary")
    sweep = patching.answer_sweep(model, [(corrupt, clean)], answers=("John", "Mary"), component="head")
    john, mary = model.tokenize(" John Mary")
    _, cache = bridge.run_with_cache(bridge.to_tokens(clean), names_filter=lambda name: name.endswith("hook_z"))

    def patch(layer, head, z, hook):
        z[:, -1, head] = cache[f"blocks.{layer}.attn.hook_z"][:, -1, head]
        return z

    strongest = np.argsort(-np.abs(sweep.m_patched[0] - sweep.points["m_a"][0]))[:6]
    for site in [*strongest, 0, 143]:
        layer, head = divmod(int(site), 12)
        own = [(f"blocks.{layer}.attn.hook_z", partial(patch, layer, head))]
        logits = bridge.run_with_hooks(bridge.to_tokens(corrupt), fwd_hooks=own)[0, -1]
        assert sweep.m_patched[0, site] == pytest.approx(float(logits[mary] - logits[john]), abs=1e-3)
    assert 9 * 12 + 9 in strongest  # a name mover of "Interpretability in the Wild"


def test_a_position_map_of_answers_agrees_with_plain_hooks(d1):
    (model, plain), pair = chat_twins(), with_answers(d1)[2]
    with model.chat():
        found = patching.position_map(model, pair, answers=ANSWERS[2])
    target, source, a, b = tokens_of(pair, chat=True)
    values, (m_a, m_b) = plain_activations(plain, source)[0][1], (margin(plain, own, a, b) for own in (target, source))
    for column, row in list(enumerate(found.tokens.itertuples()))[::4]:
        with torch_hook(plain, 1, "resid", lambda x, at=row: x[0, at.position].copy_(values[at.source_position])):
            assert found.transfer[1, column] * (m_b - m_a) + m_a == pytest.approx(margin(plain, target, a, b), abs=2e-4)
    assert "".join(found.tokens.query("template")["token"]) == "<|endoftext|>assistant:\n"
    assert pair.text_a.startswith(found.tokens["token"][0])


def test_the_null_reverse_and_hooks(d1):
    (model, plain), contrast = twins(), with_answers(d1)[1:3]
    null = patching.answer_sweep(model, contrast, null=True)
    crossed = [replace(own, text_b=other.text_a) for own, other in zip(contrast, contrast[::-1], strict=True)]
    assert null.m_patched == pytest.approx(patching.answer_sweep(model, crossed).m_patched, abs=1e-4)
    forward = patching.answer_sweep(model, contrast, answers=ANSWERS[2]).points
    backward = patching.answer_sweep(model, contrast, answers=ANSWERS[2], reverse=True).points
    assert backward["m_a"].tolist() == pytest.approx((-forward["m_b"]).tolist(), abs=1e-4)
    with model.hooks(hooks.ablate_head(1, 2)), torch_hook(plain, 1, "head", lambda z: z[:, :, 2].zero_()):
        sweep = patching.answer_sweep(model, contrast)
        assert every_m(sweep)[1] == pytest.approx(plain_sweep(plain, contrast[1], sweep.sites, "resid"), abs=2e-4)


def entropy(logits, pair):
    return float(torch.distributions.Categorical(logits=logits).entropy()) + len(pair.text_a)


def test_every_sweep_takes_a_metric(d1):
    model, plain = twins()
    sweep = patching.layer_sweep(model, d1[:3], metric=entropy)
    rows = [[entropy(own, pair) for own in plain_patched(plain, pair.text_a, pair.text_b, range(4))] for pair in d1[:3]]
    assert sweep.method == "forks" and every_m(sweep) == pytest.approx(np.array(rows), abs=1e-4)
    transfer = (np.array(rows[0][2:]) - rows[0][0]) / (rows[0][1] - rows[0][0])
    assert patching.position_map(model, d1[0], metric=entropy).transfer[:, -1] == pytest.approx(transfer, abs=2e-3)

    def negated(logits, pair):
        return logits[pair.columns["token_a"]] - logits[pair.columns["token_b"]]

    for run in (patching.cue_sweep, patching.decision_sweep, partial(patching.answer_sweep, answers=ANSWERS[0])):
        own = run(model, d1[:6], metric=negated)
        assert every_m(own) == pytest.approx(-every_m(run(model, d1[:6])), abs=1e-4)
        assert own.findings()["claim"][0] == "metric differs" and "negated" in own.findings()["sentence"][0]


def test_a_metrics_sentence_names_the_same_sides_in_reverse(d1):
    model, by_text = twins()[0], {}
    for pair in d1[:14]:
        for value, text in enumerate([pair.text_a, pair.text_b]):
            by_text[value + len(by_text) / 99] = plain_logits(twins()[1], text)[-1]

    def side(logits, _):
        return min(by_text, key=lambda value: (by_text[value] - logits).norm())

    forward, backward = (patching.layer_sweep(model, d1[:14], metric=side, reverse=own) for own in (False, True))
    assert "higher after side b than after side a" in forward.findings()["sentence"][0]
    assert "lower after side a than after side b" in backward.findings()["sentence"][0]


def test_a_metric_that_falls_is_tested_as_one_that_rises(d1):
    def curves(sign):
        options = {"metric": lambda logits, pair: sign * logits[5], "component": "mlp"}
        sweep, null = (patching.layer_sweep(twins()[0], d1[:14], null=own, **options) for own in (False, True))
        return sweep.against(null).curves()[["transfer", "null", "lead_p"]].to_numpy()

    assert curves(1) == pytest.approx(curves(-1)) and (curves(1)[:, 2] < 1).any()


@pytest.mark.parametrize("ablation", ["zero", "mean"])
@pytest.mark.parametrize("positions", ["all", "last"])
def test_head_ablation_takes_a_metric(positions, ablation, d1):
    (model, plain), contrast = twins(), d1[:3]
    found = probes.ablate_heads(model, contrast, metric=entropy, positions=positions, ablation=ablation).table
    value = probes.head_means(model, contrast)[2, 1] * (ablation == "mean")
    where = -1 if positions == "last" else slice(int(ablation == "mean"), None)

    def means():
        return np.mean(
            [[entropy(plain_logits(plain, text)[-1], p) for text in (p.text_a, p.text_b)] for p in contrast], 0
        )

    clean = means()
    with torch_hook(plain, 2, "head", lambda z: z[:, where, 1].copy_(value)):
        of_a, of_b = means() - clean
    row = found.query("layer == 2 and head == 1").iloc[0]
    assert [row.delta_a, row.delta_b, row.delta_shift] == pytest.approx([of_a, of_b, of_b - of_a], abs=1e-4)


def test_a_bad_metric_is_named(d1):
    for metric, message in [
        (lambda x, _: x, "not one finite"),
        (lambda *_: float("nan"), "not one"),
        ("kl", "function"),
    ]:
        with pytest.raises(DialocError, match=message):
            patching.layer_sweep(twins()[0], d1[:1], metric=metric)
    with pytest.raises(IndexError) as raised:
        patching.layer_sweep(twins()[0], d1[:1], metric=lambda logits, _: logits[:, 3])
    assert "[vocab]" in raised.value.__notes__[0]


def test_the_command(tiny, other_tiny, d1, capsys):
    with_answers(d1).save("q.jsonl")
    base = ["patching", "--at", "answer", "--contrast", "q.jsonl", "--model", tiny]
    command(*base, other_tiny, "--template", "Svar: {text}", "--out", "run")
    table = load_run("run/tiny").table("patching")
    expected = patching.answer_sweep(twins()[0], with_answers(d1), template="Svar: {text}")
    assert table["m_patched"].tolist() == pytest.approx(expected.m_patched.ravel().tolist(), abs=1e-4)
    assert {"pair_id", "word_a", "word_b", "m_a", "m_b", "layer"} <= set(table) and Path("run/comparison").is_dir()
    command(*base, "--positions", "--pair", d1[3].id, "--out", "map")
    assert "".join(load_run("map").table("patching").query("layer == 0")["token"]).endswith(". ikke")
    for name, answers in {"one": ANSWERS[0], "other": ("det", "og")}.items():
        d1[:1].with_pairs([replace(d1[0], columns=dict(zip(("answer_a", "answer_b"), answers, strict=True)))]).save(
            f"{name}.jsonl"
        )
    command(*base, "--positions", "--contrast", "one.jsonl", "other.jsonl", "--template", "{text} ", "--out", "two")
    other = load_run("two").table("patching").query("contrast == 'other'")
    alone = patching.position_map(twins()[0], d1[0], answers=("det", "og"))
    assert other["transfer"].tolist() == pytest.approx(alone.transfer.ravel().tolist(), abs=1e-3)
    assert other["token"].tolist() == alone.to_frame()["token"].tolist()
    assert "one experiment" in refused(capsys, "compare", "map", "run/tiny")

    dialoc.Contrast("same", [Pair("x", "y", columns={"answer_a": "ja", "answer_b": "ja "})]).save("same.jsonl")
    for arguments, message in [
        (["--contrast", "d1"], "answer_a and answer_b"),
        (["--contrast", "same.jsonl"], "pair 0 has 'ja' as both"),
        (["--answers", "ja", "ja"], "stands twice"),
        (["--answers", "ja", "ja takk"], "could never be the likelier"),
        (["--template", "Svar"], "has no {text}"),
        (["--template", "ord " * 2048 + "{text}"], "and the model has 2048"),
        (["--at", "cue", "--answers", "ja", "nei"], "need --at answer"),
    ]:
        assert message in refused(capsys, *base, *arguments)
