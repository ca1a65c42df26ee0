"""Reading text, writing atomically, and hashing."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from dialoc.errors import DialocError

MAX_INPUT_BYTES = 256 * 2**20
TEMPORARY_SUFFIX = ".dialoc-tmp"


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("DIALOC_CACHE") or platformdirs.user_cache_dir("dialoc")) / name


def check_size(name: object, size: int) -> None:
    if size > MAX_INPUT_BYTES:
        raise DialocError(
            f"{name} holds {size / 2**20:,.0f} MiB, over the limit of {MAX_INPUT_BYTES // 2**20} MiB. "
            "Split it, or take a sample."
        )


def check_input(path: Path) -> None:
    if not path.is_file():
        raise DialocError(f"{path}: {'a folder, not a file' if path.is_dir() else 'no such file'}.")
    check_size(path, path.stat().st_size)


def decode(data: bytes, name: object) -> str:
    remedy = "Save it as UTF-8 (in Excel: CSV UTF-8)."
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DialocError(f"{name}, line {line}: the text is not UTF-8. {remedy}") from None
    if "\0" in text:
        raise DialocError(f"{name} holds NUL bytes, so it is not UTF-8 text. {remedy}")
    return text


def read_text(path: Path) -> str:
    check_input(path)
    return decode(path.read_bytes(), path)


def each_line(text: str) -> Iterator[str]:
    """Lines as `wc -l` counts them. A lone carriage return ends one only where most do, as on old Macs.

    `str.splitlines` would also break at U+2028, inside a sentence.
    """
    if text.count("\r") - text.count("\r\n") > text.count("\n"):
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return (match[0].rstrip("\r\n") for match in re.finditer("[^\n]*\n|[^\n]+", text))


def split_lines(text: str) -> list[str]:
    return list(each_line(text))


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise DialocError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None


def check_format(path: Path, found: object, newest: int) -> None:
    if not isinstance(found, int):
        raise DialocError(f"{path} has no format version, so dialoc did not write it.")
    if found > newest:
        raise DialocError(f"{path} has format {found}, newer than this dialoc reads ({newest}). Upgrade dialoc.")


def write_remedy(path: object) -> str:
    if Path(str(path)).is_relative_to(cache_folder("")):
        return "Point DIALOC_CACHE at a folder that can be written and has room."
    return "What was there is kept. When the folder can be written and has room, repeat the command."


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A temporary path, for a file or a folder, that replaces `path` once the block has ended well."""
    temporary = path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        temporary.replace(path)
    except OSError as error:
        raise DialocError(f"Cannot write {path}: {error.strerror or error}. {write_remedy(path)}") from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
        with suppress(OSError):
            temporary.unlink()


def write_bytes(path: Path, data: bytes) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(data)


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False, default=str) + "\n").encode()


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json_bytes(value))


def digest(value: Any) -> str:
    """A stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
