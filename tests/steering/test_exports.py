import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from safetensors.torch import load_file

import dialoc
from dialoc import DialocError
from dialoc.direction import Direction
from dialoc.models.layout import padded
from dialoc.results.findings import finding
from dialoc.stats import Estimate
from dialoc.steering import Remedy, lora
from dialoc.steering.cards import Measured
from dialoc.steering.exports import about_model, export
from tests.support import BACKENDS, chat_tokenizer, contents, need, plain_model, save_model, tokenizer, twins

TEXT = "Jeg vet ikke hva hun"
# Runs each card's own code, and keeps the scores of the first token that its model would write.
WITHOUT_DIALOC = f"""
import contextlib, pathlib, sys, torch
sys.modules["dialoc"] = None
for folder in sys.argv[1:]:
    with contextlib.chdir(folder):
        code = pathlib.Path("README.md").read_text().split("```")[1].removeprefix("python")
        exec(code.replace('"The"', {TEXT!r}.__repr__()).replace("=40", "=1"), used := {{}})
        options = dict(max_new_tokens=1, output_scores=True, return_dict_in_generate=True)
        scores = used["model"].float().generate(**used["inputs"], **options).scores[0][0]
    torch.save(scores, folder + ".pt")
"""


def every_remedy(model):
    torch.manual_seed(0)
    adapter = {name: torch.randn_like(each) / 9 for name, each in lora._untrained(model, [0, 2], np.random).items()}
    remedies = [
        Remedy("prompt", 1, texts=["Skriv på «nynorsk»."]),
        Remedy("examples", 2, texts=["Eg veit.", "Ho kjem.", "Unused."]),
        Remedy("bias", 2.5, tensors={"tokens": torch.tensor([3, 77, 400])}),
        Remedy("vector", 3, layers=[1], tensors={"vector": torch.randn(32)}),
        Remedy("heads", 3, layers=[0, 2], tensors={"heads": torch.tensor([[2, 1], [0, 3], [2, 2]])}),
        Remedy("lora", 2, "circuit", [0, 2], tensors=adapter),
    ]
    return [replace(remedy, origin=model.signature) for remedy in remedies]


def measured(model, remedies, variety="Nynorsk"):
    about = about_model(model) | {"sides": ["Bokmål", variety, "", True], "pairs": {"training": 9, "held_out": 9}}
    about["seed"] = 0
    said = finding(variety, "", "it works for {name}.", Estimate(), name=variety)
    return [Measured(remedy, said, said, about) for remedy in remedies]


def last_logits(model, remedy):
    with remedy.applied(model):
        prompt = model.encoder.prompt(f"{remedy.lead} {TEXT}".strip())
        return model.readout(model.final_residual(padded([prompt]))[0, -1])


@pytest.mark.slow
def test_each_export_gives_dialocs_logits_in_a_process_without_it():
    expected = {}
    for architecture, dtype in [("llama", torch.bfloat16), ("gpt2", torch.float32), ("gemma3", torch.float32)]:
        source = save_model(Path(f"tiny-{architecture}"), architecture, dtype=dtype)
        models, before = [dialoc.load_model(source, backend=backend) for backend in BACKENDS], contents(source)
        remedies = every_remedy(models[0])
        for remedy, path in zip(remedies, export(measured(models[0], remedies), Path(f"{source}-fix")), strict=True):
            expected[path], by_other_backend = (last_logits(model, remedy) for model in models)
            torch.testing.assert_close(by_other_backend, expected[path], atol=1e-3, rtol=0)
            assert (expected[path] - last_logits(models[0], Remedy())).abs().max() > 0.3, path
        assert contents(source) == before
        assert {each.dtype for each in load_file(f"{source}-fix/heads/model.safetensors").values()} == {dtype}
    for part in (plain_model(), chat_tokenizer()):
        part.save_pretrained("talker")
    talker, seeing = dialoc.load_model("talker"), dialoc.load_model(save_model(Path("seer"), "llava-vision"))
    with talker.chat("Svar 'kort'."):
        for model, remedy in ((talker, every_remedy(talker)[0]), (seeing, every_remedy(seeing)[-1])):
            (path,) = export(measured(model, [remedy]), Path("other-fix"))
            expected[path] = last_logits(model, remedy)
    subprocess.run([sys.executable, "-c", WITHOUT_DIALOC, *expected], check=True)
    for path, logits in expected.items():
        rounding = 0.1 if "llama" in str(path) and path.name in ("heads", "lora") else 1e-3
        torch.testing.assert_close(torch.load(f"{path}.pt"), logits, atol=rounding, rtol=0, msg=str(path))
    for kind in ("heads", "lora"):
        again = last_logits(dialoc.load_model(f"tiny-gpt2-fix/{kind}"), Remedy())
        torch.testing.assert_close(again, expected[Path("tiny-gpt2-fix", kind)], atol=1e-3, rtol=0)


