import itertools
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from pkgutil import iter_modules

import pandas as pd
import pytest
import torch

import dialoc.experiments
from dialoc.causal.forks import Patcher
from dialoc.results import load_run
from dialoc.running.context import Context
from tests.support import command, contents, plain_transfer, refused, save_model, twins


def test_the_command_writes_tables_figures_and_its_record(tiny, d1, capsys):
    command("patching", "--model", tiny, "--limit", 5)
    (folder,) = Path("runs/tiny").glob("patching-*")
    table = pd.read_csv(folder / "patching.csv").query("contrast == 'd1'")
    assert table["transfer"].tolist() == pytest.approx(plain_transfer(twins()[1], d1[:5]).ravel(), abs=1e-3)
    assert {"patching.png", "patching.pdf", "null_curves.csv", "order.csv"} < set(contents(folder))
    record = json.loads((folder / "run.json").read_text())
    assert record["format_version"] == 2 and record["model"]["dtype"] == record["model"]["arithmetic"] == "float32"
    assert record["data"]["d1"]["sha256"] == d1[:5].digest() and len(record["headline"]) == 6
    printed, findings = capsys.readouterr().out, pd.read_csv(folder / "findings.csv")
    answers = [line for line in printed.splitlines() if line.startswith("[untested] ")]
    assert "95% interval" in printed and len(answers) == 4 and "Bokmål vs Nynorsk" in answers[1]
    assert findings["sentence"][3] in printed  # the order of the contrasts
    assert printed.splitlines()[-1].startswith("Next: dialoc gap")
    commits = pd.read_csv(folder / "commit_layers.csv").query("threshold == 0.5")
    assert findings["value"][:3].tolist() == (commits["layer"] - commits["null_layer"]).tolist()
    assert commits["kl_baseline_median"].iloc[0] == pytest.approx(table["kl_baseline"].median())
    assert set(findings["outcome"]) == {"untested"}  # five pairs are too few


@pytest.mark.parametrize("at", ["last", "decision"])
def test_a_contrast_without_a_null_is_untested_and_the_others_keep_theirs(at, tiny):
    dialoc.Contrast("lone", [("Jeg ser ikke.", "Eg ser ikkje."), ("Hun kommer!", "Ho kjem!")]).save("lone.jsonl")
    command("patching", "--model", tiny, "--contrast", "lone.jsonl", "d1", "--limit", 20, "--at", at, "--out", "run")
    run = load_run("run")
    assert set(run.table("null_curves")["contrast"]) == {"d1"} and "null" in " ".join(run.record["warnings"])
    if at == "last":
        lone, d1, _ = run.findings().itertuples()
        assert lone.outcome == "untested" and "no null could be made" in lone.sentence and pd.isna(lone.value)
        assert d1.outcome != "untested" and "from an unrelated sentence at layer" in d1.sentence


def test_a_finished_run_returns_without_loading_and_new_weights_make_a_new_run(tmp_path, monkeypatch):
    arguments = ["patching", "--model", save_model(tmp_path / "m"), "--limit", 2, "--contrast", "d1"]
    command(*arguments)
    with monkeypatch.context() as patched:
        patched.setattr(Context, "model", None)
        command(*arguments)
    save_model(tmp_path / "m", seed=1)
    command(*arguments)
    assert len(list(Path("runs/m").iterdir())) == 2


def killed_at_the_fifth_measure(arguments):
    torch.set_num_threads(1)  # a fork has none of its parent's threads
    measured, calls = Patcher._by_forks, itertools.count()
    Patcher._by_forks = lambda *a: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == 4 else measured(*a)
    command(*arguments)


