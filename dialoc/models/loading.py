"""Loading weights."""

import logging
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from dialoc import files
from dialoc.errors import DialocError, check_choice
from dialoc.models.hooked import BackendName, HookedModel
from dialoc.models.sources import DTYPES, ModelSource, Remote, device_memory, explaining, resolve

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
    placement: dict[str, Any] = {"device_map": None if source.device == "cpu" else source.device}
    if source.device_map:
        placement = {"device_map": source.device_map, "offload_folder": files.cache_folder("offload") / source.revision}
    else:
        check_fits(source, source.weight_bytes, f"{smaller} Or spread it with --device-map auto.")
    with explaining(source.location):
        model, report = AutoModelForCausalLM.from_pretrained(
            source.location,
            dtype=DTYPES[source.dtype],
            use_safetensors=True if Path(source.location).is_dir() else None,
            output_loading_info=True,
            **placement,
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
    backend = "nnsight" if source.device_map or source.remote else backend
    if backend == "lens" and source.config.model_type == "jais":
        raise DialocError(f"TransformerLens has no adapter for {source.name}. Use --backend nnsight.")
    tokenizer = source.tokenizer()
    if source.remote is True:
        with torch.device("meta"):  # the module tree alone
            options = {"dtype": DTYPES[source.dtype], "trust_remote_code": source.trust_remote_code}
            model = AutoModelForCausalLM.from_config(source.config, **options)
    else:
        log.info(
            "Loading %s in %s on %s.",
            source.name,
            source.dtype,
            "several devices" if source.device_map else source.device,
        )
        model = load_weights(source)
    return HookedModel(model, tokenizer, backend=backend, batch_tokens=batch_tokens, remote=source.remote)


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
    """Loads an alias, a hub id, a Hugging Face folder or a PEFT adapter folder.

    `dtype="auto"` is float32 where the weights fit comfortably, else bfloat16. `batch_tokens` caps the
    tokens in one pass; it changes speed and memory, and no result. `device_map` is that of transformers.
    `remote=True` runs on NDIF, and "local" in nnsight's simulation of it. Both options use the nnsight backend.
    """
    source = resolve(
        str(name), device=device, dtype=dtype, trust_remote_code=trust_remote_code, device_map=device_map, remote=remote
    )
    if dtype == "auto" and source.dtype != "float32" and not remote:
        log.warning("%s is too large for float32 here, so it runs in %s.", source.name, source.dtype)
    return open_source(source, backend, batch_tokens)
