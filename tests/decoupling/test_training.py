import copy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import dialoc
from dialoc import DialocError
from dialoc.decoupling import Penalty, Task, precision, schedule, training
from dialoc.decoupling.arms import Aim
from dialoc.decoupling.objective import Objective
from dialoc.decoupling.packing import Scorer
from dialoc.decoupling.probing import Prober
from dialoc.decoupling.progress import Progress
from dialoc.decoupling.recipe import Recipe
from dialoc.decoupling.schedule import Part, Schedule
from dialoc.decoupling.trainable import trainable
from dialoc.experiments.decoupling import Settings, _systems
from tests.decoupling.support import SMALL, equation_one, gap, trained
from tests.support import ARCHITECTURES, plain_model, tokenizer


def assert_same_loss_and_gradients(model, ours, expected):
    assert ours.item() == pytest.approx(expected.item(), rel=1e-5)
    for got, wanted in zip(
        *(torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True) for loss in (ours, expected)),
        strict=True,
    ):
        torch.testing.assert_close(got, wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("rank", [1, 2])
def test_the_penalty_in_a_users_loop_equals_equation_one_and_padding_adds_nothing(rank):
    model, sentences = plain_model(), [[5, 9, 44, 300, 7], [8, 6]]
    basis, mix = torch.randn(32, rank, requires_grad=True), torch.rand(5).softmax(0)
    penalty = Penalty(model)
    penalty.aim(basis.squeeze(), mix)
    mask = torch.tensor([[1] * 5, [1, 1, 0, 0, 0]])
    with penalty.watching():
        model(torch.tensor([sentences[0], [8, 6, 1, 2, 3]]), attention_mask=mask)
    ours = penalty(mask)
    assert torch.autograd.grad(ours, basis, allow_unused=True, retain_graph=True) == (None,)
    assert_same_loss_and_gradients(
        model, ours, torch.cat([equation_one(model, ids, basis, mix)[0] for ids in sentences]).mean()
    )


@pytest.mark.parametrize(
    ("architecture", "tokens"),
    [*((name, "all") for name in [*ARCHITECTURES, "neo", "bloom"]), ("llama", "not-first"), ("llama", "target")],
)
def test_a_packed_pass_equals_one_example_at_a_time(architecture, tokens, task):
    model, every = plain_model(architecture), task.examples(task.train, tokenizer())
    examples, basis, mix = [*every[::2], every[0]], torch.randn(32, 1), torch.rand(5).softmax(0)
    scorer, rows = Scorer(model, every), []
    assert scorer.share == (architecture in ARCHITECTURES)
    objective = Objective(model, scorer, replace(SMALL, penalty_tokens=tokens))
    objective.aim(Aim(basis.numpy(), mix.numpy()))
    labels = sum(len(example.answer) for example in examples)
    part = Part(examples, len(examples), labels, sum(len(example.span(tokens)) for example in examples))
    with model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[:2])):
        terms = objective.terms(model, part)
    ours = terms.lm_loss + 0.5 * terms.penalty
    assert rows == [(1, labels)]
    sizes, losses = [], []
    for example in examples:
        size, logits = equation_one(model, example.prompt + example.answer, basis, mix)
        sizes.append(size[{"all": 0, "not-first": 1, "target": len(example.prompt)}[tokens] :])
        losses.append(-logits[len(example.prompt) - 1 : -1].log_softmax(-1)[range(len(example.answer)), example.answer])
    assert_same_loss_and_gradients(model, ours, torch.cat(losses).mean() + 0.5 * torch.cat(sizes).mean())


def test_a_large_batch_is_packed_in_even_rows(task):
    examples = task.examples(task.train, tokenizer())
    batch = Scorer(plain_model(), examples).pack(examples)
    assert len(batch.ids) > 1 and batch.holds.any(dim=0).float().mean() > 0.8
    assert batch.holds.sum() == sum(len(example.prompt) + len(example.answer) for example in examples)


@pytest.mark.parametrize("joins", [False, True])
def test_an_epoch_holds_each_example_once(joins, task):
    examples = task.examples(task.train, tokenizer())
    whole = Schedule(examples, replace(SMALL, batch_size=2, accumulate=2), 2, joins=joins)
    parts = [part for step in range(whole.steps_per_epoch) for rank in (0, 1) for part in whole.parts(step, rank)]
    assert sorted(e.prompt for part in parts if not part.is_stand_in for e in part.examples) == sorted(
        e.prompt for e in examples
    )
    assert max(len(part.examples) for part in parts) == (4 if joins else 2)


