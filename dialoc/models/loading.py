"""Loading weights."""

import logging
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

from dialoc.errors import DialocError, check_choice
from dialoc.models.hooked import BackendName, HookedModel
from dialoc.models.sources import DTYPES, ModelSource, device_memory, explaining, resolve

log = logging.getLogger(__name__)


def check_fits(source: ModelSource, needed: int, remedy: str) -> None:
    free, _ = device_memory(source.device)
    if needed > free:
        raise DialocError(
            f"{source.name} needs {needed / 2**30:.1f} GiB in {source.dtype}, and {source.device} has "
            f"{free / 2**30:.1f} GiB of memory free. {remedy}"
        )


def load_weights(source: ModelSource) -> Any:
    """The plain Hugging Face model, with any adapter merged in."""
    if source.base:
        from peft import PeftModel  # slow to import

        base = load_weights(source.base)
        if not (Path(source.location) / "adapter_model.safetensors").exists():
            raise DialocError(f"{source.location} has no adapter_model.safetensors, and pickles are not loaded.")
        with explaining(source.location):
            return PeftModel.from_pretrained(base, source.location).merge_and_unload()
    smaller = "Use --dtype bfloat16 or a smaller model." if source.dtype == "float32" else "Use a smaller model."
    check_fits(source, source.weight_bytes, smaller)
    with explaining(source.location):
        model, report = AutoModelForCausalLM.from_pretrained(
            source.location,
            dtype=DTYPES[source.dtype],
            device_map=None if source.device == "cpu" else source.device,
            use_safetensors=True if Path(source.location).is_dir() else None,
            output_loading_info=True,
            **source.hub_options,
        )
    if missing := sorted(report["missing_keys"]):
        raise DialocError(
            f"{source.location} lacks {len(missing)} of its weights, such as {missing[0]}, "
            "which would be left random. Save or download the model again."
        )
    return model


def open_source(source: ModelSource, backend: BackendName, batch_tokens: int | None) -> HookedModel:
    check_choice("backend", backend, ("lens", "nnsight"))
    if backend == "lens" and source.config.model_type == "jais":
        raise DialocError(f"TransformerLens has no adapter for {source.name}. Use --backend nnsight.")
    tokenizer = source.tokenizer()
    log.info("Loading %s in %s on %s.", source.name, source.dtype, source.device)
    return HookedModel(load_weights(source), tokenizer, backend=backend, batch_tokens=batch_tokens)


def load_model(
    name: str | Path,
    *,
    backend: BackendName = "lens",
    device: str = "auto",
    dtype: str = "auto",
    batch_tokens: int | None = None,
    trust_remote_code: bool = False,
) -> HookedModel:
    """Loads an alias, a hub id, a Hugging Face folder or a PEFT adapter folder.

    `dtype="auto"` is float32 where the weights fit comfortably, else bfloat16. `batch_tokens` caps the
    tokens in one pass; it changes speed and memory, and no result.
    """
    source = resolve(str(name), device=device, dtype=dtype, trust_remote_code=trust_remote_code)
    if dtype == "auto" and source.dtype != "float32":
        log.warning("%s is too large for float32 here, so it runs in %s.", source.name, source.dtype)
    return open_source(source, backend, batch_tokens)
