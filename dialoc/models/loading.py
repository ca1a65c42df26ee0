"""From a model's name to a `HookedModel`."""

import logging
from pathlib import Path
from typing import Any

import torch

from dialoc.errors import check_choice
from dialoc.models.hooked import BackendName, HookedModel
from dialoc.models.sources import DTYPES, ModelSource, Remote, resolve
from dialoc.models.weights import load_weights as load_weights

log = logging.getLogger(__name__)


def open_source(source: ModelSource, backend: BackendName, batch_tokens: int | None) -> HookedModel:
    check_choice("backend", backend, ("lens", "nnsight"))
    backend = "nnsight" if source.device_map or source.remote else backend
    tokenizer = source.tokenizer()
    if source.remote is True:
        with torch.device("meta"):  # the module tree alone
            model = source.model_class._from_config(source.config, dtype=DTYPES[source.dtype])
    else:
        place = "several devices" if source.device_map else source.device
        log.info("Loading %s in %s on %s.", source.name, source.dtype, place)
        model = load_weights(source)
    hooked = HookedModel(model, tokenizer, backend=backend, batch_tokens=batch_tokens, remote=source.remote)
    hooked.checkpoint = source.checkpoint
    return hooked


def load_model(
    name: str | Path,
    *,
    backend: BackendName = "lens",
    device: str = "auto",
    dtype: str = "auto",
    batch_tokens: int | None = None,
    trust_remote_code: bool = False,
    device_map: str | dict[str, Any] | None = None,
    remote: Remote = False,
) -> HookedModel:
    """Loads a causal language model.

    Args:
        name: An alias, a hub id, or the folder of a Hugging Face model or a PEFT adapter.
        backend: "lens" for TransformerLens's bridge, or "nnsight".
        device: "cpu", "cuda", "cuda:N" or "mps". "auto" takes a GPU if there is one.
        dtype: "auto" computes in float32, and leaves a large model's 16-bit weights as they are stored.
            "float32" always copies them to float32. "bfloat16" and "float16" are not exact.
        batch_tokens: The most tokens in one pass. It changes speed and memory, and no result.
        trust_remote_code: Allows a model to run code of its own.
        device_map: Spreads the model as transformers does. It uses the nnsight backend.
        remote: True runs on NDIF, and "local" in nnsight's simulation of it. It uses the nnsight backend.
    """
    source = resolve(
        str(name), device=device, dtype=dtype, trust_remote_code=trust_remote_code, device_map=device_map, remote=remote
    )
    return open_source(source, backend, batch_tokens)
