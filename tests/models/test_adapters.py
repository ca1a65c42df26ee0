import copy
import hashlib
import os
import re
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, get_peft_model

import dialoc
from tests.support import plain_logits, save_model, scarce_memory, stock_model, tokenizer

TEXT = "Jeg vet ikke"


def adapted(base, folder, added=0, **options):
    """Saves an adapter, and returns PEFT's own logits with it."""
    model, own = stock_model(base), copy.deepcopy(tokenizer())
    torch.manual_seed(0)
    if added:
        own.add_tokens([f"<{n}>" for n in range(added)])
        own.save_pretrained(folder)
        model.resize_token_embeddings(len(own), mean_resizing=False)
    model = get_peft_model(model, LoraConfig(r=2, **options)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return plain_logits(model, own(TEXT + "<1>")["input_ids"])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("memory", [nullcontext, scarce_memory])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"], "use_dora": True},
        {"target_modules": ["v_proj"], "added": 2},
        {"target_modules": ["v_proj"], "added": 2, "modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["v_proj"], "trainable_token_indices": [5, 40]},
    ],
    ids=str,
)
def test_an_adapter_on_a_tied_model_gives_pefts_logits(options, memory, tmp_path):
    base = save_model(tmp_path / "base", "cohere", dtype=torch.bfloat16)
    assert stock_model(base).config.tie_word_embeddings
    expected = adapted(base, tmp_path / "adapter", **options)
    with memory():
        model = dialoc.load_model(tmp_path / "adapter", device="cpu")
    torch.testing.assert_close(model.logits(TEXT + "<1>"), expected, atol=1e-4, rtol=1e-4)


def test_an_adapter_loads_from_a_hub(tiny, httpserver, tmp_path):
    torch.save(adapted(tiny, tmp_path / "adapter", target_modules=["q_proj"]), "expected.pt")
    commit = "a" * 40
    for path in (tmp_path / "adapter").iterdir():
        etag = hashlib.sha256(path.read_bytes()).hexdigest()
        for revision in ("main", commit):
            request = httpserver.expect_request(f"/lab/tuned/resolve/{revision}/{path.name}")
            request.respond_with_data(path.read_bytes(), headers={"X-Repo-Commit": commit, "ETag": etag})
    httpserver.expect_request(re.compile(".*")).respond_with_data("", 404, {"X-Error-Code": "EntryNotFound"})
    script = f"""
import dialoc, torch
logits = dialoc.load_model("lab/tuned", device="cpu", backend="nnsight").logits({TEXT + "<1>"!r})
torch.testing.assert_close(logits, torch.load("expected.pt"), atol=1e-4, rtol=1e-4)
"""
    hub = {"HF_ENDPOINT": httpserver.url_for("").rstrip("/"), "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    (tmp_path / "load.py").write_text(script)
    subprocess.run([sys.executable, "load.py"], env=os.environ | hub, check=True)
