"""What the benchmarks share: models, timing and memory."""

import copy
import platform
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from dialoc import HookedModel
from dialoc.models.products import cpu_name
from dialoc.models.sources import resolve
from dialoc.models.weights import load_weights

QWEN_SHAPE = "qwen2.5-1.5b-shape"


def stock_model(name: str, device: str):
    """A plain float32 Hugging Face model and its tokenizer."""
    source = resolve("smollm2-135m" if name == QWEN_SHAPE else name, device=device, dtype="float32")
    if name != QWEN_SHAPE:
        return load_weights(source).requires_grad_(False), source.tokenizer()
    config = Qwen2Config(
        num_hidden_layers=28,
        hidden_size=1536,
        intermediate_size=8960,
        num_attention_heads=12,
        num_key_value_heads=2,
        vocab_size=151_936,
        tie_word_embeddings=True,
        architectures=["Qwen2ForCausalLM"],
    )
    torch.manual_seed(0)
    with torch.device(source.device):
        return AutoModelForCausalLM.from_config(config).eval().requires_grad_(False), source.tokenizer()


def hooked_twin(model, tokenizer, backend: str = "lens") -> HookedModel:
    """A `HookedModel` on the same weight tensors, which leaves `model` stock."""
    shared = {id(parameter): parameter for parameter in model.parameters()}
    return HookedModel(copy.deepcopy(model, shared), tokenizer, backend=backend)


def timed(function, *args):
    """Seconds, and the result."""
    start = time.perf_counter()
    result = function(*args)
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start, result


@dataclass
class Peak:
    gib: float = 0.0


@contextmanager
def peak_memory(private: bool = False):
    """The most that the whole process holds in RAM during the block, sampled every 10 ms.

    `private` leaves out mapped files, which the system can drop at any time. On Linux that is RssAnon.
    """
    peak, done, process = Peak(), threading.Event(), psutil.Process()

    def watch():
        while not done.wait(0.01):
            held = process.memory_info()
            mapped = getattr(held, "shared", 0) if private else 0
            peak.gib = max(peak.gib, (held.rss - mapped) / 2**30)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


def describe(model) -> str:
    cpu = f"{cpu_name() or platform.machine()}, {torch.get_num_threads()} threads"
    hardware = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else cpu
    return f"{model.device} ({hardware}), torch {torch.__version__}"
