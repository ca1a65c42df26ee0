"""Every number of a circuit against plain PyTorch hooks."""

from contextlib import ExitStack, nullcontext
from functools import cache, partial

import numpy as np
import pytest
import torch

import dialoc
from dialoc import DialocError, causal, circuits, hooks
from dialoc.causal.cases import Case
from dialoc.circuits import search
from dialoc.circuits.attribution import attribute_all
from tests.support import (
    BACKENDS,
    chat_twins,
    plain_activations,
    plain_logits,
    plain_logprob,
    plain_model,
    tokenizer,
    torch_hook,
    twins,
)

KINDS = ("head", "neuron")
PLACES = [(layer, kind) for layer in range(4) for kind in KINDS]
CASES = [Case((5, 9, 14, 3), (7, 2, 30, 31, 32, 3), (40,), (41,)), Case((8, 6, 4), (9, 6, 4), (50,), (51,))]


@pytest.fixture
def any_shift(monkeypatch):
    """A random model follows no cue, so the search would end early."""
    monkeypatch.setattr(search, "premise", lambda *_: type("Shown", (), {"outcome": "found"}))


def searched(model, at="cue", answers=None):
    options = {"component": KINDS, "template": "{text}", "cues": 1, "seed": 0, "max_tokens": 99}
    ranked = search.rank(model, dialoc.load_contrast("d1")[:8], at=at, answers=answers, **options)
    return search.confirm(model, ranked, [], 2, 0), ranked.held_out


def ranking_contexts(model, found, answers):
    """Both sides of the first case of each pair that is not held out."""
    ranked_on = set(found.cases.query("not held_out")["pair_id"])
    pairs = dialoc.Contrast("half", [pair for pair in dialoc.load_contrast("d1") if pair.id in ranked_on])
    cases = causal.at_answers(model, pairs, answers=answers) if answers else causal.at_cues(model, pairs, cues=1)
    firsts = cases.take(cases.table.drop_duplicates("pair_id").index).rows
    return [ids for case in firsts for ids in (case.target, case.source)]


def margin(plain, context, case):
    of_a, of_b = (plain_logprob(plain, list(context), list(own)) for own in (case.answer_a, case.answer_b))
    return of_b - of_a


def replaced(plain, context, case, kind, members, values):
    with ExitStack() as stack:
        for layer, index in members:
            put = partial(lambda new, at, x: x[0, len(context) - 1, at].copy_(new), values[layer][index], index)
            stack.enter_context(torch_hook(plain, layer, kind, put))
        return margin(plain, context, case)


def patched(plain, cases, kind, members):
    """The summed effect on `m`."""
    total = 0
    for case in cases:
        values = plain_activations(plain, list(case.source), kind)[0][:, -1]
        total += replaced(plain, case.target, case, kind, members, values) - margin(plain, case.target, case)
    return total


