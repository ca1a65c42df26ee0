"""Public names that are imported on first use, so that `--help` and small jobs do not wait for torch."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader
from importlib.util import spec_from_loader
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


def keep_old_paths(old_package: str, new_package: str, modules: list[str]) -> None:
    """Lets modules that have moved be imported from where they were."""
    moved = {f"{old_package}.{module}": f"{new_package}.{module}" for module in modules}

    class Forwarder(Loader):
        def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
            return spec_from_loader(name, self) if name in moved else None

        def exec_module(self, module: Any) -> None:
            sys.modules[module.__name__] = import_module(moved[module.__name__])

    sys.meta_path.append(Forwarder())