def test_a_killed_run_resumes_to_the_same_tables_with_any_batch_size(tiny, monkeypatch):
    arguments = ["patching", "--model", tiny, "--limit", 8, "--contrast", "d1", "--batch-tokens", 1, "--device", "cpu"]
    doomed = multiprocessing.get_context("fork").Process(
        target=killed_at_the_fifth_measure, args=[[*arguments, "--out", "broken"]], daemon=True
    )
    doomed.start()
    doomed.join(timeout=120)
    assert doomed.exitcode == -signal.SIGKILL
    shutil.copytree("broken", "rebatched")
    measured, cases = Patcher._by_forks, {}
    for out, flags in {"whole": [], "broken": [], "rebatched": ["--batch-tokens", 500]}.items():
        run = cases[out] = []
        monkeypatch.setattr(Patcher, "_by_forks", lambda *a, run=run: run.extend(map(str, a[2])) or measured(*a))
        command(*arguments, *flags, "--out", out)
    assert sorted(cases["rebatched"]) == sorted(cases["broken"]) and 0 < len(cases["broken"]) <= len(cases["whole"]) - 3
    for name in load_run("whole").tables:
        assert contents("broken")[f"{name}.csv"] == contents("whole")[f"{name}.csv"]
        pd.testing.assert_frame_equal(load_run("rebatched").table(name), load_run("whole").table(name), atol=1e-3)


def test_bad_input_leaves_an_earlier_run_whole(tiny, capsys, monkeypatch):
    base = ["patching", "--model", tiny, "--limit", 2, "--out", "run"]
    command(*base)
    before = contents("run")
    Path("bad.jsonl").write_text('{"text_a": "x", "text_b": "y"}\n{"text_a": oops}\n')
    Path("same.jsonl").write_text('{"text_a": "x", "text_b": "x"}\n')
    assert "holds another run" in refused(capsys, *base, "--seed", 1)
    for extra, message in [
        (["--contrast", "bad.jsonl"], "bad.jsonl, line 2"),
        (["--contrast", "absent.jsonl"], "no such file"),
        (["--contrast", "same.jsonl"], "no usable pair"),
        (["--max-tokens", 2], "no usable pair"),
        (["--model", "smolm2-135m"], "smollm2-135m"),
        (["--limit", 0], "above 0"),
    ]:
        assert message in refused(capsys, *base, "--overwrite", *extra)

    def exhaust(*_):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes")

    monkeypatch.setattr(Patcher, "_by_forks", exhaust)
    assert "Out of memory" in refused(capsys, *base, "--overwrite")
    assert contents("run") == before


def test_overwrite_replaces_the_run_and_spares_the_users_files(tiny, capsys):
    Path("run").mkdir()
    Path("run/notes.txt").write_text("mine")
    base = ["patching", "--model", tiny, "--limit", 3, "--out", "run"]
    assert "holds other files" in refused(capsys, *base)
    command(*base, "--overwrite", "--null")
    command(*base, "--overwrite", "--contrast", "d2", "--no-null")
    assert set(load_run("run").table("patching")["contrast"]) == {"d2"}
    assert contents("run")["notes.txt"] == b"mine" and "null_curves.csv" not in contents("run")


def test_several_models_are_compared_and_unlike_runs_are_flagged(tiny, other_tiny, capsys):
    command("patching", "--model", tiny, other_tiny, "--limit", 4, "--out", "both")
    assert load_run("both/comparison").findings()["claim"].tolist() == ["models differ"] * 3
    table = load_run("both/comparison").table("comparison")
    assert list(table)[:7] == ["model", "contrast", "threshold", "layer", "depth", "low", "high"]
    own = load_run("both/other").table("commit_layers")
    assert table.query("model == 'other'")["layer"].tolist() == own["layer"].tolist()
    command("patching", "--model", tiny, "--limit", 3, "--out", "fewer")
    command("compare", "both/tiny", "fewer", "--out", "unlike")
    assert {flag.split(":")[0] for flag in load_run("unlike").record["differences"]} == {
        f"The runs differ in {trait}" for trait in ("setting limit", "data d1", "data d2", "data d3")
    }
    assert "differ in more than the model" in load_run("unlike").findings()["sentence"].iloc[-1]
    assert "not a run folder" in refused(capsys, "compare", "both")


@pytest.mark.parametrize("name", [module.name for module in iter_modules(dialoc.experiments.__path__)])
def test_help_imports_nothing_slow(name):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", f"dialoc.experiments.{name}", "--help"],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "usage" in done.stdout and "tyro" in imported
    assert not imported & {"torch", "pandas", "transformers", "sklearn", "matplotlib", "scipy"}
