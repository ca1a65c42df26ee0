"""What the releases stored and offered. Commit 2c850db wrote `v1`, and 19d6139 `v2`, in the folder /example."""

import inspect
import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
import torch
from matplotlib.image import imread

import dialoc
from dialoc import circuits, contrasts, decoupling, probes, sae
from dialoc.registry import analyses
from dialoc.results import load_run
from dialoc.running import comparing
from tests.support import command, contents, refused

STORED = Path(__file__).parent / "v1"
INTERFACE = json.loads((STORED / "interface.json").read_text())
RUNS = {own: sorted(path.name for path in STORED.with_name(own).glob("finished/*")) for own in ("v1", "v2")}
# Tables and columns that rest on sampled text, whose noise is another; and those that hold rounded numbers in words.
CORRECTED = {"v2": ("samples", "distinct_words", "target_rate", "kept_rate", "source_rate", "findings")}
CORRECTED["v2"] += ("undecided_rate", "broken_rate")
CORRECTED["v2"] += ("components", "faithfulness", "attention", "examples")  # a circuit is ranked by both sides' slopes
CORRECTED["v2"] += ("held_out",)  # an SAE's features are tested on another half
CORRECTED["v1"] = (*CORRECTED["v2"], "null_", "in_target")  # the null has other partners
# Tables whose intervals and tests now come from units, with those columns' endings.
BY_UNITS = ("curves", "null_curves", "commit_layers", "preferences", "probes", "distances", "codelengths", "heads")
BOUNDS = re.compile("(^|_)(low|high|p)$")
# What asks for an old default.
AS_BEFORE = {"decoupling": ["--penalty-weight", "1e-4"], "default-limit": ["--protocol", "paper"]}
either = pytest.mark.parametrize("version", RUNS)


@pytest.fixture
def version():
    return "v1"


@pytest.fixture(autouse=True)
def stored(version, tmp_path, monkeypatch):
    shutil.copytree(STORED.with_name(version), tmp_path, dirs_exist_ok=True)
    shutil.copytree(STORED / "tiny", tmp_path / "tiny", dirs_exist_ok=True)
    for path in tmp_path.rglob("adapter_config.json"):
        path.write_text(path.read_text().replace("/example", str(tmp_path)))
    monkeypatch.setenv("DIALOC_CACHE", str(tmp_path / "cache"))


def arguments_of(run):
    return shlex.split(run.record["command"].replace(" --dtype float32", ""))[1:]


def test_every_name_argument_and_flag_is_still_there():
    for place, signature in INTERFACE["signatures"].items():
        module, name = place.split(":")
        now = getattr(import_module(module), name)
        if signature:
            scope = {}
            exec(f"def released{signature}: pass", scope)
            old, new = (inspect.signature(each).parameters for each in (scope["released"], now))
            positional = [own for own in old if old[own].kind is old[own].POSITIONAL_OR_KEYWORD]
            assert list(new)[: len(positional)] == positional and old.keys() <= new.keys(), place
            required = [{own for own in each if each[own].default is each[own].empty} for each in (old, new)]
            assert required[1] <= required[0], place
    for name, flags in INTERFACE["flags"].items():
        assert set(flags.split()) <= {
            field.name for field in fields(import_module(f"dialoc.experiments.{name}").Settings)
        }


