"""Public names that are imported on first use, so that `--help` and small jobs do not wait for torch."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_names(package: str, **names_by_module: list[str]) -> Callable[[str], Any]:
    """A module-level `__getattr__` for `package`."""

    def find(name: str) -> Any:
        for module, names in names_by_module.items():
            if name in names or name == module:
                imported = import_module(f"{package}.{module}")
                return getattr(imported, name) if name in names else imported
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
