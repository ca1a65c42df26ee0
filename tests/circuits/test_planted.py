from functools import cache

import numpy as np
import pytest
import torch
from placebos import language

import dialoc
from dialoc import DialocError, behaviour, circuits, hooks
from dialoc.circuits.claims import circuit_row
from dialoc.results import Estimate, load_run
from tests.circuits.wiring import ANSWERS, HEADS, NEURON, pairs, saved, wired
from tests.support import command, refused, twins


@cache
def model():
    return dialoc.HookedModel(wired(), language.tokenizer())


@cache
def found(name="first"):
    return circuits.find(model(), pairs(name), at="answer", answers=ANSWERS, top=4)


def outcomes(result, claim):
    return result.findings().query("claim == @claim")["outcome"].tolist()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("circuit")
    files = [folder / f"{name}.jsonl" for name in ("first", "second", "apart")]
    for file in files:
        pairs(file.stem).save(file)
    options = ["--at", "answer", "--answers", *ANSWERS, "--top", 4, "--out", folder / "run"]
    command("circuit", "--model", saved(folder / "wired"), "--contrast", *files, *options)
    return load_run(folder / "run")


def test_the_planted_head_and_neuron_come_first_and_are_the_circuit():
    assert found().top(1).members == [HEADS[0]] and found().top(1, "neuron").members == [NEURON]
    assert outcomes(found(), "circuit recovers") == ["found", "found"]
    alone = found().faithfulness.query("size == 1")
    assert (alone[["recovered", "ablated"]] > 0.8).all(axis=None) and (alone["random"] < 0.3).all()
    head, neuron = (row for _, row in found().components.groupby("component").head(1).iterrows())
    assert abs(head.direct) < 0.1 * head.exact and neuron.direct == pytest.approx(neuron.exact, rel=0.15)
    promoted = found().neurons.query("kind == 'promotes'").iloc[0]
    assert (promoted.layer, promoted["index"], promoted.token) == (*NEURON, ANSWERS[1])


def test_swapping_the_sides_finds_the_same_neuron_with_the_same_words():
    swapped = circuits.find(model(), pairs("first").swapped(), at="answer", answers=ANSWERS, top=4)
    assert swapped.top(1, "neuron").members == [NEURON] and swapped.top(1).members == [HEADS[0]]
    assert swapped.neurons["token"][:9].tolist() == found().neurons["token"][:9].tolist()


def test_a_random_order_that_begins_with_the_leader_does_not_count_against_it():
    options = {"at": "answer", "answers": ANSWERS, "component": "head", "top": 1}
    by_seed = [circuits.find(model(), pairs("first"), seed=seed, **options) for seed in range(1, 4)]
    assert min(own.faithfulness["orders"][0] for own in by_seed) < 20
    assert [outcomes(own, "circuit recovers") for own in by_seed] == [["found"]] * 3


def test_no_unit_is_in_both_halves():
    halves = found().cases.groupby("held_out")["unit"].agg(set)
    assert halves[True].isdisjoint(halves[False]) and len(halves[True]) == len(halves[False]) == 14


def test_a_circuit_is_hooks_for_any_analysis():
    def shift(*active):
        with model().hooks(*active):
            return behaviour.task(model(), pairs("second"), choices=ANSWERS).findings()["value"].abs()[0]

    whole, text = shift(), pairs("first")[0].text_b
    assert shift(*found().top(1).ablate()) < 0.2 * whole < 0.8 * whole < shift(*found("apart").top(1).ablate())
    assert shift(*found().top(2, "neuron").ablate(), hooks.ablate_head(3, 0)) < 0.2 * whole
    with model().hooks(*found().top(1).ablate(to="zero", positions="all")):
        ours = model().logits(text), model().generate(text, max_new_tokens=3)
    with model().hooks(hooks.ablate_head(*HEADS[0])):
        assert torch.equal(ours[0], model().logits(text)) and ours[1] == model().generate(text, max_new_tokens=3)
    assert found().random(3).members == found().random(3).members != found().random(3, seed=1).members
    with pytest.raises(DialocError, match="only 16"):
        found().top(17)
    with (
        twins()[0].hooks(*found().top(1, "neuron").ablate(to="zero")),
        pytest.raises(DialocError, match="another model"),
    ):
        twins()[0].logits("Ja visst")


