"""From a model's name to all that can be known without its weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import psutil
import torch
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer

from dialoc import files
from dialoc.errors import DialocError, check_choice, first_line, unknown

_QWEN_SIZES = ("0.5B", "1.5B", "3B", "7B", "14B")
ALIASES = {
    **{f"qwen2.5-{size.lower()}": f"Qwen/Qwen2.5-{size}-Instruct" for size in _QWEN_SIZES},
    **{f"qwen2.5-{size.lower()}-base": f"Qwen/Qwen2.5-{size}" for size in _QWEN_SIZES},
    "qwen3-14b": "Qwen/Qwen3-14B",
    "gemma3-1b": "google/gemma-3-1b-pt",
    "aya-expanse-8b": "CohereLabs/aya-expanse-8b",
    "jais-family-30b": "inceptionai/jais-family-30b-8k",
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-135m-base": "HuggingFaceTB/SmolLM2-135M",
    "gpt2": "openai-community/gpt2",
    "distilgpt2": "distilbert/distilgpt2",
}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
Remote = bool | Literal["local"]
_COMFORTABLE = 0.6  # the share of a device's memory that float32 weights may take under `auto`
_WEIGHT_FILES = (".safetensors", ".json", ".model", ".txt", ".jinja", ".py")


@dataclass(frozen=True)
class ModelSource:
    name: str  # short, for folders and legends
    location: str  # a hub id or a folder
    revision: str  # the hub's commit, or a hash of the folder's contents
    config: Any
    n_parameters: int
    device: str
    dtype: str
    trust_remote_code: bool
    device_map: Any = None
    remote: Remote = False
    base: "ModelSource | None" = None  # set for a PEFT adapter

    @property
    def n_layers(self) -> int:
        return self.config.get_text_config().num_hidden_layers

    @property
    def weight_bytes(self) -> int:
        return self.n_parameters * DTYPES[self.dtype].itemsize

    @property
    def hub_options(self) -> dict[str, Any]:
        revision = None if Path(self.location).is_dir() else self.revision
        return {"revision": revision, "trust_remote_code": self.trust_remote_code}

    def tokenizer(self) -> Any:
        if self.base and not (Path(self.location) / "tokenizer_config.json").exists():
            return self.base.tokenizer()
        with explaining(self.location):
            tokenizer = AutoTokenizer.from_pretrained(self.location, **self.hub_options)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise DialocError(f"{self.location} has no tokenizer files. Save the tokenizer beside the model.")
        return tokenizer


@contextmanager
def explaining(location: str) -> Iterator[None]:
    """Turns the errors of the hub and of transformers into one message each."""
    try:
        yield
    except (DialocError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
        if any(isinstance(cause, hub_errors.GatedRepoError) for cause in causes):
            reason = f"it is gated. Accept its terms at huggingface.co/{location}, then run `hf auth login`"
        elif statuses & {401, 404}:
            reason = "the hub has no such model, or it is private. Check the id, or run `hf auth login`"
        elif 403 in statuses:
            reason = "the hub refused access (403). Check your token and network, or pass a local folder"
        elif any(isinstance(cause, hub_errors.LocalEntryNotFoundError) for cause in causes):
            reason = "the hub cannot be reached, and it is not cached. Check the network, or pass a local folder"
        elif "trust_remote_code" in str(error):
            reason = "it runs code of its own. Read that code, then pass --trust-remote-code"
        else:
            reason = first_line(error).rstrip(".")
        raise DialocError(f"Cannot load the model {location}: {reason}.") from error


def pick_device(device: str) -> str:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if device == "auto":
        device = next(kind for kind, present in available.items() if present)
    if device == "cuda" and "LOCAL_RANK" in os.environ:
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    kind, _, index = device.partition(":")
    check_choice("device", kind, available)
    if not available[kind] or (index and not (index.isdigit() and int(index) < torch.cuda.device_count())):
        raise DialocError(f"This machine has no device {device!r}. Use --device cpu or --device auto.")
    return device


def device_memory(device: str) -> tuple[int, int]:
    """Free and total bytes."""
    if device.startswith("cuda"):
        return torch.cuda.mem_get_info(torch.device(device).index)
    memory = psutil.virtual_memory()
    return memory.available, memory.total


def _locate(name: str) -> tuple[str, str, str]:
    """The short name, the location and the revision."""
    folder = Path(name).expanduser()
    if name.lower() not in ALIASES and folder.is_dir():
        if not any((folder / file).exists() for file in ("config.json", "adapter_config.json")):
            raise DialocError(f"{folder} is not a Hugging Face model folder: it has no config.json.")
        contents = {path.name: files.file_digest(path) for path in folder.iterdir() if path.suffix in _WEIGHT_FILES}
        folder = folder.resolve()
        short = "-".join(folder.parts[-3:-1]) if folder.name == "model" else folder.name
        return short, str(folder), files.digest(contents)
    location = ALIASES.get(name.lower(), name)
    if name.startswith((".", "/", "~")) or location.count("/") > 1:
        raise DialocError(f"There is no model folder {name}.")
    if "/" not in location:
        raise DialocError(f"{unknown('model', name, ALIASES)} A hub id (owner/name) or a folder works too.")
    with explaining(location):
        revision = Path(hf_hub_download(location, "config.json")).parent.name
    return name.lower() if name.lower() in ALIASES else name.split("/")[1], location, revision


def _check_causal(location: str, config: Any) -> None:
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    declared = config.architectures or []
    if config.is_encoder_decoder or not (
        "AutoModelForCausalLM" in getattr(config, "auto_map", {})
        or any(name.endswith("ForCausalLM") for name in declared)
        or (causal and (causal.__name__ in declared or not declared))
    ):
        raise DialocError(
            f"{location} is a {', '.join(declared) or config.model_type}, not a causal language model. "
            "Choose a decoder-only model, such as smollm2-135m."
        )


def resolve(
    name: str,
    *,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    device_map: Any = None,
    remote: Remote = False,
) -> ModelSource:
    check_choice("dtype", dtype, ["auto", *DTYPES])
    device = "cpu" if remote else pick_device(device)
    short, location, revision = _locate(str(name))
    if remote is True and (Path(location).is_dir() or device_map):
        raise DialocError("NDIF runs its own copies of hub models, so --remote takes no folder and no --device-map.")
    if (adapter := Path(location) / "adapter_config.json").exists():
        options = {"trust_remote_code": trust_remote_code, "device_map": device_map, "remote": remote}
        base = resolve(files.read_json(adapter)["base_model_name_or_path"], device=device, dtype=dtype, **options)
        return replace(base, name=short, location=location, revision=files.digest([revision, base.revision]), base=base)
    with explaining(location):
        pinned = None if Path(location).is_dir() else revision
        config = AutoConfig.from_pretrained(location, revision=pinned, trust_remote_code=trust_remote_code)
        _check_causal(location, config)
        with torch.device("meta"):
            size = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code).num_parameters()
    if dtype == "auto":
        # By total and not free memory, so that the same command finds the same run folder tomorrow.
        memory = device_memory(device)[1] * (max(1, torch.cuda.device_count()) if device_map else 1)
        dtype = "float32" if 4 * size <= _COMFORTABLE * memory and remote is not True else "bfloat16"
    return ModelSource(short, location, revision, config, size, device, dtype, trust_remote_code, device_map, remote)
