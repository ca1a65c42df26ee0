from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.image import imread
from scipy.stats import pearsonr

import dialoc
from dialoc import DialocError
from dialoc.decoupling import Arm, Recipe, Task, compare_arms, fine_tune, schedule, training, view
from dialoc.decoupling.angles import correlations
from dialoc.decoupling.arms import Aim
from dialoc.decoupling.objective import Objective
from dialoc.decoupling.packing import Scorer
from dialoc.decoupling.schedule import Part
from dialoc.results import Run, drawing
from tests.decoupling.support import SMALL, gap, trained
from tests.support import plain_activations, plain_model, tokenizer

POINT = "blocks.1.hook_mlp_out"
SAVE = Figure.savefig  # before any test puts a rough one in its place


def distance(seen, power=2):
    return (seen.mean(POINT, "source") - seen.mean(POINT, "target")).abs().pow(power).sum(dim=-1)


CONSISTENCY = Arm("consistency", distance, points=[POINT], per="example")


def test_a_loss_sees_each_examples_own_sentences(task):
    model, examples = plain_model(), task.examples(task.train, tokenizer())
    objective = Objective(model, Scorer(model, examples), replace(SMALL, arm=CONSISTENCY))
    objective.aim(Aim(np.ones(32), np.ones(5)))
    expected = []
    for example in examples:
        hidden = plain_activations(model, example.prompt + example.answer, "mlp")[0][1]
        source, target = hidden[example.source.start : example.source.stop], hidden[len(example.prompt) : -1]
        expected.append(float((source.mean(dim=0) - target.mean(dim=0)).square().sum()))
    ours = objective.terms(model, Part(examples, len(examples), 1, 1)).penalty
    assert ours.item() == pytest.approx(np.mean(expected), rel=1e-4)


def test_a_loss_sees_the_logits_after_each_sentence_alone_and_trains_through_them(task):
    def divergence(source, target):
        return torch.nn.functional.kl_div(target.log_softmax(-1), source.softmax(-1), reduction="none").sum(dim=-1)

    model, plain, examples = plain_model(), plain_model(), task.examples(task.train, tokenizer())
    arm = Arm("kl", lambda seen: divergence(seen.logits("source"), seen.logits("target")), per="example")
    objective = Objective(model, Scorer(model, examples), replace(SMALL, arm=arm))
    objective.aim(Aim(np.ones(32), np.ones(5)))
    ours = objective.terms(model, Part(examples, len(examples), 1, 1)).penalty
    pairs = [both for route in task.routes for both in zip(*map(task.train.columns.get, route), strict=True)]
    last = [[plain(**tokenizer()(text, return_tensors="pt")).logits[0, -1] for text in both] for both in pairs]
    theirs = torch.stack([divergence(*both) for both in last]).mean()
    (ours + theirs).backward()
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-4)
    for found, expected in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad, atol=1e-4, rtol=1e-3)


def test_each_varietys_angle_is_correlated_with_its_own_score_and_beyond_the_step():
    random, step = np.random.default_rng(0), np.arange(30)
    angle, noise = step + 3 * random.normal(size=30), random.normal(size=30)
    scores = {"tied": angle + noise, "trend": 100 - step + noise, "dominant": np.nan}
    columns = {"system": "online", "seed": 0, "step": step, "angle": angle}
    tracking = pd.concat(pd.DataFrame(columns | {"variety": name, "chrf": chrf}) for name, chrf in scores.items())
    table = correlations(tracking, pd.DataFrame()).set_index("variety")
    assert list(table.index) == ["tied", "trend"]
    for name, row in table.iterrows():
        left = [values - np.polyval(np.polyfit(step, values, 1), step) for values in (angle, scores[name])]
        assert [row.r, row.r_beyond_step] == pytest.approx([pearsonr(angle, scores[name])[0], pearsonr(*left)[0]])
    assert table["r"]["trend"] < -0.9 and abs(table["r_beyond_step"]["trend"]) < 0.4 < table["r_beyond_step"]["tied"]
    assert correlations(tracking.query("step < 3"), pd.DataFrame())["r"].isna().all()


