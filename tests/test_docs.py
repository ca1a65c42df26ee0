import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import transformers

import dialoc
from dialoc.decoupling.view import VIEW
from dialoc.models import naming
from dialoc.results import Run
from dialoc.running.study_file import read_study
from tests.support import CONFIGS, command, tokenizer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """A narrow random model with SmolLM2-135M's layers and heads, under its names."""
    config = CONFIGS["llama"]().to_dict() | {
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config | {"hidden_size": 36, "head_dim": 4}))
    for part in (model, tokenizer()):
        part.save_pretrained(tmp_path / "HuggingFaceTB/SmolLM2-135M")
    monkeypatch.setattr(naming, "_on_hub", lambda name: naming._in_folder(tmp_path / "HuggingFaceTB/SmolLM2-135M"))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_a_pages_python_examples_run(page, stand_in):
    script = Path("examples.py").resolve()  # a real file: nnsight parses the source of whatever calls backward()
    script.write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    runpy.run_path(str(script))


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
@pytest.mark.usefixtures("brief_outputs")
def test_a_pages_commands_run(page, tiny, monkeypatch):
    """With a small random model under every name, and short made-up sentences for NTREX's."""
    monkeypatch.setattr(
        naming, "_on_hub", lambda name: naming._in_folder(shutil.copytree(tiny, Path("hub", name), dirs_exist_ok=True))
    )
    spelling = dialoc.load_contrast("spelling")[:24]
    Path("ntrex").mkdir()
    for code, texts in {"eng-US": spelling.texts_a, "eng-GB": spelling.texts_b}.items():
        Path(f"ntrex/newstest2019-ref.{code}.txt").write_text("\n".join(texts) + "\n")
    Path("ntrex/DOCUMENT_IDS.tsv").write_text("".join(f"{number}\n" for number in range(len(spelling))))
    lines = [shlex.split(line, comments=True) for block in blocks(ROOT / page, "sh") for line in block.splitlines()]
    # make and pip are how these tests are installed and run.
    lines = [line for line in lines if line[0] not in ("make", "pip")]
    assert len(lines) >= 2
    for line in lines:
        words = [line[2].rpartition(".")[2], *line[3:]] if line[0] == "python" else line[1:]
        command(*words, *(["--corpus-path", "ntrex"] if "ntrex" in words else []))
    assert list(Path().rglob("report.html"))


def test_the_study_example_is_valid():
    Path("s.toml").write_text(blocks(ROOT / "docs/studies.md", "toml")[0])
    assert len(read_study(Path("s.toml"), {}).entries) == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_every_dependency_has_a_tested_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pinned = {
        line.partition("==")[0].lower().replace("_", "-") for line in (ROOT / "constraints.txt").read_text().split()
    }
    assert {
        re.split("[<>]", name)[0] for name in project["dependencies"] + project["optional-dependencies"]["dev"]
    } <= pinned


def test_the_german_studys_tables_give_its_figures_and_the_manuals_numbers(tmp_path):
    runpy.run_path(str(ROOT / "figures/redraw_german.py"))["redraw"](tmp_path)
    assert {path.name for path in tmp_path.glob("*.png")} == {path.name for path in ROOT.glob("figures/german-*")}
    folder = ROOT / "figures/german"
    findings = list(VIEW.findings(Run(folder, json.loads((folder / "study.json").read_text()))))
    acts, gains = ([own for own in findings if own.claim == claim] for claim in ("penalty acts", "gains"))
    assert [own.outcome for own in acts + gains] == ["not found", "found", "untested", "not found", "not found"]
    # One of the chosen dose's three seeds has no drop in the probe's accuracy, and the other doses have one seed.
    assert "not clearly worse" in acts[1].sentence and "one seed" not in acts[1].sentence
    assert "in one seed alone" in acts[2].sentence
    manual = (ROOT / "docs/results.md").read_text(encoding="utf-8").replace("**", "")
    for digits, rows in ((2, acts), (1, gains)):
        for own in rows:
            assert f"{own.value:.{digits}f} ({own.low:.{digits}f} to {own.high:.{digits}f})" in manual


def test_the_manual_stays_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in ROOT.glob("docs/*.md")) <= 23_700


@pytest.mark.slow
def test_the_one_command_runs_from_a_wheel(tiny):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "site", ROOT], check=True)
    source = {path.relative_to(ROOT) for path in ROOT.glob("dialoc/**/*.*") if "__pycache__" not in path.parts}
    assert not [path for path in source if not Path("site", path).exists()]
    script = "import dialoc.__main__ as program; assert 'site/dialoc' in program.__file__; program.main()"
    study = ["study", "--contrast", "spelling", "--model", tiny, "--limit", "12", "--out", "british"]
    subprocess.run([sys.executable, "-c", script, *study], env=os.environ | {"PYTHONPATH": "site"}, check=True)
    assert "model-written starter sets" in Path("british/report.html").read_text(encoding="utf-8").replace("\n", " ")
