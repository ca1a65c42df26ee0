import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = [
    "results",
    "decoupling",
    "steering",
    "sae",
    "patching",
    "probes",
    "activations",
    "hooks",
    "models",
    "contrasts",
]
ORDER = ["experiments", *PACKAGES, "work", "ranks", "direction", "stats", "files", "lazy", "errors"]


def test_imports_point_one_way():
    backwards = []
    for path in ROOT.glob("dialoc/**/*.py"):
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("dialoc") and not own.startswith("__"):
                imported = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                backwards += [(str(path), name) for name in imported if ORDER.index(name) < ORDER.index(own)]
    assert not backwards


@pytest.mark.parametrize("package", ["dialoc", *(f"dialoc.{name}" for name in PACKAGES)])
def test_every_public_name_exists_and_is_in_the_manual(package):
    manual = " ".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    module, words = import_module(package), set(re.findall(r"\w+", manual))
    assert [name for name in module.__all__ if name not in words or getattr(module, name) is None] == []
