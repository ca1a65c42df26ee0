"""The record, beside each file that dialoc builds, of where its text came from."""

from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dialoc import files
from dialoc.errors import DialocError

FORMAT_VERSION = 2  # version 1 has no columns besides a pair's own fields
_UNSTATED: dict[str, Any] = {"sources": [], "versions": {}, "seed": None, "licence": "not stated"}


def record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.meta.json")


def file_source(path: Path) -> dict[str, Any]:
    return {"file": path.name, "sha256": files.file_digest(path)}


def extended(
    provenance: Mapping[str, Any], step: Mapping[str, Any], versions: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """With one more step of processing on record."""
    steps = [*provenance.get("steps", []), dict(step)]
    seed = step.get("seed") if provenance.get("seed") is None else provenance["seed"]
    return {
        **provenance,
        "steps": steps,
        "seed": seed,
        "versions": {**provenance.get("versions", {}), **(versions or {})},
    }


def save_with_record(path: Path, lines: Iterable[str], provenance: Mapping[str, Any]) -> None:
    with files.atomic(path) as temporary:
        try:
            with temporary.open("wb") as file:
                rows = sum(bool(file.write(f"{line}\n".encode())) for line in lines)
        except UnicodeEncodeError as error:
            raise DialocError(f"Cannot write {path}: the text holds half of a UTF-16 surrogate pair.") from error
        record = {"format_version": FORMAT_VERSION, "dialoc": version("dialoc"), "rows": rows}
        record |= {"sha256": files.file_digest(temporary), "provenance": _UNSTATED | dict(provenance)}
        files.write_json(record_path(path), record)


def read_provenance(path: Path) -> dict[str, Any]:
    """What the record beside the file says; without one, the file itself is the source."""
    source = file_source(path)
    if not record_path(path).exists():
        return {"sources": [source]}
    record = files.read_json(record_path(path))
    files.check_format(record_path(path), record.get("format_version"), FORMAT_VERSION)
    return record["provenance"] | ({} if record["sha256"] == source["sha256"] else {"edited_since": True})