def test_an_export_replaces_nothing_and_leaves_nothing_half_written(tiny):
    source = shutil.copytree(tiny, "fix/heads")
    model, before = dialoc.load_model(source), contents("fix")
    every = measured(model, every_remedy(model))
    with pytest.raises(DialocError, match="in the way"):
        export(every, Path("fix"))
    assert contents("fix") == before
    with pytest.raises(DialocError, match="under hooks"), every[3].remedy.applied(model):
        export(measured(model, [every[0].remedy]), Path("new"))
    assert export(every[2:4], Path("new")) == export(every[2:4], Path("new"))
    with pytest.raises(DialocError, match="in the way"):
        export([every[2]._replace(remedy=replace(every[2].remedy, strength=1))], Path("new"))
    with pytest.raises(DialocError, match="changed in memory"):
        export([every[4]._replace(remedy=replace(every[4].remedy, origin=twins("gpt2")[0].signature))], Path("new"))
    save_model(source, seed=1)
    with pytest.raises(DialocError, match="not those that"):
        export(every[5:], Path("new"))
    assert sorted(path.name for path in Path("new").iterdir()) == ["bias", "vector"]
    with pytest.raises(DialocError, match="load_model"):
        export(measured(dialoc.HookedModel(plain_model(), tokenizer()), [every[0].remedy]), Path("new"))


def test_a_users_text_stays_text_on_the_card(tiny):
    name, model = "<b>x</b> [a](b) *y* `z`\n# http://a.b", dialoc.load_model(tiny)
    (path,) = export(measured(model, every_remedy(model)[:1], name), Path("fix"))
    parts = MarkdownIt().parse((path / "README.md").read_text())
    assert {child.type for part in parts for child in part.children or []} == {"text", "softbreak"}
    assert " ".join(name.split()) in parts[1].children[0].content


def write_gguf(model, path):
    """llama.cpp turns neighbouring numbers of a head together, and transformers the two halves."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokenizer().convert_ids_to_tokens(range(config.vocab_size)))
    merges = json.loads(tokenizer().backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges(list(map(" ".join, merges)))
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("layer", [1, 2, 3])
def test_llama_cpp_adds_the_control_vector_at_the_right_layer(layer, tiny):
    need(shutil.which("llama-debug"), "llama.cpp")
    model = dialoc.load_model(tiny)
    remedy = replace(every_remedy(model)[3], layers=[layer])
    (folder,) = export(measured(model, [remedy]), Path("fix"))
    write_gguf(plain_model(), "tiny.gguf")
    line = [
        "llama-debug",
        "-m",
        "tiny.gguf",
        "-p",
        TEXT,
        "--save-logits",
        "--logits-output-dir",
        "logits",
        "-t",
        "1",
    ]
    subprocess.run([*line, "--control-vector", folder / "control-vector.gguf"], check=True, capture_output=True)
    theirs = torch.from_numpy(np.fromfile("logits/llamacpp-tiny.bin", dtype=np.float32))
    gaps = []
    for tried in range(model.n_layers):
        with replace(remedy, layers=[tried]).applied(model):
            gaps.append(float((model.logits(TEXT)[-1] - theirs).abs().max()))
    assert gaps.pop(layer) < 0.01 and min(gaps) > 0.05


def test_a_vector_after_the_first_block_has_no_gguf_and_the_card_says_so(tiny):
    model = dialoc.load_model(tiny)
    (folder,) = export(measured(model, [replace(every_remedy(model)[3], layers=[0])]), Path("fix"))
    assert not list(folder.glob("*.gguf")) and "cannot add a vector after block 0" in (folder / "README.md").read_text()
    assert Direction.load(folder / "direction.safetensors").layer == 0
