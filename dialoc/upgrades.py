"""The formats of earlier releases, brought up to date as they load. The files themselves stay as they are."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dialoc.contrasts.templates import escaped

log = logging.getLogger(__name__)


def _taken(rows: int, settings: Mapping[str, Any]) -> str:
    limit, sample, longest = (settings.get(name) for name in ("limit", "sample", "longest"))
    among = f", with at most {longest} characters in a sentence" if longest else ""
    if sample == rows != limit:
        return f"{rows:,} pairs, drawn at random{among}"
    return f"{'the first ' * bool(limit and rows >= limit)}{rows:,} pairs{among}"


def run_record(record: dict[str, Any]) -> dict[str, Any]:
    """`format_version` is kept, since it says whether the folder has checksums."""
    data = record.setdefault("data", {})
    if "identity" not in record:  # format 1 lists other inputs among the data, and has only its findings' sentences
        inputs = {name: data.pop(name)["sha256"] for name in list(data) if "audit" not in data[name]}
        record["identity"] = {"method_version": 1, "inputs": inputs}
        record["findings"] = record.get("findings") or record.get("differences", [])
    for about in data.values():
        about.setdefault("taken", _taken(about["rows"], record["settings"]))
    for about in record.get("circuits", {}).values():
        about.setdefault("model", {"name": record["model"]["id"]})
    return record


def _with_literal_templates(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _with_literal_templates(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_literal_templates(item, key) for item in value]
    is_wording = key in ("template", "choices") and isinstance(value, str)
    return escaped(value, is_template=key == "template") if is_wording else value


def study(tables: dict[str, Any], path: Path) -> dict[str, Any]:
    """Before format 3, a template has no escapes, and names no column."""
    upgraded = _with_literal_templates(tables) if tables.get("format_version", 1) < 3 else tables
    if upgraded != tables:
        log.warning("In %s, \\n and {NAME} stay text. For line breaks and columns, set format_version = 3.", path)
    return upgraded


def training_record(record: dict[str, Any], weight: float, has_template: bool) -> dict[str, Any]:
    """In format 1, lambda was always the recipe's `weight`, and a chat template was used if there was one."""
    implied = {"penalty_weight": weight, "chat": has_template}
    return record | {name: value for name, value in implied.items() if record.get(name) is None}


def training_precision(recorded: str | None, asked: str, gpu_allows_bfloat16: bool) -> str:
    """Format 1 records none, and its `auto` was bfloat16 on any GPU that allowed it, even emulated."""
    automatic = "bfloat16" if gpu_allows_bfloat16 else "float32"
    return recorded or (automatic if asked == "auto" else asked)