def test_ones_own_arm_trains_alike_however_a_step_is_divided_and_can_be_the_built_in_one(task, monkeypatch):
    monkeypatch.setattr(schedule, "JOINED_TOKENS", 0)
    whole, online = trained(task, "whole", arm=CONSISTENCY)[0], trained(task, "online")[0]
    assert (
        gap(whole, trained(task, "parts", arm=CONSISTENCY, batch_size=1, accumulate=4)[0]) < 1e-5 < gap(whole, online)
    )
    assert gap(online, trained(task, "again", arm=Arm("again", lambda seen: seen.projection()))[0]) == 0


@pytest.mark.usefixtures("brief_outputs")
def test_ones_own_arm_gets_controls_findings_and_resuming(tiny, d1, monkeypatch):
    rows = pd.DataFrame({"nob": d1.texts_a, "nno": d1.texts_b}).map(lambda text: " ".join(text.split()[:4]))
    corpus = dialoc.Corpus("short", rows.query("nob != nno").drop_duplicates("nob").to_dict("list"))
    task = Task.of(corpus, train_pairs=130, test_pairs=14)
    recipe = Recipe(penalty_share=1, max_steps=15, learning_rate=3e-3, probe_sentences=20, track_sentences=0)
    relative = Arm(
        "consistency",
        lambda seen: 1 - torch.cosine_similarity(seen.mean(POINT, "source"), seen.mean(POINT, "target")),
        points=POINT,
        per="example",
    )
    result = compare_arms(tiny, task, [relative], recipe, "runs", seeds=[0])
    assert list(result.models) == [("baseline", 0), ("consistency", 0), ("random", 0)]
    assert set(result.tables["tests"].query("system == 'consistency'")["control"]) >= {"baseline", "random"}
    findings = result.findings()
    assert findings.iloc[0][["claim", "outcome"]].tolist() == ["penalty acts", "untested"]
    assert "it falls, but in one seed alone" in findings["sentence"][0]
    assert findings.query("claim == 'gains'")["sentence"].str.contains("consistency .* against random").sum() == 2
    assert "chrF++" in result._repr_html_()

    monkeypatch.setattr(training, "train", None)
    again = fine_tune(tiny, task, replace(recipe, arm=relative), "runs/consistency/seed-0")
    assert again == result.models["consistency", 0]


def test_a_changed_loss_does_not_resume_anothers_run(tiny, task):
    def run(power):
        arm = replace(CONSISTENCY, loss=partial(distance, power=power))
        return fine_tune(tiny, task, replace(SMALL, arm=arm, max_steps=1), "run")

    assert run(2) == run(2)
    with pytest.raises(DialocError, match="holds another run"):
        run(1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Arm("my-arm", distance), "cannot name an arm"),
        (lambda: Arm("online", distance), "one of dialoc's own"),
        (lambda: "onlin", "Did you mean 'online'"),
        (lambda: Arm("own", distance, per="example"), "not among its arm's points"),
        (lambda: Arm("own", distance, points=[POINT]), "one value for each token"),
        (lambda: Arm("own", lambda seen: -seen.projection()), "below 0"),
        (lambda: Arm("own", lambda seen: seen.projection().detach()), "has no gradient"),
    ],
)
def test_a_faulty_arm_is_explained(make, message, task):
    with pytest.raises(DialocError, match=message):
        trained(task, "run", arm=make(), max_steps=1)


def test_arms_that_coincide_all_show_in_the_training_figure(tmp_path, monkeypatch):
    systems = ["baseline", "online", "random", "static"]
    columns = ["lm_loss", "penalty", "first_token_share", "validation_loss", "drift_from_start", "probe_accuracy"]
    rows = [{"system": name, "seed": 0, "step": n} | dict.fromkeys(columns, n) for name in systems for n in range(20)]
    run = Run(tmp_path, {"tables": {}, "files": [], "finished": False})
    for name in ("steps", "validation", "refreshes", "scores"):
        run.write_table(name, pd.DataFrame(rows))
    monkeypatch.setattr(drawing, "legend", lambda *_: None)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", SAVE)
    view._draw_training(run)
    pixels = imread(tmp_path / "training.png")[..., :3]
    for colour in drawing.colours(systems).values():
        assert (np.abs(pixels - to_rgb(colour)).max(axis=-1) < 0.05).sum() > 500
