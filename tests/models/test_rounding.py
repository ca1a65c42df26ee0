"""Self-checks pass a sound model, however loud, and catch a fault in the layout."""

from dataclasses import replace

import numpy as np
import pytest
import stand_ins
import torch
import transformers

import dialoc
from dialoc import fast_paths, patching
from dialoc.decoupling import Task
from dialoc.decoupling.packing import Scorer
from dialoc.models import layout, products, rounding
from dialoc.models.architecture import Architecture
from dialoc.models.packing import Packer
from dialoc.results import load_run
from tests.support import BACKENDS, CONFIGS, command, plain_logits, plain_transfer, tokenizer

TEXT = "Jeg vet ikke hvor mye fisk de fikk."


@torch.no_grad()
def loud_qwen(seed, **changes):
    """Its first layer has products of queries and keys near 1.5e5."""
    torch.manual_seed(seed)
    shape = {"hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 1, "intermediate_size": 512}
    config = transformers.Qwen2Config(vocab_size=640, num_hidden_layers=4, **shape, **changes)
    model = transformers.Qwen2ForCausalLM(config).eval().requires_grad_(False)
    stand_ins.make_loud(model.model.layers[0].self_attn, 128)
    return model.bfloat16().float()


@pytest.fixture
def rounded_otherwise(monkeypatch):
    """As on a GPU, where no two ways of running the loud layer round alike."""

    def affine(hidden, weight, bias):
        """Which part of each sum meets the bias first depends on the shape of the pass."""
        cut = [16 * (1 + hidden.shape[:-1].numel() % 7)]
        parts = zip(hidden.tensor_split(cut, dim=-1), weight.tensor_split(cut, dim=-1), strict=True)
        return sum((rows @ columns.T for rows, columns in parts), 0 if bias is None else bias)

    monkeypatch.setattr(products, "_LOUD_BIAS", np.inf)
    monkeypatch.setattr(products, "_affine", affine)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))])
def test_the_command_patches_a_loud_model_by_forks_as_exactly_as_plain_float32(seed, d1):
    loud_qwen(seed).bfloat16().save_pretrained("loud")
    tokenizer().save_pretrained("loud")
    loaded = transformers.AutoTokenizer.from_pretrained("loud")
    exact, plain = (
        plain_transfer(loud_qwen(seed).to(kind), d1[:20], loaded) for kind in (torch.float64, torch.float32)
    )
    assert np.abs(plain - exact).max() > 2e-5
    for backend in BACKENDS:
        command(
            "patching", "--model", "loud", "--contrast", "d1", "--limit", 20, "--backend", backend, "--out", backend
        )
        run = load_run(backend)
        assert run.record["methods"] == {"d1": "forks"}
        assert {"job": "patching", "path": "forks", "cause": ""} in run.record["paths"]
        ours = run.table("patching")["transfer"].to_numpy().reshape(exact.shape)
        assert np.abs(ours - exact).max() <= 2 * np.abs(plain - exact).max()


@pytest.mark.parametrize("seed", range(3))
def test_the_measured_rounding_is_near_the_distance_from_float64(seed):
    ids = tokenizer()(TEXT)["input_ids"]
    for model in (loud_qwen(seed), transformers.LlamaForCausalLM(CONFIGS["llama"]()).eval()):
        with torch.no_grad():
            embedded = model.get_input_embeddings()(torch.tensor([ids] * rounding.NUDGED_ROWS))
            measured = rounding.rounding_of(model(inputs_embeds=rounding.nudge(embedded)).logits[:, -1])
        true = float(rounding.relative_error(plain_logits(model, ids), plain_logits(model.double(), ids))[1:].mean())
        assert true / 2 < measured < max(10 * true, 1e-5)


@pytest.mark.usefixtures("rounded_otherwise")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(2))
def test_every_fast_path_is_kept_where_the_loud_layer_rounds_otherwise(seed, backend, d1, monkeypatch):
    model, errors = dialoc.HookedModel(loud_qwen(seed), tokenizer(), backend=backend, batch_tokens=300), []
    check = model.check_same
    model.check_same = lambda *given: errors.append(rounding.relative_error(*given[:2]).max()) or check(*given)
    prompts = [f"{TEXT} {text}" for text in d1.texts_a[:4]]
    with fast_paths.recording() as paths:
        patching.layer_sweep(model, d1[:6])
        model.logprob(["ja", "nei takk"] * 2, given=prompts[:1] * 2 + prompts[1:2] * 2)
        model.generate(prompts, max_new_tokens=2)
        task = Task.of(dialoc.load_corpus("d1"), train_pairs=10, test_pairs=2)
        trained = loud_qwen(seed)
        products.use_fast_products(trained)
        Scorer(trained, task.examples(task.train, tokenizer()))
    assert max(errors) > 2e-4 and not model.points.unsound
    taken = {entry["path"] for entry in paths if not entry["cause"]}
    assert taken >= {"forks", "shared rows", "after their beginning", "packed rows"}


def plant(fault, monkeypatch):
    mask, lay_out, visible = Architecture.attention_mask, Packer.lay_out, layout.Sight.visible

    def without_the_second_token(sight, device):
        seen = visible(sight, device)
        return seen & (seen.sum(dim=-1) != 2)[:, None] | torch.eye(len(sight.chains), dtype=torch.bool)

    def placed_by_slot(packer, texts):
        packed = lay_out(packer, texts)
        slots = torch.arange(packed.batch.ids.shape[1]).expand_as(packed.batch.ids)
        return replace(packed, batch=replace(packed.batch, layout=replace(packed.batch.layout, positions=slots)))

    if fault == "a token is hidden":
        monkeypatch.setattr(layout.Sight, "visible", without_the_second_token)
    elif fault == "the mask is only causal":
        monkeypatch.setattr(layout.Sight, "visible", lambda *given: torch.ones_like(visible(*given)).tril())
    elif fault == "positions are slots":
        monkeypatch.setattr(Packer, "lay_out", placed_by_slot)
    else:
        window = {"the window is one too wide": 9, "there is no window": None}[fault]
        monkeypatch.setattr(
            Architecture, "attention_mask", lambda own, *given: mask(replace(own, window=window), *given)
        )


FAULTS = ["a token is hidden", "the mask is only causal", "positions are slots"]
WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}


@pytest.mark.usefixtures("rounded_otherwise")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fault", [*FAULTS, "the window is one too wide", "there is no window"])
def test_a_planted_fault_is_caught_in_a_loud_model(fault, backend, d1, monkeypatch):
    options = {} if fault in FAULTS else WINDOW
    model = dialoc.HookedModel(loud_qwen(0, **options), tokenizer(), backend=backend)
    sound = patching.layer_sweep(model, d1[:2])
    plant(fault, monkeypatch)
    with fast_paths.recording() as paths:
        caught = patching.layer_sweep(model, d1[:2])
    assert (sound.method, caught.method) == ("forks", "rerun")
    assert any("self-check" in entry["cause"] for entry in paths)
    np.testing.assert_allclose(caught.transfer, sound.transfer, atol=5e-3)


def test_a_massive_activation_hides_no_error():
    expected = torch.randn(500, generator=torch.Generator().manual_seed(0))
    expected[7] = 1e4
    wrong = expected.roll(1).index_fill(0, torch.tensor([7, 8]), 0) * 0.01 + expected
    assert (wrong - expected).norm() / expected.norm() < 2e-4 < 2e-3 < rounding.relative_error(wrong, expected)
