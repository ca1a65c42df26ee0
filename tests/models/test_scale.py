import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import dialoc
from dialoc import DialocError, behaviour, hooks, patching, probes, ranks
from tests.support import plain_logits, plain_model, plain_transfer, tokenizer, twins


def test_a_model_spread_over_memory_and_disk_gives_the_same_sweep(tiny, d1):
    layers = {f"model.layers.{n}": "disk" if n == 2 else "cpu" for n in range(4)}
    rest = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    model = dialoc.load_model(tiny, device="cpu", device_map=layers | rest)
    sweep = patching.layer_sweep(model, d1[:3])
    assert sweep.method == "forks" and not model.weights()
    np.testing.assert_allclose(sweep.transfer, plain_transfer(twins()[1], d1[:3]), atol=1e-3)


@pytest.fixture
def simulated(tiny, monkeypatch):
    """nnsight's simulation, with each pass first rebuilt from its bytes where dialoc cannot be imported."""
    from nnsight.intervention import serialization

    model = dialoc.load_model(tiny, remote="local")
    run = model._backend.run

    def rebuilt(forward):
        payload = serialization.dumps(forward)
        with monkeypatch.context() as hidden:
            for name in [name for name in sys.modules if name.partition(".")[0] in ("dialoc", "jaxtyping", "pandas")]:
                hidden.setitem(sys.modules, name, None)
            # A server has classes of its own. Here the copies would be written over dialoc's.
            hidden.setattr("cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID", {})
            arrived = serialization.loads(payload)
        return run(replace(forward, edits=arrived.edits, reads=arrived.reads, narrowing=arrived.narrowing))

    monkeypatch.setattr(model._backend, "run", rebuilt)
    return model


def test_remote_passes_travel_by_value_and_give_the_local_results(simulated, d1):
    def results(model):
        with model.hooks(hooks.steer(torch.ones(32), 1, 0.3), hooks.ablate_head(2, 1, positions="last")):
            sweep, text = patching.layer_sweep(model, d1[:2]), model.generate("Jeg vet", max_new_tokens=2)
        heads = probes.ablate_heads(model, d1[:5], heads=[(1, 0)]).table["delta_margin"]
        numbers = [sweep.transfer, dialoc.capture(model, d1[:2], store=False).mean, heads]
        numbers.append(patching.answer_sweep(model, d1[:2], answers=["ja", "aldri mer"]).m_patched)
        numbers.append(behaviour.task(model, d1[:2], choices=["ja", "nei"], template="Si: {text}").table["logprob"])
        by_metric = probes.ablate_heads(model, d1[:2], heads=[(1, 0)], metric=lambda x, _: x[0], positions="last")
        return (sweep.method, text), [*numbers, by_metric.to_frame().select_dtypes("number")]

    (labels, numbers), (expected_labels, expected) = results(simulated), results(twins()[0])
    assert labels == expected_labels
    for got, wanted in zip(numbers, expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-3)
    with pytest.raises(DialocError, match="stay on the server"), simulated.hooks(hooks.record(1)):
        pass


def test_a_remote_model_loads_no_weights_and_takes_no_folder(tiny, monkeypatch):
    from dialoc.models import loading, sources

    monkeypatch.setattr(loading, "load_weights", None)
    model = loading.open_source(replace(sources.resolve(str(tiny)), remote=True), "lens", None)
    assert model.n_layers == 4 and not model.weights() and model.device.type == "cpu"
    with pytest.raises(DialocError, match="takes no folder"):
        dialoc.load_model(tiny, remote=True)


@pytest.mark.parametrize("architecture", ["bloom", "neo"])
def test_a_remote_model_whose_blocks_return_tuples_gives_its_logits(architecture):
    model = dialoc.HookedModel(plain_model(architecture), tokenizer(), backend="nnsight", remote=True)
    model._backend._remote = "local"  # loaded as for NDIF, which runs no pass on loading
    texts = ["Jeg vet ikke", "Hun kom"]
    for text, logits in zip(texts, model.logits(texts), strict=True):
        torch.testing.assert_close(logits, plain_logits(plain_model(architecture), text), atol=1e-4, rtol=1e-4)


def test_an_error_on_ndif_is_one_message(tiny, monkeypatch):
    from nnsight.intervention.backends.remote import RemoteError

    def fail(*_):
        raise RemoteError("Traceback (most recent call last):\n  File 'x'\nModel is not deployed")

    model = dialoc.load_model(tiny, remote="local")
    monkeypatch.setattr(model._backend, "_traced", fail)
    with pytest.raises(DialocError, match="^NDIF did not run the request: Model is not deployed$"):
        model.logits("Hei")


@pytest.mark.parametrize(("device", "backend"), [("cpu", "gloo"), ("auto", "cpu:gloo,cuda:nccl")])
def test_processes_ask_for_nccl_only_if_they_use_a_gpu(device, backend, monkeypatch):
    asked = []
    monkeypatch.setattr(ranks, "_devices", set())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda name, **_: asked.append(name))
    ranks.use_device(device)
    ranks._joined()
    assert asked == [backend]
