import copy
import json
import shutil
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import stand_ins
import torch
from matplotlib.figure import Figure
from safetensors.torch import load_file, save_file
from scipy.stats import ttest_rel
from sklearn.decomposition import PCA

import dialoc
from dialoc import DialocError, hooks, patching, sae as saes
from dialoc.results import load_run
from dialoc.sae import training
from dialoc.sae.architectures import untrained
from dialoc.sae.differing import paired_differences
from tests.support import (
    BACKENDS,
    command,
    plain_activations,
    plain_logits,
    plain_model,
    plain_transfer,
    refused,
    save_model,
    tokenizer,
    torch_hook,
    twins,
)

POINT = "blocks.2.hook_resid_post"
RANDOM = torch.Generator().manual_seed(0)
DICTIONARY = torch.nn.functional.normalize(torch.randn(40, 32, generator=RANDOM), dim=1)
CODES = (torch.rand(400, 20, 40, generator=RANDOM) < 0.06) * (1 + torch.rand(400, 20, 40, generator=RANDOM))
ROWS = 30 * CODES @ DICTIONARY + 5  # [text, token, width]
PLANTED = saes.Recipe(width=64, k=4, epochs=15, learning_rate=5e-3, batch_size=128)


def fitted(folder, recipe=PLANTED, rows=ROWS):
    training.claim(Path(folder), "key")
    training.fit(rows.__getitem__, len(rows), recipe, Path(folder), {"hook_name": POINT}, "cpu")
    return saes.load(folder)


@pytest.mark.parametrize("architecture", ["topk", "batchtopk", "jumprelu"])
def test_planted_features_are_recovered_and_a_planted_difference_ranks_first(architecture):
    sae = fitted("sae", replace(PLANTED, architecture=architecture))
    likeness = DICTIONARY @ torch.nn.functional.normalize(sae.W_dec, dim=1).T
    assert (likeness.amax(dim=1) > 0.9).float().mean() >= 0.9
    assert (sae(ROWS) - ROWS).square().mean() < 0.1 * ROWS.flatten(0, 1).var(dim=0).mean()
    assert (sae.encode(ROWS) != 0).sum(dim=-1).float().mean() < 8
    a, b = ROWS[:100], ROWS[100:200].clone()
    b[:, :3] += 40 * DICTIONARY[7]
    table = paired_differences(
        "x", torch.stack([sae.encode(side).mean(dim=1) for side in (a, b)], dim=1).numpy(), 100, 0, {}
    ).table
    first = table[table["rank"] == 1].iloc[0]
    assert likeness[7, int(first["feature"])] > 0.9 and first["difference"] > 0 and first["q"] < 1e-6


def test_the_papers_loss_equals_its_formula_and_its_decoder_stays_unit_norm():
    sae = untrained("relu", 0, 1, d_in=32, d_sae=64)
    for bias in (sae.b_enc, sae.b_dec):
        bias.data.normal_(generator=RANDOM)
    x = ROWS[0] / 30
    z = torch.relu(x @ sae.W_enc + sae.b_enc)
    torch.testing.assert_close(sae.paper_loss(x), ((x - z @ sae.W_dec - sae.b_dec) ** 2).mean() + 5e-3 * z.abs().mean())
    trained = fitted("sae", replace(PLANTED, architecture="relu", epochs=3))
    torch.testing.assert_close(trained.W_dec.norm(dim=1), torch.ones(64))
    losses = json.loads(Path("sae/training.json").read_text())["losses"]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("architecture", ["topk", "relu"])
