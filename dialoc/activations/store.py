"""The activation store: one safetensors file for each sentence, written atomically."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from dialoc import files
from dialoc.errors import DialocError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_ABOUT = "about.json"
_SPARE_BYTES = 64 * 2**20
_CHECKSUM = "checksum"
_HASHED_AT_ONCE = 2**22  # elements: a 16-bit weight is hashed by its float32 values


def root() -> Path:
    return files.cache_folder("activations")


def fingerprint(tensors: Mapping[str, Tensor]) -> bytes:
    hashed = xxhash.xxh3_128()
    for name, tensor in sorted(tensors.items()):
        hashed.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
        for part in tensor.detach().reshape(-1).split(_HASHED_AT_ONCE):
            hashed.update(part.contiguous().view(torch.uint8).cpu().numpy().data)
    return hashed.digest()


def _checksum(name: str, tensors: Mapping[str, Tensor]) -> Tensor:
    return torch.tensor(
        list(fingerprint({f"{name}/{key}": value for key, value in tensors.items()})), dtype=torch.uint8
    )


class Shelf:
    """The entries of one model, set of hook points and kind of pooling."""

    def __init__(self, folder: Path, about: Mapping[str, Any]) -> None:
        self._about = {"format_version": FORMAT_VERSION, **about}
        self._folder = folder / files.digest({k: v for k, v in self._about.items() if k != "model"})[:24]

    def _path(self, key: object) -> Path:
        return self._folder / f"{files.digest(key)[:32]}.safetensors"

    def __contains__(self, key: object) -> bool:
        return self._path(key).exists()

    def get(self, key: object) -> dict[str, Tensor] | None:
        path = self._path(key)
        try:
            entry = load(path.read_bytes())
            if torch.equal(entry.pop(_CHECKSUM), _checksum(path.name, entry)):
                return entry
        except FileNotFoundError:
            return None
        except (SafetensorError, KeyError):
            pass
        log.warning("The stored activations in %s are damaged, and will be computed again.", path)
        path.unlink(missing_ok=True)
        return None

    def put(self, key: object, entry: Mapping[str, Tensor]) -> None:
        if not (self._folder / _ABOUT).exists():
            files.write_json(self._folder / _ABOUT, self._about)
        path, copies = self._path(key), {name: value.contiguous().clone() for name, value in entry.items()}
        files.write_bytes(path, save(copies | {_CHECKSUM: _checksum(path.name, copies)}))

    def check_room(self, size: int) -> None:
        existing = next(folder for folder in self._folder.absolute().parents if folder.exists())
        free = shutil.disk_usage(existing).free
        if size and size + _SPARE_BYTES > free:
            raise DialocError(
                f"These activations need {size / 2**30:.2f} GiB, and the disk of {existing} has "
                f"{free / 2**30:.2f} GiB free. Run `dialoc store clear`, or point DIALOC_CACHE at a larger disk."
            )


def shelves() -> list[dict[str, Any]]:
    """What the store holds, for people."""
    found = []
    for about in sorted(root().glob(f"*/{_ABOUT}")):
        sizes = [path.stat().st_size for path in about.parent.glob("*.safetensors")]
        found.append(files.read_json(about) | {"folder": about.parent, "entries": len(sizes), "bytes": sum(sizes)})
    return found
