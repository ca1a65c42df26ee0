"""From a model's name to where it is and which weights it holds. Nothing here imports torch."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dialoc import files
from dialoc.errors import DialocError, first_line, is_out_of_memory, unknown
from dialoc.pins import pinned

_QWEN_SIZES = ("0.5B", "1.5B", "3B", "7B", "14B")
ALIASES = {
    **{f"qwen2.5-{size.lower()}": f"Qwen/Qwen2.5-{size}-Instruct" for size in _QWEN_SIZES},
    **{f"qwen2.5-{size.lower()}-base": f"Qwen/Qwen2.5-{size}" for size in _QWEN_SIZES},
    "qwen3-14b": "Qwen/Qwen3-14B",
    "gemma3-1b": "google/gemma-3-1b-pt",
    "aya-expanse-8b": "CohereLabs/aya-expanse-8b",
    "jais2-8b": "inceptionai/Jais-2-8B-Chat",
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "smollm2-135m-base": "HuggingFaceTB/SmolLM2-135M",
    "smollm3-3b": "HuggingFaceTB/SmolLM3-3B",
    "gpt2": "openai-community/gpt2",
    "distilgpt2": "distilbert/distilgpt2",
}
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_FIRST_JAIS = ("jais-family-", "inceptionai/jais-family-")
_WEIGHT_FILES = (".safetensors", ".json", ".model", ".txt", ".jinja", ".py")
_QUICK_TO_HASH = 2**24  # bytes
_CLOCK_TICK_NS = 2 * 10**9  # of the coarsest file systems


@dataclass(frozen=True)
class Checkpoint:
    name: str  # short, for folders and legends
    location: str  # a hub id or a folder
    revision: str  # the hub's commit, or a hash of the folder's contents
    base: "Checkpoint | None" = None  # set for a PEFT adapter

    @property
    def is_folder(self) -> bool:
        return Path(self.location).is_dir()

    @property
    def commit(self) -> str | None:
        return None if self.is_folder else self.revision

    @property
    def digest(self) -> str:
        """Stands for all of the weights, an adapter's base included."""
        return files.digest([self.revision, self.base.digest]) if self.base else self.revision

    def check_unchanged(self) -> None:
        """A hub's commit cannot change, but a folder can."""
        if self.is_folder and _in_folder(Path(self.location))[0].revision != self.revision:
            raise DialocError(f"The files in {self.location} changed after this command began. Repeat it.")


def _reason(location: str, error: Exception) -> str:
    from huggingface_hub import errors as hub_errors

    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    if any(isinstance(cause, hub_errors.GatedRepoError) for cause in causes):
        return f"it is gated. Accept its terms at huggingface.co/{location}, then run `hf auth login`"
    if isinstance(error, hub_errors.RemoteEntryNotFoundError):
        return f"the hub's copy lacks a file that is needed, such as {CONFIG}"
    if statuses & {401, 404}:
        return "the hub has no such model, or it is private. Check the id, or run `hf auth login`"
    if 403 in statuses:
        return "the hub refused access (403). Check your token and network, or pass a local folder"
    if 429 in statuses:
        return "the hub has had too many requests from you (429). Wait a few minutes, or run `hf auth login`"
    if failures := [status for status in range(500, 600) if status in statuses]:
        return f"the hub is failing ({failures[0]}). Try again later, or pass a local folder"
    if any(isinstance(cause, hub_errors.LocalEntryNotFoundError) for cause in causes):
        return "the hub cannot be reached, and it is not cached. Check the network, or pass a local folder"
    if "trust_remote_code" in str(error):
        return "it runs code of its own. Read that code, then pass --trust-remote-code"
    if isinstance(error, ImportError) and (error.name or "").startswith("transformers"):
        return f"its own code needs an older transformers ({first_line(error).partition(' (')[0]})"
    return first_line(error).rstrip(".")