def test_means_are_refused_in_another_model_of_the_same_shape_unless_that_is_meant(run):
    descendant, text = wired(), pairs("first")[0].text_b
    descendant.model.layers[3].mlp.up_proj.weight += 1e-3
    other = dialoc.HookedModel(descendant, language.tokenizer())
    for circuit in (found(), circuits.load(run.path, "first")):
        with pytest.raises(DialocError, match="means are of another model"), other.hooks(*circuit.top(1).ablate()):
            pass
        for meant in ({"to": "zero"}, {"any_model": True}):
            with other.hooks(*circuit.top(1).ablate(**meant)):
                ablated = other.logits(text)
            assert not torch.allclose(ablated, other.logits(text), atol=0.1)
        twin = dialoc.HookedModel(wired(), language.tokenizer(), backend="nnsight")
        with twin.hooks(*circuit.top(1).ablate()):
            assert twin.hooked
    with pytest.raises(DialocError, match="of another model"):
        circuits.find(other, pairs("second"), at="answer", answers=ANSWERS, others=[found()])


@pytest.mark.parametrize("seed", range(2))
def test_the_ranking_is_the_same_with_the_sides_exchanged(seed):
    knowing = language.trained()
    contrast = language.varieties(np.random.default_rng(seed), 60)
    both = [circuits.find(knowing, own, component="head", cues=2) for own in (contrast, contrast.swapped())]
    assert both[0].top(4).members == both[1].top(4).members
    np.testing.assert_allclose(*(own.components["estimate"] for own in both), atol=1e-4)
    assert [outcomes(own, "circuit recovers") for own in both] == [["found"], ["found"]]
    size = circuit_row(both[0].faithfulness)["size"]
    exchanged = Estimate.of(both[1].faithfulness.set_index("size").loc[size], "recovered")
    assert f"the set recovers {exchanged:.2f}." in both[0].findings()["sentence"][1]


def test_contrasts_share_heads_only_where_they_were_wired_to(run):
    claims = run.findings().query("claim == 'circuit shared' and contrast == 'first'")
    assert claims["outcome"].tolist() == ["found", "not found", "found", "found"]  # second and apart, by kind
    shared = run.table("shared").query("contrast == 'first' and component == 'head' and size == 1")
    assert shared["recovered"].tolist() == pytest.approx([1, 0], abs=0.15)
    assert "have all of their heads" in claims["sentence"].iloc[0] and "have none of" in claims["sentence"].iloc[1]


def test_the_table_gives_the_estimate_that_the_figure_draws(run):
    first = run.table("components").dropna(subset="exact")
    assert run.headline["estimate"].tolist() == pytest.approx(first["estimate"].tolist(), abs=1e-6)


def test_words_that_ranked_the_other_circuit_are_left_out_of_its_test():
    options = {"at": "answer", "answers": ANSWERS, "component": "head", "top": 1}
    own = circuits.find(model(), pairs("overlapping"), others=[found()], **options)
    ranked_on = set(found().cases.query("not held_out")["pair_id"])
    tested = set(own.cases.query("held_out")["pair_id"])
    words = {pair.text_b.split()[2] for pair in pairs("first") if pair.id in ranked_on}
    seen = sum(pair.id in tested and pair.text_b.split()[2] in words for pair in pairs("overlapping"))
    assert seen > 0 and set(own.shared["left_out"]) == {seen} and set(own.shared["units"]) == {15 - seen}
    with pytest.raises(DialocError, match="same name"):
        circuits.find(model(), pairs("second"), others=[found(), found()], **options)


def test_a_run_has_its_figures_and_gives_the_circuit_back(run):
    assert {path.stem for path in run.path.rglob("*.png")} == {"faithfulness", "heads", "attention"}
    loaded = circuits.load(run.path, "first")
    assert loaded.top(4).members == found().top(4).members
    np.testing.assert_allclose(loaded.faithfulness["recovered"], found().faithfulness["recovered"], atol=1e-4)
    torch.testing.assert_close(loaded.means, found().means)
    assert outcomes(loaded, "circuit recovers") == ["found", "found"]
    with pytest.raises(DialocError, match="Name one"):
        circuits.load(run.path)


def test_without_a_shift_no_circuit_is_named_and_a_comparison_says_so(run, capsys):
    for part in (language.llama(2, 0.05), language.tokenizer()):
        part.save_pretrained("unwired")
    options = ["--contrast", run.path.parent / "first.jsonl", "--at", "answer", "--answers", *ANSWERS]
    command("circuit", "--model", "unwired", *options, "--out", "none")
    assert "No circuit is named" in " ".join(capsys.readouterr().out.split())
    assert outcomes(load_run("none"), "circuit recovers") == ["untested"] and load_run("none").table("components").empty
    with pytest.raises(DialocError, match="no circuit"):
        circuits.load("none").top(1)
    command("compare", run.path, "none", "--out", "both")
    sizes = load_run("both").table("comparison").query("contrast == 'first'")
    assert sizes["outcome"].tolist() == ["found", "found", "untested"]
    assert sizes["size"][:2].tolist() == [1, 1] and sizes["depth"][:2].tolist() == pytest.approx([1 / 3, 2 / 3])
    assert "--at answer" in refused(capsys, "circuit", "--model", "unwired", "--answers", *ANSWERS)
