"""A route, in models where it is known."""

from functools import cache
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from placebos import language
from sae_lens import StandardSAE, StandardSAEConfig
from sae_lens.saes.sae import SAEMetadata

import dialoc
from dialoc import DialocError, behaviour, causal, circuits, hooks, probes
from dialoc.causal.spans import SPANS, with_spans
from dialoc.circuits.features import leading_sae_features
from dialoc.circuits.fetching import parts_by_span, sources_of
from dialoc.circuits.route_claims import direction_findings
from dialoc.circuits.route_view import draw_route
from dialoc.circuits.routes import Best
from dialoc.circuits.span_runs import A, SpanRuns
from dialoc.results import load_run
from tests.circuits.wiring import ANSWERS, HEADS, pairs, saved, wired
from tests.support import (
    BACKENDS,
    chat_twins,
    command,
    plain_activations,
    plain_logits,
    refused,
    torch_hook,
    twins,
)

AT_ANSWERS = {"at": "answer", "answers": ANSWERS}


@cache
def model():
    return dialoc.HookedModel(wired(), language.tokenizer())


def axes_as_sae(point="blocks.0.hook_resid_post", **options):
    """Feature n is the positive part of axis n."""
    sae = StandardSAE(
        StandardSAEConfig(d_in=32, d_sae=32, metadata=SAEMetadata(hook_name=point), **options)
    ).requires_grad_(False)
    sae.W_enc.copy_(sae.W_dec.copy_(torch.eye(32)))
    return sae


@cache
def wired_route(name="first"):
    return circuits.route(model(), pairs(name), sae=axes_as_sae(), **AT_ANSWERS)


def outcomes(result, claim):
    return result.findings().query("claim == @claim")["outcome"].tolist()


def spanned(hooked, contrast):
    return with_spans(hooked, causal.at_cues(hooked, contrast, cues=1), contrast, "{text}", 0)


def test_the_wired_mark_sits_at_the_word_until_its_head_fetches_it():
    way = wired_route()
    shares = way.spans.pivot(index="layer", columns="span", values="recovered")
    assert shares["word"].tolist() == pytest.approx([1, 0, 0, 0], abs=0.15)
    assert shares["last"].tolist() == pytest.approx([0, 1, 1, 1], abs=0.15)
    assert shares[["before", "rest", "start"]].abs().max(axis=None) < 0.15
    leader, *others = way.sources.sort_values("recovered", ascending=False).itertuples()
    assert ((leader.layer, leader.index), leader.span) == (HEADS[0], "word") and leader.low > 0.8 > abs(leader.null)
    assert max(abs(other.recovered) for other in others) < 0.1 and outcomes(way, "span carries") == ["found"]
    assert "left the differing words by about layer 1" in way.findings()["sentence"][1]


def test_each_method_finds_the_wired_axis_and_random_ones_do_not():
    way = wired_route()
    at_word = way.directions.query("span == 'word' and rank == 1").set_index("method")[["recovered", "removed"]]
    assert (at_word.drop("random") > 0.8).all(axis=None) and (at_word.loc["random"].abs() < 0.2).all()
    assert set(at_word.index) == {"mean", "learned", "sae", "random"} and "found" in outcomes(way, "direction carries")
    axis = {"word": 0, "last": 2}[way.best[1]]
    assert way.direction.unit[axis] > 0.8 and way.direction.layer == axis // 2


@pytest.mark.parametrize("norm", ["layer_norm", "constant_norm_rescale"])
def test_an_sae_that_normalises_its_input_writes_at_each_tokens_own_scale(norm, d1):
    hooked = twins()[0]
    runs = SpanRuns(hooked, spanned(hooked, d1[:6]).rows, 0, "rest")
    leading = leading_sae_features(axes_as_sae(normalize_activations=norm), runs)[1]
    states = 3 * leading.first + torch.randn(4, 32, generator=torch.Generator().manual_seed(0)) * torch.rand(4, 1)
    centred = states - states.mean(dim=1, keepdim=True) * (norm == "layer_norm")
    torch.testing.assert_close(
        leading.written(states, leading.encode(states)), centred * leading.first, atol=1e-3, rtol=0
    )


def test_a_last_token_that_is_itself_the_difference_is_said_to_be():
    ending = [(" ".join(pair.text_a.split()[:3]), " ".join(pair.text_b.split()[:3])) for pair in pairs("first")]
    way = circuits.route(model(), ending, **AT_ANSWERS)
    assert "last token itself differs in every case" in way.findings()["sentence"][1]
    assert way.example.iloc[-1].text_a.strip() in {a for a, _ in language.FORMS}


def test_an_exchange_past_its_whole_span_and_cases_left_out_are_said():
    rows = wired_route().by_contrast("directions").query("span == 'word'")
    assert not any(word in each.sentence for each in direction_findings(rows) for word in ("overshoots", "leaves out"))
    sentence = direction_findings(rows.assign(whole_span=0.4, removed_high=0.5, left_out=3))[0].sentence
    assert "whole span recovers only 0.40" in sentence and "leaves out 3 of the cases" in sentence


