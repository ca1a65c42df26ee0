import copy
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from safetensors.torch import load_file, save_file

import dialoc
from dialoc import decoupling, patching
from dialoc.models import products
from dialoc.models.widened import Widened
from tests.support import BACKENDS, plain_activations, plain_logits, save_model, scarce_memory, stock_model

TEXT = "Jeg vet ikke hva de sa."
close = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("stored") / "m", dtype=torch.bfloat16)


def widened(folder, **options):
    with scarce_memory():
        return dialoc.load_model(folder, device="cpu", **options)


def narrow_bytes(model):
    weights = [weight for weight in model.weights().values() if isinstance(weight, Widened)]
    return sum(weight.stored.nbytes for weight in weights if weight.stored.itemsize == 2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_gradients_and_captures_are_those_of_float32_weights_and_widen_nothing_for_good(stored, backend, d1):
    model, copied = widened(stored, backend=backend), dialoc.load_model(stored, backend=backend, device="cpu")
    assert (model.arithmetic, copied.arithmetic) == ("float32, on weights stored in 16 bits", "float32")
    kept = []

    def gradient(own):
        return own.gradients(TEXT, ["blocks.0.attn.hook_z"], lambda logits: logits[-1, 7])["blocks.0.attn.hook_z"]

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        torch.testing.assert_close(gradient(model), gradient(copied), **close)
    assert {type(tensor) for tensor in kept if tensor.shape == (32, 600)} == {Widened, torch.Tensor}
    means = [dialoc.capture(own, d1[:3], store=False).mean for own in (model, copied)]
    torch.testing.assert_close(*means, **close)
    torch.testing.assert_close(model.unembed(means[0][0, 0]), copied.unembed(means[0][0, 0]), **close)
    dialoc.capture(model, d1[:1])  # which hashes every weight
    on_disk = load_file(stored / "model.safetensors")
    assert narrow_bytes(model) == sum(weight.nbytes for weight in on_disk.values() if weight.ndim > 1)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_the_weights_stay_mapped_from_the_file(stored):
    model = widened(stored)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(stored) in line]
    spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    addresses = [weight.stored.data_ptr() for weight in model.weights().values() if weight.ndim > 1]
    assert len(addresses) == 30 and all(any(address in span for span in spans) for address in addresses)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_a_checkpoint_of_mixed_types_loses_no_digit_whatever_its_configuration_says(narrow, tmp_path):
    folder = save_model(tmp_path / "m", "gemma3", dtype=narrow)
    exact = load_file(save_model(tmp_path / "exact", "gemma3") / "model.safetensors")
    mixed = {name: weight if "norm" in name or "down" in name else weight.to(narrow) for name, weight in exact.items()}
    save_file(mixed, folder / "model.safetensors")
    torch.testing.assert_close(widened(folder).logits(TEXT), plain_logits(stock_model(folder), TEXT), **close)


def test_scripts_read_and_edit_weights_through_native(stored):
    model, plain = widened(stored), stock_model(stored)
    bridge, unembedding = model.native, plain.lm_head.weight
    torch.testing.assert_close(torch.ones(32) @ bridge.W_U, torch.ones(32) @ unembedding.T)
    query = plain.model.layers[2].self_attn.q_proj.weight
    assert torch.equal(bridge.W_Q[2, 1], query[8:16].T) and bridge.W_Q.dtype == torch.float32
    assert np.array_equal(bridge.W_U.detach().cpu().numpy(), unembedding.T) and bridge.W_E[3].tolist()
    buffer = io.BytesIO()
    torch.save(bridge.W_U, buffer)
    save_file({"w": bridge.W_E.clone()}, "w.safetensors")
    assert torch.equal(torch.load(io.BytesIO(buffer.getvalue())), unembedding.T)
    assert torch.equal(load_file("w.safetensors")["w"], copy.deepcopy(bridge.W_E))

    before = (stored / "model.safetensors").read_bytes()
    for block in (bridge.blocks[1].mlp.out, plain.model.layers[1].mlp.down_proj):
        block.weight[:, :9] *= 1.001  # too fine for bfloat16
        block.weight.data = block.weight.data + 0.001
    with torch.inference_mode():
        ids = torch.tensor([model.tokenize(TEXT)])
        torch.testing.assert_close(bridge(ids)[0], plain_logits(plain, TEXT), **close)
    assert (stored / "model.safetensors").read_bytes() == before