@pytest.mark.parametrize(("version", "name"), [(version, name) for version, names in RUNS.items() for name in names])
def test_a_run_is_shown_as_it_is_and_recomputes_to_the_same_tables(version, name, capsys):
    folder = f"finished/{name}"
    old, before = load_run(folder), contents(folder)
    tables = {table: old.table(table) for table in old.tables}
    command(*arguments_of(old), "--out", folder)
    printed = capsys.readouterr()
    is_current = name == "compare" and old.method_version == comparing.METHOD_VERSION
    assert ("older version of the method" in printed.err) != is_current and contents(folder) == before
    if version == "v1":
        assert all(sentence in printed.out for sentence in old.record.get("findings", []))
    else:  # it has a table of findings, of which the terminal shows the leading ones
        assert any(f"[{outcome}]" in printed.out for outcome in old.findings()["outcome"])

    for subfolder in [Path(folder), *Path(folder).glob("*/")]:
        (subfolder / "notes.txt").write_text("mine")
    mine = {path for path in contents(folder) if path.endswith("notes.txt")}
    anew = shlex.split(printed.err.rpartition("anew: dialoc ")[2])
    command(*([*arguments_of(old), "--out", folder, "--overwrite"] if is_current else anew), *AS_BEFORE.get(name, []))
    new = load_run(folder)
    listed = json.loads(Path(folder, "checksums.json").read_text())["run_files"]
    assert contents(folder).keys() == {*listed, "checksums.json", *mine}
    current = comparing.METHOD_VERSION if name == "compare" else analyses()[new.experiment].method_version
    assert new.method_version == current > 1 and len(new.findings())
    for table, expected in tables.items():
        # In a position map, a token that is part of a character now shows all of it.
        for column in ["token", "source_token"] if "source_token" in expected else []:
            expected[column] = expected[column].mask(expected[column] == "\ufffd", new.table(table)[column])
            assert not expected[column].str.contains("\ufffd").any()
        if not table.startswith(CORRECTED[version]):
            columns = [column for column in expected if not column.startswith(CORRECTED[version])]
            columns = [column for column in columns if not (table in BY_UNITS and BOUNDS.search(column))]
            now = new.table(table)
            if "metric" in expected:  # probes have gained controls
                now = now[now["metric"].isin(expected["metric"])].reset_index(drop=True)
            pd.testing.assert_frame_equal(now[columns], expected[columns], atol=2e-3, rtol=2e-3, obj=table)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v2"])
@pytest.mark.parametrize("name", RUNS["v2"])
def test_every_figure_of_every_command_is_really_drawn(name):
    command(*arguments_of(load_run(f"finished/{name}")), "--out", "drawn")
    pictures = list(Path("drawn").glob("*.png"))
    assert pictures
    for path in pictures:
        pixels = imread(path)[..., :3]
        assert min(pixels.shape[:2]) > 300 and 0.01 < (pixels.min(axis=-1) < 0.9).mean() < 0.9, path
        assert path.with_suffix(".pdf").stat().st_size > 5000