@pytest.mark.parametrize(
    ("architecture", "backend", "answers"),
    [
        ("llama", "lens", None),
        ("llama", "nnsight", ("aldri mer", "snart igjen, ja")),
        ("gpt2", "lens", ("i", "kanskje")),
        ("gpt2", "nnsight", None),
        ("gemma3", "lens", None),
        ("chat", "lens", ("i", "det")),
    ],
)
def test_singles_sets_and_ablations_match_plain_hooks(architecture, backend, answers, any_shift):
    model, plain = chat_twins() if architecture == "chat" else twins(architecture, backend)
    with model.chat() if architecture == "chat" else nullcontext():
        found, held_out = searched(model, "answer" if answers else "cue", answers)
        contexts = ranking_contexts(model, found, answers)
        first = max(len(model.encoder.opening), 1)
    cases = held_out.rows
    shift = sum(margin(plain, case.source, case) - margin(plain, case.target, case) for case in cases)
    assert len(cases) >= 3 and found.cases.query("held_out").eval("m_b - m_a").sum() == pytest.approx(shift, abs=1e-3)
    for kind in KINDS:
        members, curve = found.top(8, kind).members, found.faithfulness.query("component == @kind").set_index("size")
        singles = [patched(plain, cases, kind, [own]) / len(cases) for own in members[:2]]
        assert found.components.query("component == @kind")["exact"][:2].tolist() == pytest.approx(singles, abs=1e-4)
        assert curve.loc[8, "recovered"] * shift == pytest.approx(patched(plain, cases, kind, members), abs=1e-3)

        tokens = [plain_activations(plain, list(ids), kind)[0][:, first:] for ids in contexts]
        ablated = partial(replaced, plain, kind=kind, members=members, values=torch.cat(tokens, dim=1).mean(dim=1))
        left = sum(ablated(case.source, case) - ablated(case.target, case) for case in cases)
        assert curve.loc[8, "ablated"] * shift == pytest.approx(shift - left, abs=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_attention_matches_the_models_own_patterns(backend, any_shift):
    found, held_out = searched(twins("llama", backend)[0])
    plain, (layer, head), shares = plain_model(), found.top(1).members[0], []
    plain.set_attn_implementation("eager")
    for number, case in enumerate(held_out.rows):
        pattern = plain(torch.tensor([case.source]), output_attentions=True).attentions[layer][0, head, -1].detach()
        shown = found.examples.query(f"layer == {layer} and `index` == {head} and example == {number}")
        if len(shown):
            assert shown["attention"].tolist() == pytest.approx(pattern.tolist(), abs=1e-5)
            assert "".join(shown["token"]) == tokenizer().decode(case.source) and not shown["differs"].iloc[0]
            assert all(shown["differs"].iloc[n] for n, own in enumerate(case.source) if n and own not in case.target)
        shares.append(float(pattern[search.leaders._differs(twins()[0], case)].sum()))
    assert len(found.examples) and found.attention["to_differing"][0] == pytest.approx(np.mean(shares), abs=1e-5)


@cache
def attributed(architecture, backend="lens"):
    return attribute_all(twins(architecture, backend)[0], CASES, PLACES, "")


@pytest.mark.parametrize(("architecture", "backend"), [("llama", "lens"), ("gemma3", "nnsight"), ("gpt2", "lens")])
def test_an_estimate_is_the_mean_slope_of_a_small_patch_on_both_sides(architecture, backend):
    plain, step = plain_model(architecture).double().requires_grad_(False), 3e-3
    for kind, layer, index in [("head", 0, 1), ("head", 3, 2), ("neuron", 1, 7), ("neuron", 3, 20)]:
        slopes = []
        for case in CASES:
            a, b = (plain_activations(plain, list(own), kind)[0][:, -1] for own in (case.target, case.source))
            for context, at in [(case.target, a), (case.source, b)]:
                up, down = (
                    replaced(plain, context, case, kind, [(layer, index)], at + s * (b - a)) for s in (step, -step)
                )
                slopes.append((up - down) / (2 * step))
        estimate = attributed(architecture, backend).means["estimate"][layer, kind][index]
        assert estimate == pytest.approx(np.mean(slopes), abs=2e-4, rel=1e-3)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma3", "cohere", "granite", "neox", "olmo"])
def test_direct_effects_and_the_norms_change_of_scale_sum_to_the_shift(architecture):
    model = twins(architecture)[0]
    cases = [Case(own.target, own.source[-len(own.target) :], own.answer_a, own.answer_b) for own in CASES]
    found = attribute_all(model, cases, PLACES, "")  # the last tokens have one place, so their embeddings are alike
    direct, shift = sum(own.sum() for own in found.means["direct"].values()), np.diff(found.m).mean()
    assert direct + found.rescaled.mean() == pytest.approx(shift, abs=1e-4) and abs(direct) > 0.01


def test_a_direct_effect_is_the_change_through_a_frozen_norm():
    plain, expected = twins()[1], []
    for case in CASES:
        sides = [list(case.target), list(case.source)]
        finals = torch.stack([plain_activations(plain, own)[0][-1, -1] for own in sides])
        over_scale = finals.square().mean(dim=-1).add(plain.config.rms_norm_eps).rsqrt().mean()
        a, b = (plain_activations(plain, own, "neuron")[0][2, -1] for own in sides)
        rows = plain.lm_head.weight[case.answer_b[0]] - plain.lm_head.weight[case.answer_a[0]]
        expected.append(
            (b - a) * ((rows * plain.model.norm.weight * over_scale) @ plain.model.layers[2].mlp.down_proj.weight)
        )
    np.testing.assert_allclose(
        attributed("llama").means["direct"][2, "neuron"], torch.stack(expected).mean(0), atol=1e-5
    )


def test_an_ablated_head_has_no_effect_of_any_kind():
    model = twins()[0]
    with model.hooks(hooks.ablate_head(1, 2), ("blocks.2.hook_mlp_out", lambda x, hook: torch.zeros_like(x))):
        means = attribute_all(model, CASES, PLACES, "").means
    assert means["estimate"][1, "head"][2] == means["direct"][1, "head"][2] == 0 != means["estimate"][1, "head"][1]
    assert not means["estimate"][2, "neuron"].any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("architecture", ["qwen2", "gpt2", "opt"])
def test_the_neuron_point_is_the_input_of_the_mlps_output_projection(architecture, backend):
    (model, plain), text = twins(architecture, backend), "Jeg vet ikke"
    with torch_hook(plain, 1, "neuron", lambda x: x[..., 5].fill_(3)):
        expected = plain_logits(plain, text)
    with model.hooks(("blocks.1.mlp.hook_post", lambda x, hook: x.index_fill(-1, torch.tensor(5), 3))):
        torch.testing.assert_close(model.logits(text), expected, atol=1e-4, rtol=0)
    assert (expected - plain_logits(plain, text)).abs().max() > 0.01


@pytest.mark.parametrize(
    ("architecture", "message", "layers"),
    [
        ("mixtral", "No neurons are searched in any layer", {"head": [0, 1, 2, 3]}),
        ("lfm2", "No heads are searched in layers 0, 2", {"head": [1, 3], "neuron": [0, 1, 2, 3]}),
        ("opt-post-norm", "Direct effects are left out", {"head": [0, 1, 2, 3], "neuron": [0, 1, 2, 3]}),
    ],
)
def test_a_model_that_cannot_be_split_gets_what_can_be_done(architecture, message, layers, any_shift, caplog):
    found, _ = searched(twins(architecture, "nnsight")[0])
    assert caplog.text.count(message) == 1 and caplog.text.count("For patching") <= 1 >= caplog.text.count(
        "For scoring"
    )
    assert {kind: sorted(set(rows["layer"])) for kind, rows in found.components.groupby("component")} == layers
    assert np.isfinite(found.faithfulness["recovered"]).all()


def test_bad_arguments_are_refused(d1):
    for options, message in [
        ({"component": "mlp"}, "head"),
        ({"at": "decision"}, "answer"),
        ({"answers": ("ja", "nei")}, "need at='answer'"),
        ({"top": 0}, "top"),
    ]:
        with pytest.raises(DialocError, match=message):
            circuits.find(twins()[0], d1[:4], **options)
    with pytest.raises(DialocError, match="No neurons"):
        circuits.find(twins("mixtral", "nnsight")[0], d1[:4], component="neuron")
