"""`checksums.json`: which files of a folder a run wrote, and what they held."""

import json
from collections.abc import Mapping
from pathlib import Path

from dialoc import files

NAME = "checksums.json"
_FORMAT_VERSION = 1
_LARGEST_HASHED = 2**24  # bytes. Hashing a fine-tuned model would take as long as loading it


def checksum(path: Path) -> str:
    size = path.stat().st_size
    if size > _LARGEST_HASHED and path.suffix not in (".csv", ".json"):
        return f"{size} bytes"
    return files.file_digest(path)


def write(folder: Path, by_name: Mapping[str, str | None]) -> None:
    """None stands for a file or folder that is not finished."""
    files.write_json(folder / NAME, {"format_version": _FORMAT_VERSION, "run_files": by_name})


def read(folder: Path) -> dict[str, str | None] | None:
    """None if the list is missing, damaged, or not dialoc's."""
    try:
        return dict(json.loads((folder / NAME).read_bytes())["run_files"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def changed(folder: Path, listed: Mapping[str, str | None]) -> list[str]:
    """The listed files that are missing, or are not as they were written."""
    return [name for name, was in listed.items() if not (folder / name).is_file() or checksum(folder / name) != was]
