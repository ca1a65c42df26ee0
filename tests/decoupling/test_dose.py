from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import dialoc
from dialoc import DialocError
from dialoc.decoupling import Task, dose, monitor, schedule
from dialoc.decoupling.acting import Inspector, acting_table
from dialoc.decoupling.arms import Aim
from dialoc.decoupling.claims import PROBE, penalty_acts
from dialoc.decoupling.probing import Prober
from dialoc.results import load_run
from tests.decoupling.support import SMALL, equation_one, trained
from tests.support import command, plain_model, refused, tokenizer

BY_SHARE = {"penalty_weight": 1e-4, "penalty_share": 0.3}


def direct_share(model, examples, aim, weight):
    """Both gradients of one step, from one unpacked sentence at a time."""
    plain, sizes, losses = model.get_base_model() if hasattr(model, "peft_config") else model, [], []
    basis, mix = torch.tensor(aim.subspace).float()[:, None], torch.tensor(aim.mix).float()
    for example in examples:
        size, logits = equation_one(plain, example.prompt + example.answer, basis, mix)
        sizes.append(size)
        losses.append(-logits[len(example.prompt) - 1 : -1].log_softmax(-1)[range(len(example.answer)), example.answer])
    weights = [own for own in model.parameters() if own.requires_grad]
    norms = []
    for term in (weight * torch.cat(sizes).mean(), torch.cat(losses).mean()):
        gradients = torch.autograd.grad(term, weights, retain_graph=True, materialize_grads=True)
        norms.append(torch.cat([gradient.flatten() for gradient in gradients]).norm().item())
    return norms[0] / norms[1]


@pytest.mark.parametrize(
    "changes", [{}, {"batch_size": 1, "accumulate": 4}, {"lora_rank": 2}, {"arm": "random"}], ids=str
)
def test_the_first_steps_apply_the_share_that_was_asked_for(changes, task, monkeypatch):
    monkeypatch.setattr(schedule, "JOINED_TOKENS", 0)
    begin, applied = monitor.Monitor.on_step_begin, []

    def measuring(self, args, state, control, model, **more):
        begin(self, args, state, control, model=model, **more)
        parts = [part for part in self.schedule.parts(state.global_step, 0) if not part.is_stand_in]
        examples = [example for part in parts for example in part.examples]
        applied.append(direct_share(model, examples, self.progress.aim, self.progress.penalty_weight))

    monkeypatch.setattr(monitor.Monitor, "on_step_begin", measuring)
    steps = trained(task, "run", max_steps=10, refresh_every=99, **BY_SHARE, **changes)[1].steps
    assert all(0.15 < share < 0.6 for share in applied[:4])
    logged = {row["step"]: row["gradient_share"] for row in steps if row["gradient_share"] is not None}
    assert logged == pytest.approx({1: applied[0], 10: applied[9]}, rel=1e-3)


def test_measuring_the_share_changes_no_weight(task, monkeypatch):
    seldom = trained(task, "seldom", "gpt2")[0]  # it has dropout
    monkeypatch.setattr(dose, "is_measured", lambda step: True)
    always = trained(task, "always", "gpt2")[0]
    assert all(torch.equal(seldom[name], always[name]) for name in seldom)


def test_a_lambda_that_is_next_to_nothing_gets_a_warning(task, caplog):
    trained(task, "strong", max_steps=1, penalty_weight=50)
    assert "hardly act" not in caplog.text
    trained(task, "papers", max_steps=1, penalty_weight=1e-4)
    assert "hardly act" in caplog.text and "--penalty-share" in caplog.text


@pytest.mark.parametrize("changes", [{}, BY_SHARE], ids=["lambda", "share"])
def test_a_penalty_without_a_gradient_is_refused(changes, task):
    with pytest.raises(DialocError, match="has no gradient"):
        trained(task, "run", lora_rank=2, points=("blocks.0.hook_resid_pre",), **changes)


def test_a_loss_that_grows_past_guessing_has_diverged(task):
    with pytest.raises(DialocError, match="worse than guessing"):
        trained(task, "run", max_steps=40, learning_rate=3.0, penalty_weight=1e6, refresh_every=99, patience=99)


