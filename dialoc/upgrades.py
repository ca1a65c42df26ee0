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


def _with_literal_templates(value: Any, is_template: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _with_literal_templates(item, key == "template") for key, item in value.items()}
    if isinstance(value, list):
        return [_with_literal_templates(item, is_template) for item in value]
    return escaped(value) if is_template and isinstance(value, str) else value


def study(tables: dict[str, Any], path: Path) -> dict[str, Any]:
    """Before format 3, a template has no escapes."""
    upgraded = _with_literal_templates(tables) if tables.get("format_version", 1) < 3 else tables
    if upgraded != tables:
        log.warning("In %s, a template's \\n stays two characters. For a line break, set format_version = 3.", path)
    return upgraded
