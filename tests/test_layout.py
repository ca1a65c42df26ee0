import ast
import inspect
import re
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ANALYSES = ["steering", "behaviour", "circuits", "decoupling", "sae", "probes", "patching"]
PACKAGES = [*ANALYSES, "causal", "cues", "activations", "hooks", "models", "report", "results", "upgrades", "contrasts"]
SMALL_PARTS = ["registry", "protocols", "work", "fast_paths", "pins", "seals", "memory", "ranks", "direction"]
SMALL_PARTS += ["signature", "inference", "stats", "files", "errors"]
ORDER = ["experiments", "running", *PACKAGES, *SMALL_PARTS]
PUBLIC = ["dialoc", *(f"dialoc.{name}" for name in PACKAGES if name not in ("cues", "report", "upgrades"))]


def import_graph(root):
    """For each module, those of dialoc that it imports: also inside functions, and also for types alone."""
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in root.glob("dialoc/**/*.py")
    }
    graph, homes = {name: set() for name in paths}, {}
    for stub in root.glob("dialoc/*/__init__.pyi"):  # a package's public names load their module on first use
        for node in ast.parse(stub.read_text()).body:
            package = f"dialoc.{stub.parent.name}"
            homes |= {f"{package}.{alias.name}": f"{package}.{node.module}" for alias in node.names}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{name} has a relative import"
                inner = [f"{node.module}.{alias.name}" for alias in node.names]
                graph[name] |= {homes.get(each) or (each if each in paths else node.module) for each in inner}
    return {name: imported & paths.keys() for name, imported in graph.items()}


def test_packages_import_only_those_below_them():
    def rank(module):
        return ORDER.index(module.split(".")[1]) if module not in ("dialoc", "dialoc.__main__") else -1

    graph = import_graph(ROOT)
    assert not [
        (module, other) for module, imported in graph.items() for other in imported if rank(other) < rank(module)
    ]


def test_no_modules_import_each_other_in_a_circle(tmp_path):
    TopologicalSorter(import_graph(ROOT)).prepare()
    (tmp_path / "dialoc").mkdir()
    (tmp_path / "dialoc/a.py").write_text("from dialoc import b")
    (tmp_path / "dialoc/b.py").write_text("def late():\n    from dialoc.a import x")
    with pytest.raises(CycleError):
        TopologicalSorter(import_graph(tmp_path)).prepare()


def test_commands_do_not_import_each_other():
    commands = {name: own for name, own in import_graph(ROOT).items() if name.startswith("dialoc.experiments.")}
    assert len(commands) > 10 and not set().union(*commands.values()) & commands.keys()
    assert all(hasattr(import_module(name), "main") for name in commands)


def test_results_claims_and_views_import_no_torch():
    is_light = re.compile(r"^dialoc\.(results|report)|(claims|view)$").search
    modules = list(filter(is_light, import_graph(ROOT)))
    script = f"import sys, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    assert len(modules) > 40 and subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_no_analysis_tests_a_protocols_name():
    compares = re.compile(r"""[=!]= ["'](paper|controlled)["']""")
    sources = [path for package in PACKAGES[:-4] + ["experiments"] for path in ROOT.glob(f"dialoc/{package}/*.py")]
    assert sources and not [path.name for path in sources if compares.search(path.read_text(encoding="utf-8"))]


@pytest.mark.parametrize("package", PUBLIC)
def test_every_public_name_exists_and_stands_as_code_in_the_manual(package):
    manual = "\n".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    # Outside the examples, so that a name is explained and not merely used.
    spans = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", manual, flags=re.DOTALL))
    named = {re.match(r"[\w.]*", span)[0].rpartition(".")[2] for span in spans}
    module = import_module(package)
    assert [name for name in module.__all__ if name not in named or getattr(module, name) is None] == []


@pytest.mark.parametrize("package", PUBLIC)
def test_every_public_function_documents_each_argument(package):
    module = import_module(package)
    for function in filter(inspect.isfunction, (getattr(module, name) for name in module.__all__)):
        documented = re.findall(r"^    (\w+): \S", inspect.getdoc(function).partition("Args:")[2], re.MULTILINE)
        assert documented == list(inspect.signature(function).parameters), function.__name__
