"""Each fast path is taken, and gives way only for a known cause."""

import pytest
import torch
import transformers

import dialoc
from dialoc import behaviour, circuits, fast_paths, hooks, patching
from dialoc.decoupling import Task
from dialoc.decoupling.packing import Scorer
from dialoc.models import products
from dialoc.results import load_run
from tests.support import (
    BACKENDS,
    CONFIGS,
    command,
    plain_logits,
    plain_logprob,
    plain_model,
    plain_transfer,
    save_model,
    tokenizer,
    twins,
)

D1 = dialoc.load_contrast("d1")
PROMPTS = [f"{D1[9].text_a} {text}" for text in D1.texts_a[:4]]


def packing(architecture):
    task = Task.of(dialoc.load_corpus("d1"), train_pairs=10, test_pairs=2)
    return Scorer(plain_model(architecture), task.examples(task.train, tokenizer()))


def ranking(model):
    return circuits.find(model, D1[:8], at="answer", answers=["i", "det"], component="head")


# For each job: its fast path, a call that uses it, and a function that only the fast path calls.
JOBS = {
    "patching": ("forks", lambda model: patching.layer_sweep(model, D1[:2]), "dialoc.models.packing.Packer.lay_out"),
    "scoring": (
        "shared rows",
        lambda model: model.logprob(["ja", "nei takk"] * 2, given=D1.texts_a[:1] * 2 + D1.texts_a[1:2] * 2),
        "dialoc.models.packing.Packer.lay_out",
    ),
    "prompts": (
        "after their beginning",
        lambda model: model.generate(PROMPTS, max_new_tokens=2),
        "dialoc.models.beginnings.Beginning.before",
    ),
    "gradients": ("after a cache", ranking, "dialoc.models.engine.Engine.filled_cache"),
    "training": ("packed rows", lambda model: packing("llama"), "dialoc.models.layout.Sight.visible"),
    "generation": ("with a cache", lambda model: model.generate("Ja", max_new_tokens=2), None),
    "a common beginning": ("cached", lambda model: model.logprob(["ja"] * 4, given=PROMPTS), None),
    "margins": ("their own tokens", lambda model: patching.cue_sweep(model, D1[:6], cues=1), None),
}


def paths_of(call, *given):
    with fast_paths.recording() as record:
        call(*given)
    return record


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("job", JOBS)
def test_each_fast_path_is_taken(job, backend):
    path, call, _ = JOBS[job]
    model = twins("qwen2", backend)[0]
    record = paths_of(call, model)
    assert [entry["path"] for entry in record if entry["job"] == job] == [path]
    if backend == "lens" and job != "training":
        assert {"job": "attention", "path": "fused", "cause": ""} in record