def test_an_interrupted_training_ends_with_the_same_weights(architecture, monkeypatch):
    monkeypatch.setattr(training, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(training, "_SHUFFLED_ROWS", 1000)
    recipe, step, calls = replace(PLANTED, architecture=architecture, epochs=2), training._step, []
    whole = fitted("whole", recipe)

    def failing(*arguments):
        calls.append(1)
        if len(calls) == 85:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(training, "_step", failing)
    with pytest.raises(KeyboardInterrupt):
        fitted("broken", recipe)
    torch.testing.assert_close(fitted("broken", recipe).state_dict(), whole.state_dict())
    assert len(calls) == 85 + 128 - 80


def test_divergence_is_an_error_and_few_tokens_a_warning(caplog):
    with pytest.raises(DialocError, match="diverged"):
        fitted("sae", replace(PLANTED, learning_rate=1e12), ROWS[:10])
    assert "too few for that width" in caplog.text


def test_the_statistics_equal_scipys_and_overlap_has_its_controls():
    def result(name, shifted):
        pairs = np.random.default_rng(len(name)).normal(size=(60, 2, 300))
        pairs[:, 1, shifted] += 2
        return pairs, paired_differences(name, pairs, 60, 0, {})

    (pairs, first), (_, same), (_, other) = (
        result("a", slice(10)),
        result("bb", slice(10)),
        result("ccc", slice(10, 20)),
    )
    expected = ttest_rel(pairs[:, 1], pairs[:, 0])
    np.testing.assert_allclose(first.table["effect_size"] * 60**0.5, expected.statistic)
    np.testing.assert_allclose(first.table["low"], expected.confidence_interval().low)
    assert (first.table["q"][:10] < 0.001).all() and (first.table["q"][10:] < 0.05).sum() <= 2
    overlap = saes.feature_overlap([first, same, other], top=10)
    assert (
        overlap["iou"][:3].tolist() == [1, 0, 0] and overlap["swapped"][0] < 0.1 and (overlap["iou"][3:] > 0.95).all()
    )


@pytest.fixture
def sae(d1):
    return saes.train(
        twins()[0],
        d1[:60].texts_a,
        POINT,
        "sae",
        saes.Recipe(width=64, k=8, epochs=4, batch_size=64, learning_rate=1e-2),
    )


def test_the_saved_sae_loads_with_sae_lens_alone(sae):
    save_file({"x": ROWS[0] / 10}, "x.safetensors")
    script = """
import sys, sae_lens, safetensors.torch as st
sae = sae_lens.SAE.load_from_disk("sae")
st.save_file({"z": sae.encode(st.load_file("x.safetensors")["x"]).detach()}, "z.safetensors")
sys.exit("dialoc" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    torch.testing.assert_close(load_file("z.safetensors")["z"], sae.encode(ROWS[0] / 10))


def test_quality_differences_and_readings_equal_plain_computations(sae, d1, caplog):
    (model, plain), pairs = twins(), d1[100:110]
    a, b, seen = (
        [plain_activations(plain, text)[0][2, 1:] for text in texts]
        for texts in (pairs.texts_a, pairs.texts_b, d1[:60].texts_a)
    )

    def loss():
        ids = model.tokenize(pairs.texts_a)
        return float(
            torch.cat(
                [-plain_logits(plain, own)[:-1].log_softmax(-1)[range(len(own) - 1), own[1:]] for own in ids]
            ).mean()
        )

    x, found = torch.cat(a), saes.quality(model, sae, pairs.texts_a, trained_on=d1[:60].texts_a)
    spread, pca = (x - x.mean(dim=0)).square().sum(), PCA(round(found.l0)).fit(torch.cat(seen))
    assert found.explained_variance == pytest.approx(float(1 - (sae(x) - x).square().sum() / spread), abs=1e-4)
    assert found.pca_explained_variance == pytest.approx(
        float(1 - ((pca.inverse_transform(pca.transform(x)) - x.numpy()) ** 2).sum() / spread), abs=1e-3
    )
    assert found.dead == float((sae.encode(x) == 0).all(dim=0).float().mean()) and 7 < found.l0 <= 8
    with torch_hook(plain, 2, "resid", lambda h: h[:, 1:].copy_(sae(h[:, 1:]))):
        assert found.loss_spliced == pytest.approx(loss(), abs=1e-4)
    assert found.loss_clean == pytest.approx(loss(), abs=1e-4)
    assert replace(found, explained_variance=0.3).problems and ("too poor" in caplog.text) == bool(found.problems)

    mean_a, mean_b = (torch.stack([sae.encode(tokens).mean(dim=0) for tokens in side]).mean(dim=0) for side in (a, b))
    np.testing.assert_allclose(saes.differences(model, sae, pairs).table["difference"], mean_b - mean_a, atol=1e-4)
    feature = int((mean_b - mean_a).argmax())
    reading = saes.read_features(model, sae, [pairs], [feature])
    top = reading.sentences[reading.sentences["example"] == 0]
    index = int(torch.tensor([sae.encode(tokens)[:, feature].max() for tokens in a + b]).argmax())
    assert "".join(top["token"]) == (pairs.texts_a + pairs.texts_b)[index] and reading.sides["prefers"][0] == "b"
    np.testing.assert_allclose(top["activation"][1:], sae.encode((a + b)[index])[:, feature], atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_feature_hooks_keep_the_error_and_compose(backend, sae, d1):
    model, plain = twins("llama", backend)
    feature = int(sae.encode(plain_activations(plain, d1[0].text_a)[0][2, 1:]).sum(dim=0).argmax())
    for hook, value in [(saes.ablate_features(sae, feature), 0), (saes.clamp_features(sae, {feature: 9}), 9)]:

        def edit(h, value=value):
            h[:, 1:] += (value - sae.encode(h[:, 1:])[..., feature, None]) * sae.W_dec[feature]

        with model.hooks(hooks.ablate_head(0, 1), hook):
            sweep = patching.layer_sweep(model, d1[:2])
            assert model.generate("Jeg vet", max_new_tokens=4) == model.generate(
                "Jeg vet", max_new_tokens=4, use_cache=False
            )
        with torch_hook(plain, 0, "head", lambda z: z[:, :, 1].zero_()), torch_hook(plain, 2, "resid", edit):
            np.testing.assert_allclose(sweep.transfer, plain_transfer(plain, d1[:2]), atol=1e-3)


def test_a_pretrained_release_is_fetched_through_sae_lens(sae, monkeypatch):
    shutil.copytree("sae", "hub/lab/saes/layer2")
    monkeypatch.setattr(
        "sae_lens.loading.pretrained_sae_loaders.hf_hub_download",
        lambda repo_id, filename, **_: f"hub/{repo_id}/{filename}",
    )
    save_file({"sparsity": torch.zeros(64)}, "hub/lab/saes/layer2/sparsity.safetensors")
    torch.testing.assert_close(saes.load("lab/saes:layer2").encode(ROWS[0]), sae.encode(ROWS[0]))


def test_the_command_trains_reuses_and_refuses(tiny, d1, capsys):
    Path("extra.txt").write_text("\n".join(d1.texts_b), encoding="utf-8")
    base = ["sae", "--model", tiny, "--limit", 20, "--contrast", "d1", "d2"]
    command(*base, "--width", 64, "--k", 8, "--epochs", 2, "--text", "extra.txt", "--out", "first")
    command(*base, "--sae", "first/sae", "--out", "again")
    first, again = (load_run(name).table("features") for name in ("first", "again"))
    assert (
        list(first)[:3] == ["contrast", "feature", "difference"]
        and first.equals(again)
        and not Path("again/sae").exists()
    )
    command(
        *base,
        "--protocol",
        "paper",
        "--pooling",
        "mean",
        "--point",
        "blocks.1.attn.hook_z",
        "--epochs",
        2,
        "--out",
        "paper",
    )
    command("compare", "first", "paper")
    assert "not blocks.0.hook_resid_post" in refused(capsys, *base, "--sae", "first/sae", "--layer", 0)
    fitted("wide", replace(PLANTED, epochs=1), ROWS[:20].repeat(1, 1, 2))
    assert "takes width 64" in refused(capsys, *base, "--sae", "wide")
    assert "not an SAE" in refused(capsys, *base, "--sae", "nowhere")


def test_the_figure_shows_no_raw_maths(tiny, monkeypatch):
    shown, save = [], Figure.savefig

    def save_and_read(figure, *args, **options):
        save(figure, *args, **options)
        shown.extend(label.get_text() for label in figure.axes[0].get_yticklabels(which="both"))

    monkeypatch.setattr(Figure, "savefig", save_and_read)
    command("sae", "--model", tiny, "--limit", 20, "--contrast", "d2", "--width", 64, "--k", 8, "--epochs", 1)
    assert any(shown) and not any("$" in text for text in shown)


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        ({"prepend_bos": True}, "prepend_bos"),
        ({"hook_name_out": "blocks.2.hook_mlp_out"}, "hook_name_out"),
        ({"hook_head_index": 1}, "hook_head_index"),
        ({"model_from_pretrained_kwargs": {"center_writing_weights": True}}, "center_writing_weights"),
        ({"prepend_bos": False, "model_from_pretrained_kwargs": {"center_writing_weights": False}}, None),
    ],
)
def test_an_sae_that_was_trained_on_other_activations_is_refused_by_name(metadata, named, d1):
    fitted("sae", replace(PLANTED, epochs=1), ROWS[:20])
    config = json.loads(Path("sae/cfg.json").read_text())
    config["metadata"] |= metadata
    Path("sae/cfg.json").write_text(json.dumps(config))
    model = dialoc.HookedModel(plain_model(), copy.deepcopy(tokenizer()))
    model.tokenizer.bos_token = "<|endoftext|>"  # as GPT-2's, which has one and does not add it
    with pytest.raises(DialocError, match=named) if named else nullcontext():
        assert len(saes.differences(model, saes.load("sae"), d1[:4]).table) == 64


def test_an_sae_is_refused_in_another_model_of_the_same_shape_unless_that_is_meant(tiny, d1, capsys):
    saes.train(dialoc.load_model(tiny), d1.texts_a[:20], POINT, "sae", saes.Recipe(width=16, k=4, epochs=1))
    copied = shutil.copytree(tiny, "renamed")
    for same in (dialoc.load_model(copied, backend="nnsight"), dialoc.load_model(tiny, dtype="bfloat16")):
        assert len(saes.differences(same, saes.load("sae"), d1[:4]).table) == 16
    other = save_model(Path("elsewhere/tiny"), seed=1)
    with (
        pytest.raises(DialocError, match="was trained on"),
        dialoc.load_model(other).hooks(saes.splice(saes.load("sae"))),
    ):
        pass
    flags = ["sae", "--model", other, "--sae", "sae", "--contrast", "d2", "--limit", 20]
    assert "--any-model" in refused(capsys, *flags)
    command(*flags, "--any-model", "--out", "run")
    assert len(load_run("run").table("features")) == 16


@pytest.mark.parametrize("name", ["Qwen2.5-1.5B-Instruct", "Qwen/Qwen2.5-1.5B-Instruct"])
def test_a_published_sae_for_qwen_loads_on_that_model_alone(name, d1):
    """With the metadata that SAELens's loaders give those releases."""
    metadata = {"hook_name": POINT, "model_name": name, "prepend_bos": True, "hook_head_index": None}
    training.claim(Path("sae"), "key")
    rows = torch.randn(8, 20, 256, generator=torch.Generator().manual_seed(0))
    training.fit(rows.__getitem__, len(rows), saes.Recipe(width=16, k=4, epochs=1), Path("sae"), metadata, "cpu")
    instruct = dialoc.load_model(stand_ins.save("qwen2.5-1.5b", Path("models/Qwen2.5-1.5B-Instruct")))
    assert len(saes.differences(instruct, saes.load("sae"), d1[:4]).table) == 16
    base = dialoc.load_model(stand_ins.save("qwen2.5-1.5b-base", Path("models/Qwen2.5-1.5B")))
    with pytest.raises(DialocError, match="was trained on"):
        saes.differences(base, saes.load("sae"), d1[:4])