@contextmanager
def explaining(location: str) -> Iterator[None]:
    """Turns the errors of the hub and of transformers into one message each."""
    try:
        yield
    except Exception as error:
        if isinstance(error, DialocError) or is_out_of_memory(error):
            raise
        raise DialocError(f"Cannot load the model {location}: {_reason(location, error)}.") from error


def remembered_digest(path: Path) -> str:
    """Hashing gigabytes takes as long as loading them, so a large file's hash is kept until the file changes."""
    status = path.stat()
    if status.st_size < _QUICK_TO_HASH:
        return files.file_digest(path)
    state = [path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = files.cache_folder("digests") / files.digest(state)[:32]
    with suppress(OSError, ValueError):
        return json.loads(note.read_bytes())
    # A file that was written just now could change again without its times moving.
    settled = time.time_ns() - status.st_ctime_ns > _CLOCK_TICK_NS
    digest = files.file_digest(path)
    if settled:
        with suppress(DialocError):  # a cache that cannot be written only costs time
            files.write_json(note, digest)
    return digest


def _in_folder(folder: Path) -> tuple[Checkpoint, Path]:
    configs = [folder / name for name in (ADAPTER_CONFIG, CONFIG) if (folder / name).exists()]
    if not configs:
        raise DialocError(f"{folder} is not a Hugging Face model folder: it has no {CONFIG}.")
    contents = {path.name: remembered_digest(path) for path in folder.iterdir() if path.suffix in _WEIGHT_FILES}
    folder = folder.resolve()
    short = "-".join(folder.parts[-3:-1]) if folder.name == "model" else folder.name
    return Checkpoint(short, str(folder), files.digest(contents)), configs[0]


def _config_on_hub(location: str, revision: str | None) -> Path:
    from huggingface_hub import errors as hub_errors, hf_hub_download, try_to_load_from_cache

    with explaining(location):
        try:
            return Path(hf_hub_download(location, CONFIG, revision=revision))
        except hub_errors.EntryNotFoundError as error:
            unreachable = isinstance(error, hub_errors.LocalEntryNotFoundError)
            if unreachable and not isinstance(try_to_load_from_cache(location, ADAPTER_CONFIG), str):
                raise
            return Path(hf_hub_download(location, ADAPTER_CONFIG, revision=revision))


def _on_hub(name: str) -> tuple[Checkpoint, Path]:
    location = ALIASES.get(name.lower(), name)
    if name.lower().startswith(_FIRST_JAIS):
        raise DialocError(
            f"{name} runs code of its own that needs functions which transformers 5 removed. Try jais2-8b."
        )
    if name.startswith((".", "/", "~")) or location.count("/") > 1:
        raise DialocError(f"There is no model folder {name}.")
    if "/" not in location:
        raise DialocError(f"{unknown('model', name, ALIASES)} A hub id (owner/name) or a folder works too.")
    config = pinned(_config_on_hub, location, None)
    short = name.lower() if name.lower() in ALIASES else name.split("/")[1]
    return Checkpoint(short, location, config.parent.name), config


def locate(name: str) -> Checkpoint:
    """Finds an alias, a hub id or a folder. It downloads no weights."""
    folder = Path(name).expanduser()
    found, config = _in_folder(folder) if name.lower() not in ALIASES and folder.is_dir() else _on_hub(name)
    if config.name != ADAPTER_CONFIG:
        return found
    adapter = files.read_json(config)
    base = adapter.get("base_model_name_or_path")
    if not base:
        raise DialocError(f"{config} does not name its base model. Set base_model_name_or_path there.")
    if adapter.get("revision") and not Path(base).is_dir():  # the commit of the base that it was trained on
        return replace(
            found, base=Checkpoint(base, base, pinned(_config_on_hub, base, adapter["revision"]).parent.name)
        )
    return replace(found, base=locate(base))


def arithmetic_of(dtype: str, remote: object) -> str:
    """The type that a model computes in. NDIF's models are its own, and run in 16 bits."""
    if dtype != "auto":
        return dtype
    return "bfloat16" if remote is True else "float32"