def test_a_direction_is_shared_only_where_the_same_wire_carries_both():
    shared = circuits.route(model(), pairs("second"), others=[wired_route()], **AT_ANSWERS).shared.iloc[0]
    assert shared.fitted_on == "first" and min(shared.cosine, shared.recovered) > 0.6 > 0.2 > abs(shared.random)
    at_word = Best(probes.Direction(torch.eye(32)[0], 0), "word", torch.eye(32)[0])
    with mock.patch.dict(wired_route().__dict__, best=at_word):
        apart = circuits.route(model(), pairs("apart"), others=[wired_route()], **AT_ANSWERS).shared.iloc[0]
    assert abs(apart.cosine) < 0.2 and abs(apart.recovered) < 0.1


def test_a_trained_model_has_a_route_whose_direction_steers_it_and_swapped_sides_have_none():
    random, trained = np.random.default_rng(0), language.trained()
    contrast, fresh = language.varieties(random, 60), language.varieties(random, 30)
    way = circuits.route(trained, contrast, cues=2)
    assert outcomes(way, "span carries") == ["found"] and "found" in outcomes(way, "direction carries")
    toward = way.promoted.groupby("toward")["token"].agg(set)
    assert all(len(toward[side] & set(forms)) >= 6 for side, forms in zip("ab", zip(*language.FORMS), strict=True))  # noqa: B905
    before, changes = behaviour.gap(trained, fresh, cues=1), []
    for hook in (hooks.steer(way.direction), hooks.steer(-way.direction), hooks.project_out(way.direction)):
        with trained.hooks(hook):
            changes.append(behaviour.gap(trained, fresh, cues=1).against(before).to_frame().set_index("measure"))
    assert changes[0].low["lean"] > 0 > changes[1].high["lean"] and changes[2].high["shift"] < 0
    none = circuits.route(trained, language.swapped_at_random(random, contrast), cues=2)
    assert none.spans.empty and outcomes(none, "span carries") == outcomes(none, "direction carries") == ["untested"]
    assert none.plot() is not None and len(repr(way)) < 100
    with pytest.raises(DialocError, match="not traced"):
        _ = none.direction


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma3"])
def test_a_heads_sources_sum_to_its_output(architecture, backend, d1):
    hooked, plain = twins(architecture, backend)
    cases = spanned(hooked, d1[:6]).rows
    parts = parts_by_span(hooked, cases, [0, 3])
    for found, ids in zip(parts, [ids for case in cases for ids in (case.target, case.source)], strict=True):
        expected = plain_activations(plain, list(ids), "head", [0, 3])[0][:, -1]
        torch.testing.assert_close(found.sum(dim=1), expected, atol=1e-4, rtol=1e-3)
    assert sum(found[1, SPANS.index("word")].abs().sum() > 0 for found in parts) > 4


def test_a_source_is_patched_as_by_a_plain_hook(d1):
    hooked, plain = twins("gpt2")
    plain.set_attn_implementation("eager")
    cases = spanned(hooked, d1[:6]).take([0])
    (case,) = cases.rows

    def fetched(ids, places):
        """By head 2.1 of GPT-2, whose values are the last third of one projection."""
        values = []
        with plain.transformer.h[2].attn.c_attn.register_forward_hook(
            lambda *seen: values.append(seen[2][0, :, 72:80])
        ):
            pattern = plain(torch.tensor([ids]), output_attentions=True).attentions[2][0, 1, -1]
        return pattern[places] @ values[0][places]

    def m(ids):
        return float(plain_logits(plain, list(ids))[-1, [*case.answer_a, *case.answer_b]].diff())

    in_a, in_b = case.positions("word")
    change = fetched(case.source, in_b) - fetched(case.target, in_a)
    with torch_hook(plain, 2, "head", lambda z: z[0, -1, 1].add_(change)):
        patched = m(case.target)
    row = sources_of(hooked, cases, [(2, 1)], 0)[0].query("span == 'word'").iloc[0]
    expected = (patched - m(case.target)) / (m(case.source) - m(case.target))
    assert row.recovered == pytest.approx(expected, abs=1e-3) and abs(expected) > 0.003


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_moved_span_and_its_gradient_are_those_of_plain_pytorch(backend, d1):
    hooked, plain = twins("llama", backend)
    cases, move = spanned(hooked, d1[:6]).rows[:3], torch.linspace(-1, 1, 32, requires_grad=True)
    found, expected = SpanRuns(hooked, cases, 1, "word").margins(range(3), A, lambda _, x: x + move), []
    for case in cases:
        is_moved = torch.tensor([float(n > 0 and n in case.positions("word")[0]) for n in range(len(case.target))])
        with torch_hook(plain, 1, "resid", lambda x, is_moved=is_moved: x.add_(is_moved[:, None] * move)):
            expected.append(plain(torch.tensor([case.target])).logits[0, -1, [*case.answer_a, *case.answer_b]].diff())
    slopes = [torch.autograd.grad(m.square().sum(), move)[0] for m in (found, torch.cat(expected))]
    torch.testing.assert_close([found, slopes[0]], [torch.cat(expected), slopes[1]], atol=1e-3, rtol=1e-3)