@given(st.integers(1, 70), st.integers(1, 40), st.integers(1, 90), st.booleans())
def test_a_product_in_slices_is_the_whole_product(rows, inner, out, transposed):
    random = torch.Generator().manual_seed(rows)
    x, weight = torch.randn(rows, inner, generator=random), torch.randn(out, inner, generator=random).bfloat16()
    weight_t = Widened.of(weight.T) if transposed else Widened.of(weight).T
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(products, "_SLICE", 300)
        patched.setattr(products, "_SLICE_FOR_FEW_ROWS", 100)
        torch.testing.assert_close(x @ weight_t, (x.double() @ weight.double().T).float(), **close)


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
@pytest.mark.parametrize("operator", ["present", "gone"])
def test_onednn_gives_the_same_logits_and_is_left_out_where_it_fails(architecture, operator, tmp_path, monkeypatch):
    calls, onednn = [], products._onednn_product

    def counted(rows, weight):
        if operator == "gone":
            raise AttributeError("no such operator")
        assert weight.is_contiguous() or weight.T.is_contiguous()  # it crawls through any other
        calls.append(1)
        return onednn(rows, weight)

    monkeypatch.setattr(products, "cpu_name", lambda: "AMD EPYC")
    monkeypatch.setattr(products, "uses_onednn", products.uses_onednn.__wrapped__)
    monkeypatch.setattr(products, "_onednn_product", counted)
    monkeypatch.setattr(products, "_SMALL_WEIGHT", 0)
    folder = save_model(tmp_path / "m", architecture, dtype=torch.bfloat16)
    for model in (widened(folder), dialoc.load_model(folder, device="cpu")):
        calls.clear()
        torch.testing.assert_close(model.logits(TEXT), plain_logits(stock_model(folder), TEXT), **close)
        assert bool(calls) == (operator == "present" and torch.backends.mkl.is_available())


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="oneDNN only stands in for MKL")
@pytest.mark.parametrize("transposed", [False, True])
def test_a_slice_of_a_fused_weight_goes_to_onednn_as_a_copy_once_the_rows_are_many(transposed, monkeypatch):
    seen, onednn = [], products._onednn_product
    monkeypatch.setattr(products, "uses_onednn", lambda: True)
    monkeypatch.setattr(products, "_onednn_product", lambda rows, weight: seen.append(weight) or onednn(rows, weight))
    random = torch.Generator().manual_seed(0)
    fused = torch.randn(256, 3 * 256, generator=random)
    weight = fused[:, 256:512].T if transposed else fused[:, 256:512]
    for count in (8, 100, 100):
        fused += 0.5  # no copy may outlive an edit
        rows = torch.randn(count, 256, generator=random) / 16
        torch.testing.assert_close(products.product(rows, weight), (rows.double() @ weight.double().T).float(), **close)
    assert len(seen) == 2 and all(copied.is_contiguous() or copied.T.is_contiguous() for copied in seen)


def test_memory_does_not_grow_with_the_shapes_that_onednn_has_seen():
    script = """
import psutil, torch
from dialoc.models import products
products.cpu_name, products._MANY_ROWS = lambda: "AMD EPYC", 1000
weight, held = torch.ones(256, 256), []
for rows in range(700, 1, -1):
    products.product(torch.ones(rows, 256), weight)
    held.append(psutil.Process().memory_info().rss)
print((held[-1] - held[100]) / 2**20)
"""
    unset = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    grown_mib = float(subprocess.check_output([sys.executable, "-c", script], env=unset))
    assert grown_mib < 25


def test_tf32_is_off_during_a_pass_and_back_after_it(stored, request):
    before = torch.backends.cuda.matmul.fp32_precision
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", before))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    model, seen = widened(stored), []
    with model.hooks(("blocks.0.hook_mlp_out", lambda x, hook: seen.append(torch.backends.cuda.matmul.fp32_precision))):
        model.logits(TEXT)
    assert (seen, torch.backends.cuda.matmul.fp32_precision) == (["ieee"], "tf32")


@pytest.mark.parametrize("architecture", ["gemma3", "gpt2"])
@pytest.mark.parametrize("options", [{"backend": "lens"}, {"backend": "nnsight"}, {"remote": "local"}], ids=str)
def test_sixteen_bits_get_a_float32_readout_and_one_warning(architecture, options, tmp_path, d1, caplog):
    folder = save_model(tmp_path / "m", architecture, dtype=torch.bfloat16)
    model = dialoc.load_model(folder, dtype="bfloat16", device="cpu", **options)
    residuals, logits = plain_activations(stock_model(folder), TEXT)
    torch.testing.assert_close(model.readout(residuals[-1]), logits, **close)
    assert patching.layer_sweep(model, d1[:2]).method == "forks"
    assert caplog.text.count("transfer can be off") == 1 and model.arithmetic == "bfloat16, with a float32 readout"


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_fine_tuning_on_stored_weights_is_that_on_float32_ones(stored, lora_rank):
    task = decoupling.Task.of(dialoc.load_corpus("d1"), train_pairs=10, test_pairs=2)
    recipe = decoupling.Recipe(
        max_steps=2, accumulate=1, probe_sentences=6, track_sentences=0, lora_rank=lora_rank, learning_rate=1e-2
    )
    copied = decoupling.fine_tune(stored, task, recipe, "copied", device="cpu")
    with scarce_memory():
        narrow = decoupling.fine_tune(stored, task, recipe, "narrow", device="cpu")
    logits = [widened(folder).logits(TEXT) for folder in (narrow, copied, stored)]
    torch.testing.assert_close(logits[0], logits[1], atol=1e-2, rtol=1e-2)
    assert (logits[0] - logits[2]).abs().max() > 0.1


def test_under_a_graph_a_weight_is_widened_in_small_slices(monkeypatch):
    """Large ones split the heap, which took a 3B model's route from 2 to over 5 GiB."""
    from dialoc.models import products, widened

    sizes, plain = [], products.product
    monkeypatch.setattr(products, "product", lambda rows, weight: sizes.append(weight.numel()) or plain(rows, weight))
    stored, rows = torch.randn(4096, 1024).bfloat16(), torch.randn(80, 1024, requires_grad=True)
    with torch.enable_grad():
        result = torch.nn.functional.linear(rows, widened.Widened.of(stored))
    assert max(sizes) < stored.numel() and torch.allclose(result, rows @ stored.float().T, atol=1e-3)