def test_a_vanishing_lambda_is_the_baseline_a_large_one_lowers_the_penalty_and_each_arm_differs(task):
    arms = {arm: trained(task, arm, arm=arm, learning_rate=1e-2) for arm in ("baseline", "online", "random", "static")}
    # Not 0, which would skip the penalty's gradient just as the baseline does.
    assert gap(trained(task, "faint", penalty_weight=1e-20, learning_rate=1e-2)[0], arms["baseline"][0]) < 1e-5
    held = {"refresh_every": 99, "learning_rate": 1e-2}  # one direction throughout, so that the penalties compare
    plain, strong = (
        trained(task, f"held-{arm}", arm=arm, penalty_weight=50, **held)[1] for arm in ("baseline", "online")
    )
    assert strong.steps[0]["penalty"] == pytest.approx(plain.steps[0]["penalty"])
    assert strong.steps[-1]["penalty"] < 0.8 * plain.steps[-1]["penalty"]
    assert all(gap(arms["online"][0], arms[arm][0]) > 1e-5 for arm in ("baseline", "random", "static"))
    static, online = arms["static"][1], arms["online"][1]
    assert static.subspace == static.directions[0] and online.subspace == online.directions[-1] != online.directions[0]
    assert [row["step"] for row in online.refreshes] == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("changes", "joined"),
    [
        ({"batch_size": 1, "accumulate": 4}, 0),
        ({"batch_size": 1, "accumulate": 4}, 999),
        ({"gradient_checkpointing": True}, 0),
    ],
)
def test_accumulation_and_checkpointing_change_nothing(changes, joined, task, monkeypatch):
    monkeypatch.setattr(schedule, "JOINED_TOKENS", joined)
    (whole, first), (parts, second) = trained(task, "whole"), trained(task, "parts", **changes)
    assert gap(whole, parts) < 1e-5 < gap(whole, plain_model().state_dict())
    assert [row["penalty"] for row in first.steps] == pytest.approx([row["penalty"] for row in second.steps], rel=1e-4)


def test_a_large_lambda_more_than_halves_the_projection(task):
    def last_penalty(arm):
        steps = trained(
            task, arm, arm=arm, penalty_weight=10, learning_rate=5e-3, max_steps=30, refresh_every=99, patience=99
        )[1].steps
        return steps[-1]["penalty"] / steps[0]["penalty"]

    assert last_penalty("online") < 0.5 * min(1, last_penalty("baseline"))


@pytest.mark.parametrize(
    ("architecture", "changes"), [("gpt2", {}), ("llama", {"lora_rank": 2, "batch_size": 2, "accumulate": 2})]
)
def test_an_interrupted_run_ends_with_the_same_weights(architecture, changes, task, monkeypatch):
    changes = {"save_every": 3, "max_steps": 8, "penalty_weight": 1e-4, "penalty_share": 0.5, **changes}
    whole, expected = trained(task, "whole", architecture, **changes)
    compute_loss, steps = training._Trainer.compute_loss, []

    def failing(trainer, *arguments, **options):
        steps.append(trainer.state.global_step + 1)
        if steps[-1] == 5 and steps.count(5) == 1:
            raise KeyboardInterrupt
        return compute_loss(trainer, *arguments, **options)

    monkeypatch.setattr(training._Trainer, "compute_loss", failing)
    with pytest.raises(KeyboardInterrupt):
        trained(task, "broken", architecture, **changes)
    Path("broken/checkpoints/checkpoint-6").mkdir()  # as a kill in mid-save leaves it
    interrupted = len(steps)
    resumed, progress = trained(task, "broken", architecture, **changes)
    assert gap(whole, resumed) < 1e-5 and progress.directions == expected.directions
    assert steps[interrupted] == 4 and progress.penalty_weight == expected.penalty_weight != 1e-4


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(task, monkeypatch):
    terms, calls = Objective.terms, []

    def diverging(*arguments, **options):
        calls.append(own := terms(*arguments, **options))
        return own._replace(lm_loss=own.lm_loss * (torch.nan if len(calls) == 6 else 1))

    monkeypatch.setattr(Objective, "terms", diverging)
    with pytest.raises(DialocError, match="not finite at step 6"):
        trained(task, "run", save_every=2, arm="baseline")
    for folder in ("run/model", "run/checkpoints/checkpoint-4"):
        assert all(weight.isfinite().all() for weight in load_file(f"{folder}/model.safetensors").values())