@pytest.fixture(scope="module")
def larger():
    return Task.of(dialoc.load_corpus("d1"), train_pairs=150, test_pairs=5)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ("nothing", "is not shown to act."),
        ("the direction", "online acts."),
        ("the first token", "beyond the prompt's fixed words and its first token"),
        ("all norms", "beyond a shrinking of all activations"),
    ],
)
def test_the_cheap_ways_out_are_told_from_acting(edit, expected, larger):
    """Both models have a large first token, and in one of them something is taken out."""
    direction = torch.nn.functional.normalize(torch.arange(32.0) % 3 - 1, dim=0)
    recipe, aim = replace(SMALL, points=("blocks.3.hook_resid_post",)), Aim(direction.numpy(), np.ones(1))

    def measured(removed, baseline=None):
        def hook(_, args, kwargs, hidden):
            positions = kwargs["position_ids"][..., None]
            hidden = hidden + 30 * direction * (positions == 0) * (removed != "the first token")
            hidden = hidden - 0.5 * (hidden @ direction)[..., None] * direction * (removed == "the direction")
            return hidden * (0.5 if removed == "all norms" else 1)

        model = plain_model()
        model.model.layers[3].register_forward_hook(hook, with_kwargs=True)
        return Inspector(model, tokenizer(), larger, recipe).penalties(aim, baseline) | {PROBE: np.ones(15)}

    baseline = measured("nothing")
    table = acting_table(larger, [measured(edit, baseline)] * 2, [baseline] * 2).assign(doses=1)
    finding = penalty_acts("online", table)
    assert expected in finding.sentence and (finding.outcome == "found") == (edit == "the direction")
    if edit == "the direction":
        assert finding.value == pytest.approx(0.5) and "may only have moved" in finding.sentence


def test_a_fresh_probe_reads_the_variety_however_small_unless_the_model_has_lost_it(d1):
    columns = {"a": [f"{text} ja ja ja" for text in d1.texts_a], "b": [f"{text} nei nei nei" for text in d1.texts_a]}
    task, accuracies = Task.of(dialoc.Corpus("marked", columns), train_pairs=150, test_pairs=5), []
    for scale in (1, 1e-3, 0):
        model = plain_model()
        model.model.embed_tokens.weight.data *= scale
        prober = Prober(model, tokenizer(), task, SMALL, ["blocks.0.hook_resid_pre"])
        accuracies.append(prober.fresh_accuracy(len(task.validation)).mean())
    assert min(accuracies[:2]) > 0.85 and accuracies[2] == 0.5


STUDY = """
out = "study"
model = "{model}"

[decoupling]
corpus = "short.csv"
train_pairs = 130
test_pairs = 14  # with fewer, SciPy's Wilcoxon test tries every permutation
seeds = [0, 1]
penalty_share = [1e-5, 1, 1e40]
max_steps = 20
learning_rate = 3e-3
probe_sentences = 40
track_sentences = 0
comet = "off"

[gap]
after = "decoupling"
cues = 1
"""


@pytest.mark.usefixtures("brief_outputs")
@pytest.mark.usefixtures("trusted_probe")
@pytest.mark.slow
def test_a_study_chooses_its_dose_on_validation_and_then_looks_inside(tiny, d1, monkeypatch, capsys):
    sides = {"nob": d1.texts_a, "nno": d1.texts_b}
    short = pd.DataFrame(sides).map(lambda text: " ".join(text.split()[:4]))
    short.query("nob != nno").drop_duplicates("nob").to_csv("short.csv", index=False)
    Path("study.toml").write_text(STUDY.format(model=tiny))
    refresh, first_probes = Prober.refresh, []
    monkeypatch.setattr(Prober, "refresh", lambda self, step: first_probes.append(step == 0) or refresh(self, step))
    command("study", "study.toml")
    assert sum(first_probes) == 2  # once for each seed

    (folder,) = Path("study/tiny").glob("decoupling-*")
    run = load_run(folder)
    doses, scores, findings = run.table("doses").drop_duplicates("system"), run.table("scores"), run.findings()
    assert doses["chosen"].tolist() == [False, False, True, False]
    assert doses["diverged"].str.contains("not finite").tolist() == [False, False, False, True]
    assert findings.query("claim == 'penalty acts'")["outcome"].tolist() == ["not found", "found", "untested"]
    assert list(scores["system"].unique()) == ["copy", "untuned", "baseline", "online-share1", "random-share1"]
    gains = findings.query("claim == 'gains'")
    assert (
        len(gains) == 2 and "untested" not in set(gains["outcome"]) and "validation chose" in gains["sentence"].iloc[0]
    )
    first = run.table("steps").query("step == 1 and system.str.endswith('share1')")
    assert len(first) == 4 and first["gradient_share"].between(0.5, 2).all()
    assert scores.query("penalty_share == 1")["penalty_weight"].nunique() == 4

    inside = load_run("study/comparison-gap").table("comparison")
    assert inside["model"].tolist() == ["tiny", "baseline-seed-0", "online-share1-seed-0", "random-share1-seed-0"]
    tested = load_run(next(Path("study/baseline-seed-0").glob("gap-*"))).table("gap")
    assert set(tested["pair_id"]) == set(run.table("outputs")["pair_id"])

    for table, message in {
        '[probes]\nafter = "gap"': "table above it",
        '[geometry]\nafter = "decoupling"': "a `corpus`",
    }.items():
        Path("study.toml").write_text(STUDY.format(model=tiny) + table)
        assert message in refused(capsys, "study", "study.toml")
