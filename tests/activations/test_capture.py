import multiprocessing
import shutil
from collections import namedtuple
from pathlib import Path

import pytest
import torch

import dialoc
from dialoc import DialocError, hooks
from dialoc.activations import pooling, store
from dialoc.models.points import point
from tests.support import BACKENDS, command, plain_activations, plain_model, save_model, tokenizer, twins


@pytest.fixture
def passes(monkeypatch):
    """The number of sentences in each pass that any model makes."""
    run, made = dialoc.HookedModel.run, []
    monkeypatch.setattr(
        dialoc.HookedModel, "run", lambda m, batch, *a, **k: made.append(len(batch.ids)) or run(m, batch, *a, **k)
    )
    return made


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("component", ["resid", "head", "mlp"])
def test_every_pooling_equals_one_sentence_at_a_time(component, backend, d1):
    model, plain = twins("gemma3", backend)
    acts = dialoc.capture(model, d1[:6], points=[point(n, component) for n in range(4)], protocol="paper", tokens=True)
    for side, texts in enumerate(acts.texts):
        for row, text in enumerate(texts):
            expected = plain_activations(plain, text, component)[0].flatten(2)
            close(acts.mean[side, row], expected.mean(dim=1))
            close(acts.last[side, row], expected[:, -1])
            close(acts.tokens(side, row).values, expected.transpose(0, 1))


def test_the_controlled_mean_drops_the_first_token_and_outliers_by_the_data_sets_median(d1, monkeypatch):
    monkeypatch.setattr(pooling, "OUTLIER_FACTOR", 1.15)  # low, so that sentences' own medians disagree
    model, plain = twins()
    acts = dialoc.capture(model, d1[:8])
    every = [plain_activations(plain, text)[0][2] for texts in acts.texts for text in texts]
    limit = 1.15 * torch.cat(every).norm(dim=-1).median()
    kept = [tokens[1:][tokens[1:].norm(dim=-1) <= limit] for tokens in every]
    close(acts.mean[:, :, acts.index(2)].flatten(0, 1), torch.stack([tokens.mean(dim=0) for tokens in kept]))
    assert acts.outliers[..., acts.index(2)].sum() == sum(map(len, every)) - sum(map(len, kept)) - 16 > 0


def test_nothing_is_computed_twice(d1, passes):
    model = twins()[0]
    first = dialoc.capture(model, d1[:5])
    assert sum(passes) == 10
    assert torch.equal(dialoc.capture(model, d1[:5]).mean, first.mean)
    dialoc.capture(model, d1[:3], protocol="paper")
    assert sum(passes) == 10
    dialoc.capture(model, dialoc.load_contrast("d2")[:5])  # the same Bokmål
    assert sum(passes) == 15


def test_changed_weights_never_get_stale_values(d1, tmp_path):
    before = dialoc.capture(dialoc.load_model(save_model(tmp_path / "m")), d1[:2])
    model = dialoc.load_model(save_model(tmp_path / "m", seed=1))
    saved_again = dialoc.capture(model, d1[:2])
    model.native.blocks[0].mlp.out.weight.data *= -1
    edited = dialoc.capture(model, d1[:2])
    assert not torch.allclose(before.mean, saved_again.mean) and not torch.allclose(saved_again.mean, edited.mean)
    assert torch.equal(edited.mean, dialoc.capture(model, d1[:2], store=False).mean)


def test_an_active_hook_bypasses_the_store(d1):
    model = twins()[0]
    with model.hooks(hooks.ablate_head(0, 1)):
        first = dialoc.capture(model, d1[:2])
    assert not store.shelves()
    clean = dialoc.capture(model, d1[:2])
    with model.hooks(hooks.ablate_head(0, 1)):
        assert torch.equal(dialoc.capture(model, d1[:2]).mean, first.mean) and not torch.equal(first.mean, clean.mean)


@pytest.mark.parametrize("damage", [lambda data: data[:99], lambda data: data[:2000] + b"\1\2\3" + data[2003:]])
def test_a_damaged_entry_is_computed_again_with_a_warning(damage, d1, caplog, passes):
    clean = dialoc.capture(twins()[0], d1[:3])
    path = next(store.root().glob("*/*.safetensors"))
    path.write_bytes(damage(path.read_bytes()))
    close(dialoc.capture(twins()[0], d1[:3]).mean, clean.mean)
    assert sum(passes) == 7 and "damaged" in caplog.text


def test_too_little_disk_is_refused_first_and_a_disk_that_fills_loses_nothing(d1, monkeypatch, passes):
    dialoc.capture(twins()[0], d1[:2])
    before = sorted(store.root().rglob("*"))
    with monkeypatch.context() as patched:
        patched.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
        with pytest.raises(DialocError, match="GiB free"):
            dialoc.capture(twins()[0], d1, tokens=True)
    assert sum(passes) == 4

    def full(path, data):
        path.touch()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(DialocError, match="No space left"):
        dialoc.capture(twins()[0], d1[:4])
    assert sorted(store.root().rglob("*")) == before


def fill_shelf(folder):
    shelf = store.Shelf(folder, {})
    for _ in range(5):
        for key in range(20):
            shelf.put(key, {"value": torch.full((5000,), key)})
            assert (shelf.get(key)["value"] == key).all()


def test_two_processes_can_write_the_same_entries(tmp_path):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(fill_shelf, [tmp_path] * 2)
    assert len(list(tmp_path.glob("*/*"))) == 21


def test_non_finite_weights_name_their_layer(d1):
    broken = plain_model()
    broken.model.layers[2].mlp.down_proj.weight.data[0, 0] = torch.inf
    with pytest.raises(DialocError, match="Layer 2 gives non-finite"):
        dialoc.capture(dialoc.HookedModel(broken, tokenizer()), d1[:2])


def test_the_command_lists_and_clears(tiny, d1, capsys):
    dialoc.capture(dialoc.load_model(tiny), d1[:3])
    command("store", "list")
    assert "tiny" in capsys.readouterr().out and store.shelves()[0]["entries"] == 6
    command("store", "clear")
    assert not list(store.root().iterdir())