def test_early_stopping_mixed_precision_and_the_warning_of_a_probe_too_small_to_judge(task, caplog):
    progress = trained(task, "run", max_steps=99, threshold=9.0, patience=2, precision="bfloat16", subspace="span")[1]
    assert [row["step"] for row in progress.validation] == [5, 10, 15]
    assert progress.precision == "bfloat16" and progress.steps[9]["gradient_share"] > 0
    assert "cannot be judged" in caplog.text and len(progress.subspace[0]) == 2


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_checkpoint_loads_in_transformers_and_in_dialoc(lora_rank, task, tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    ids, before = torch.tensor(tokenizer()(["Jeg vet"])["input_ids"]), copy.deepcopy(model)
    training.train(
        model, tokenizer(), task, replace(SMALL, lora_rank=lora_rank, max_steps=3, learning_rate=1e-2), Path("run")
    )
    with torch.no_grad():
        expected = model.eval()(ids).logits
        assert (expected - before(ids).logits).abs().max() > 0.01
        torch.testing.assert_close(transformers.AutoModelForCausalLM.from_pretrained("run/model")(ids).logits, expected)
    torch.testing.assert_close(dialoc.load_model("run/model").logits("Jeg vet"), expected[0], atol=1e-4, rtol=1e-4)


def test_the_command_and_the_recipe_have_the_same_defaults():
    assert _systems(Settings())["online"] == Recipe()


def test_tracked_angles_are_those_of_planted_varieties(d1, monkeypatch):
    """Three varieties at the corners of an equilateral triangle: each probe lies 60 degrees from the others."""
    columns = {name: [f"{name} {text}" for text in d1.texts_a] for name in ("x", "y", "z")}
    task, recipe = Task.of(dialoc.Corpus("three", columns)), replace(SMALL, track_sentences=100)
    turns = torch.arange(3) * 2 * torch.pi / 3
    corners = dict(zip(columns, torch.stack([turns.cos(), turns.sin()], dim=1), strict=True))
    noise = torch.Generator().manual_seed(0)

    def planted(self, sentences):
        points = torch.stack([corners[name] for name, _ in sentences])[:, None]
        return points + 0.3 * torch.randn(points.shape, generator=noise)

    monkeypatch.setattr(Prober, "_pooled", planted)
    monkeypatch.setattr(Prober, "_validation_chrf", lambda *_: 0.0)
    tracked = Prober(plain_model(), tokenizer(), task, recipe, ["planted"]).refresh(0).tracked
    assert [row["angle"] for row in tracked[1:]] == pytest.approx([60, 60], abs=15)


@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.parametrize("architecture", ["llava-vision", "gemma3-vision"])
def test_every_trained_weight_of_a_multimodal_model_gets_a_gradient(architecture, lora_rank):
    """Otherwise DDP would wait for it."""
    model = trainable(plain_model(architecture), replace(SMALL, lora_rank=lora_rank))
    model(input_ids=torch.tensor([[5, 9, 44]])).logits.sum().backward()
    names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert len(names) > 20 and all(model.get_parameter(name).grad is not None for name in names)


def test_auto_takes_bfloat16_only_where_the_hardware_multiplies_in_it(monkeypatch):
    wide = transformers.LlamaConfig()
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)  # a T4
    assert precision.resolve_precision("auto", "cuda:0", wide) == "float32"
    for flag, expected in {"avx2": "float32", "avx512_bf16": "bfloat16", "amx_bf16": "bfloat16"}.items():
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda flag=flag: {flag: True}, raising=False)
        assert precision.resolve_precision("auto", "cpu", wide) == expected
    assert precision.resolve_precision("float32", "cpu", wide) == "float32"
    released = Progress()  # as format 1 reads, with no precision
    assert precision.precision_of(released, "auto", "cpu") == "float32"
    assert precision.precision_of(released, "auto", "cuda:0") == "bfloat16"
    assert precision.precision_of(released, "float32", "cuda:0") == "float32"
    assert precision.precision_of(Progress(precision="bfloat16"), "auto", "cpu") == "bfloat16"