@either
def test_a_finished_run_of_any_command_answers_without_torch(version):
    commands = [[*arguments_of(load_run(f"finished/{name}")), "--out", f"finished/{name}"] for name in RUNS[version]]
    commands.append(["patching", "--model", "tiny", "finished/decoupling/online/seed-0/model", "--limit", "2"])
    command(*commands[-1])
    script = f"""
import sys
from dialoc.__main__ import main
for arguments in {commands!r}:
    main(arguments)
    assert not sys.modules.keys() & {{"torch", "transformers", "sklearn"}}, arguments
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@either
def test_old_runs_go_into_a_report_and_a_comparison_beside_new_ones(version, capsys):
    command("patching", "--model", "tiny", "--contrast", "pairs.jsonl", "--limit", 4, "--out", "new")
    command("compare", "new", "finished/patching", "--out", "mixed")
    assert "differ in the version of the method" in capsys.readouterr().out
    command("report", "finished", "unfinished", "new", "mixed")
    page = Path("report.html").read_text()
    assert page.count('<section id="run-') == len(RUNS[version]) + 2
    assert page.count("older version of the method, and is shown as it was") == len(RUNS[version]) - 1
    assert page.count("<img") == len([*Path("finished").glob("*/*.png")]) + 3  # two new runs', and the summary's


def test_another_question_is_not_answered_by_an_old_run(capsys):
    base = [*arguments_of(load_run("finished/patching")), "--out", "finished/patching"]
    for flags in (["--seed", 1], ["--no-null"], ["--limit", 5], ["--reverse"], ["--dtype", "bfloat16"]):
        assert "holds another run" in refused(capsys, *base, *flags)


def test_a_cut_table_of_an_old_run_is_noticed(capsys):
    path = Path("finished/patching/commit_layers.csv")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    assert "is damaged" in refused(capsys, "report", "finished/patching")


@either
def test_an_unfinished_run_and_an_unfinished_training_go_on():
    command("patching", "--model", "tiny", "--contrast", "pairs.jsonl", "--limit", 4, "--out", "unfinished/patching")
    tables = [load_run(folder).table("patching") for folder in ("unfinished/patching", "finished/patching")]
    pd.testing.assert_frame_equal(tables[0][list(tables[1])], tables[1], atol=1e-3)

    task = decoupling.Task.of(dialoc.load_corpus("pairs.jsonl"), train_pairs=12, test_pairs=2)
    sizes = {"max_steps": 3, "accumulate": 1, "save_every": 2, "probe_sentences": 6, "track_sentences": 0}
    recipe, before = decoupling.Recipe(**sizes, learning_rate=1e-2, penalty_weight=1e-4), contents("tuned/model")
    models = [
        decoupling.fine_tune("tiny", task, recipe, folder, device="cpu") for folder in ("tuned", "unfinished/tuned")
    ]
    assert contents("tuned/model") == before
    torch.testing.assert_close(*(dialoc.load_model(model).logits("Eg veit") for model in models), atol=2e-3, rtol=0)


@pytest.mark.parametrize("version", ["v2"])
def test_an_unfinished_sweep_goes_on_only_at_the_dose_that_it_began_with(capsys):
    finished = load_run("finished/decoupling")
    arguments = [*arguments_of(finished), "--save-every", 1, "--out", "unfinished/decoupling"]
    assert "holds another run" in refused(capsys, *arguments)
    command(*arguments, *AS_BEFORE["decoupling"])
    assert "Resuming" in capsys.readouterr().err
    pd.testing.assert_frame_equal(load_run("unfinished/decoupling").table("steps"), finished.table("steps"), atol=2e-3)


@pytest.mark.parametrize("version", ["v2"])
def test_a_circuit_a_pairs_columns_and_a_studys_template_keep_their_meaning():
    circuit, model = circuits.load("finished/circuit"), dialoc.load_model("tiny", device="cpu")
    with model.hooks(*circuit.top(2).ablate()):
        ablated = model.logits("Eg veit")
    assert not torch.allclose(ablated, model.logits("Eg veit"), atol=1e-3)
    other = dialoc.load_model("tuned/model", device="cpu")
    with pytest.raises(dialoc.DialocError, match="another model"), other.hooks(*circuit.top(2).ablate()):
        pass
    assert dialoc.load_contrast("endings.jsonl")[0].columns == {"feature": "ending"}
    command("study", "study.toml")
    (task,) = map(load_run, Path("study/tiny").glob("task-*"))
    assert task.table("prompts")["prompt"].str.endswith("\\nSvar:").all()


@pytest.mark.parametrize("version", ["v2"])
def test_an_old_circuit_claims_nothing_that_it_had_no_control_for():
    record = load_run("finished/circuit").record
    findings = circuits.load("finished/circuit", next(iter(record["circuits"]))).findings()
    assert findings.query("claim != 'answers differ'")["outcome"].unique().tolist() == ["untested"]


def test_the_first_study_format_opens():
    command("study", "study.toml")
    assert sorted("null_curves" in load_run(path).tables for path in Path("study/tiny").iterdir()) == [False, True]


@either
def test_files_and_the_store_open(monkeypatch):
    pairs, model = dialoc.load_contrast("pairs.jsonl"), dialoc.load_model("tiny", device="cpu")
    assert len(pairs) == 24 and pairs.provenance["licence"] == "MIT"
    assert contrasts.read_sentences("sentences.txt").provenance["licence"] == "MIT"
    fresh = dialoc.capture(model, pairs, store=False)
    torch.testing.assert_close(probes.Direction.load("direction.safetensors").vector, probes.direction(fresh, 1).vector)
    assert len(sae.differences(model, sae.load("finished/sae/sae"), pairs[:4], store=False).table) == 16
    monkeypatch.setattr(dialoc.HookedModel, "run", None)
    torch.testing.assert_close(dialoc.capture(model, pairs[:2]).last, fresh.last[:, :2], atol=1e-4, rtol=1e-4)