def test_a_chats_opening_comes_before_and_its_closing_after_the_sentence(d1):
    hooked, template = chat_twins()[0], "Sant? {text} Svar:"
    with hooked.chat():
        built = causal.at_answers(hooked, d1[:4], answers=("ja", "nei"), template=template)
        cases = with_spans(hooked, built, d1, template, 0)
    for case in cases.rows:
        before, start = (hooked.tokenizer.decode([case.source[n] for n in case.positions(s)[1]]) for s in SPANS[::3])
        assert "Sant?" in before
        assert start.startswith(" Svar:<|endoftext|>assistant") and before.startswith("<|endoftext|>user")
    assert len(built.rows) == 4


def test_a_circuit_or_an_sae_that_does_not_fit_is_refused():
    found = circuits.find(model(), pairs("first"), component="head", top=1, **AT_ANSWERS)
    with mock.patch("dialoc.circuits.routes.find", side_effect=AssertionError):
        again = circuits.route(model(), pairs("first"), circuit=found, **AT_ANSWERS)
    pd.testing.assert_frame_equal(again.sources, wired_route().sources)
    for options, message in [
        ({"seed": 1}, "other pairs, cues or seed"),
        ({"template": f"{{text}} {language.COMMON[5]}"}, "other texts, prompts or hooks"),
        ({"sae": axes_as_sae("blocks.0.hook_mlp_out")}, "between two blocks"),
    ]:
        with pytest.raises(DialocError, match=message):
            circuits.route(model(), pairs("first"), circuit=found, **AT_ANSWERS, **options)


@pytest.mark.slow
def test_the_command_reuses_a_circuit_beside_it_and_compares_contrasts_and_models(tmp_path, capsys):
    for name in ("first", "second"):
        pairs(name).save(f"{name}.jsonl")
    flags = ["--contrast", "first.jsonl", "second.jsonl", "--at", "answer", "--answers", *ANSWERS]
    command("circuit", "--model", saved(tmp_path / "wired"), *flags, "--top", 1, "--out", "runs/circuit-a")
    with mock.patch("dialoc.circuits.routes.find", side_effect=AssertionError):
        command("route", "--model", "wired", *flags, "--out", "runs/way")
    run = load_run("runs/way")
    np.testing.assert_allclose(run.table("spans")["recovered"][:20], wired_route().spans["recovered"], atol=1e-4)
    assert run.table("shared")[["contrast", "fitted_on"]].to_numpy().tolist() == [
        ["first", "second"],
        ["second", "first"],
    ]
    assert probes.Direction.load("runs/way/directions/first.safetensors").contrast == "first"
    command("report", "runs/way", "--out", "report.html")
    assert "does not fit" in refused(
        capsys, "route", "--model", "wired", *flags, "--seed", 1, "--circuit", "runs/circuit-a"
    )
    command("route", "--model", "wired", saved(tmp_path / "twin"), *flags[:2], *flags[3:], "--out", "both")
    (summary,) = (pd.read_csv(path) for path in (tmp_path / "both").rglob("summary.csv") if "left" in path.read_text())
    assert summary["left the word by layer"].tolist() == summary["reached the last token by"].tolist() == [1, 1]


@pytest.mark.parametrize(("words", "is_turned"), [("It is $5 $6 now", False), ("قال إن هذا صحيح الآن", True)])
def test_the_figure_runs_the_way_that_the_script_does(words, is_turned):
    way, axes = wired_route(), Figure().subplots()
    example = pd.DataFrame({"span": SPANS, "text": words.split(), "text_a": ""})
    draw_route(axes, way.spans, way.sources, example, way.about)
    at = {text.get_text(): axes.transData.transform((text.xy[0], 0))[0] for text in axes.texts if hasattr(text, "xy")}
    assert [at[word] for word in words.split()] == sorted((at[word] for word in words.split()), reverse=is_turned)
    assert "head 1.2" in [text.get_text() for text in axes.texts]


def test_a_quick_route_takes_few_pairs_in_each_half_and_still_tests_the_cue_on_all():
    model, pairs = language.trained(), language.varieties(np.random.default_rng(0), 60)
    way = circuits.route(model, pairs, cues=1, per_half=12, learn=False)
    assert (
        [half.table["unit"].nunique() for half in way.halves[:2]]
        == [len(half.rows) for half in way.halves[:2]]
        == [12, 12]
    )
    assert way.preferences["points"].tolist() == [60] and set(way.directions["method"]) == {"mean", "random"}