@pytest.mark.parametrize("error", [RuntimeError, IndexError, TypeError])
@pytest.mark.parametrize("job", [job for job, (*_, function) in JOBS.items() if function])
def test_a_bug_in_a_fast_path_is_raised(job, error, monkeypatch):
    def broken(*given, **options):
        raise error("a planted bug")

    monkeypatch.setattr(JOBS[job][2], broken)
    with pytest.raises(error, match="a planted bug"):
        JOBS[job][1](twins()[0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_products_go_through_dialocs_own_routine(backend, monkeypatch):
    model, calls, product = twins("llama", backend)[0], [], products.product
    model.logits("Jeg")  # nnsight's first readout has a pass more
    monkeypatch.setattr(products, "product", lambda *given: calls.append(1) or product(*given))
    model.logits("Jeg vet")
    assert len(calls) == 7 * model.n_layers + 1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("architecture", ["llama", "gemma3", "cohere", "gpt2", "opt-post-norm"])
def test_a_margin_reads_only_its_two_rows_of_the_unembedding(architecture, backend):
    model, widths = twins(architecture, backend)[0], []
    finals, tokens = torch.randn(5, 3, model.d_model), torch.randint(600, (5, 1, 2))
    expected = model.readout(finals).gather(-1, tokens.expand(5, 3, 2))
    model.logits_of(finals, tokens)
    run = model._backend.run
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(model._backend, "run", lambda forward: widths.append(run(forward)) or widths[-1])
        torch.testing.assert_close(model.logits_of(finals, tokens), expected, atol=1e-4, rtol=1e-4)
    assert [found["logits"].shape[-1] for found in widths] == [len(tokens.unique())]


def test_a_model_that_masks_logits_by_index_is_read_out_whole():
    plain = plain_model()
    plain.forward = lambda *given, forward=plain.forward, **options: masked(forward(*given, **options))

    def masked(output):
        output.logits[..., 1] = -9
        return output

    model, finals = dialoc.HookedModel(plain, tokenizer()), torch.randn(2, 32)
    with fast_paths.recording() as record:
        logits = model.logits_of(finals, torch.tensor([[1, 5]]))
    torch.testing.assert_close(logits, model.readout(finals)[:, [1, 5]])
    assert [entry["path"] for entry in record] == ["the whole vocabulary"]


@pytest.mark.parametrize(("architecture", "cause"), [("bloom", "no 4D mask"), ("neo", "self-check")])
def test_a_run_records_a_plain_path_with_its_cause(architecture, cause, tmp_path):
    command("patching", "--model", save_model(tmp_path / "m", architecture), "--limit", 2, "--out", "run")
    (entry,) = [entry for entry in load_run("run").record["paths"] if entry["job"] == "patching"]
    assert entry["path"] == "rerun" and cause in entry["cause"]
    assert cause in paths_of(packing, architecture)[-1]["cause"]


def test_a_raw_hook_is_recorded_as_the_cause_and_an_aware_one_is_none():
    model = twins()[0]
    for hook, cause in [
        (("blocks.0.hook_mlp_out", lambda x, hook: x), "a raw hook is active"),
        (hooks.ablate_head(0, 0), ""),
    ]:
        with model.hooks(hook):
            record = paths_of(patching.layer_sweep, model, D1[:2])
        assert [entry["cause"] for entry in record if entry["job"] == "patching"] == [cause]


def longrope():
    torch.manual_seed(0)
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [6.0] * 4}
    sizes = {name: getattr(CONFIGS["llama"](), name) for name in ("vocab_size", "hidden_size", "initializer_range")}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48, "pad_token_id": 0}
    limits = {"max_position_embeddings": 128, "original_max_position_embeddings": 16, "eos_token_id": 0}
    return transformers.Phi3ForCausalLM(transformers.Phi3Config(**sizes, **limits, rope_parameters=rope)).eval()


@pytest.mark.parametrize("backend", BACKENDS)
def test_with_longrope_each_row_is_as_it_is_alone(backend):
    model, plain = dialoc.HookedModel(longrope(), tokenizer(), backend=backend), longrope()
    pairs = dialoc.Contrast("x", [("Jeg vet ikke hva de sa.", "Eg veit ikkje kva dei sa."), *D1[1:3]])
    texts = pairs.texts_a + pairs.texts_b
    ids = model.tokenize(texts)
    assert min(map(len, ids)) < 15 < 17 < max(map(len, ids))
    for ours, tokens in zip(model.logits(texts), ids, strict=True):
        torch.testing.assert_close(ours, plain_logits(plain, tokens), atol=1e-4, rtol=1e-4)
    assert model.logprob(texts) == pytest.approx([plain_logprob(plain, [0], tokens) for tokens in ids], abs=1e-3)
    assert patching.layer_sweep(model, pairs).transfer == pytest.approx(plain_transfer(plain, pairs), abs=1e-3)
    assert behaviour.gap(model, pairs).to_frame()["bits_a"][0] == pytest.approx(
        -model.logprob(texts[0]) / 0.693147, 1e-4
    )

    for tokens in ids:  # the short ones pass the limit on the way
        for _ in range(10):
            tokens.append(int(plain_logits(plain, tokens)[-1].argmax()))
    expected = [tokenizer().decode(tokens[-10:]).partition("<|endoftext|>")[0] for tokens in ids]
    assert model.generate(texts, max_new_tokens=10) == expected
    assert patching.layer_sweep(model, pairs[:1]).method == "forks"
