import os
import re
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pandas as pd
import pytest
import torch
from rich.console import Console
from safetensors.torch import save_file

from dialoc import work
from dialoc.running import console, heartbeat
from dialoc.running.command import explain
from dialoc.running.progress import ProgressRunner
from tests.support import command, refused, tokenizer


def test_a_log_gets_lines_while_one_step_lasts(monkeypatch):
    lines, printed = [], threading.Condition()

    def collect(line):
        with printed:
            lines.append(line)
            printed.notify()

    def wait_for(text):
        with printed:
            assert printed.wait_for(lambda: lines and re.match(text, lines[-1]), timeout=60), lines[-1:]

    monkeypatch.setattr(heartbeat, "SECONDS_BETWEEN_LINES", 0.005)
    monkeypatch.setattr(console.notices, "print", collect)
    with heartbeat.beating(), work.using(ProgressRunner()):
        wait_for("Working")
        for outer in work.track("Outer", range(2)):
            for inner in work.track("Inner", range(4)):
                first = (
                    "Outer: the time left is not known" if inner == 0 else rf"Inner: {25 * inner}%, 0:\d\d:\d\d left"
                )
                wait_for(r"Outer: 50%, 0:\d\d:\d\d left" if outer else first)


def test_output_in_a_narrow_encoding_still_has_the_summary(tiny, d1):
    d1[:3].save("مصري.jsonl")
    arguments = ["patching", "--model", str(tiny), "--contrast", "مصري.jsonl", "--out", "run"]
    command(*arguments)
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([sys.executable, "-m", "dialoc", *arguments], env=environment, capture_output=True)
    assert done.returncode == 0 and "Half of the prediction" in done.stdout.decode("cp1252")


@pytest.mark.parametrize(
    "write",
    [
        lambda: torch.save({"x": torch.ones(10**5)}, "big"),
        lambda: save_file({"x": torch.ones(10**5)}, "big"),
        lambda: tokenizer().save_pretrained("big"),
        lambda: Path("big").write_bytes(bytes(10**5)),
    ],
    ids=["torch", "safetensors", "tokenizers", "python"],
)
def test_each_librarys_failed_write_becomes_one_message(write):
    """A limit on a file's size stands in for a full disk."""
    tokenizer()
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(Exception) as failure:  # noqa: B017, PT011
            write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert re.search("room.*repeat the command", explain(failure.value))
    assert explain(RuntimeError("shapes do not match")) is None


def test_patching_needs_no_cache_and_the_others_name_it(tiny, capsys, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("DIALOC_CACHE", str(Path("file/cache").absolute()))  # even root cannot write there
    base = ["--model", tiny, "--limit", 6, "--contrast", "d1"]
    command("patching", *base)
    for flags in ([], ["--no-store"]):
        assert "DIALOC_CACHE" in refused(capsys, "probes", *base, *flags)


@pytest.mark.parametrize(("is_terminal", "rows", "is_turned"), [(True, 2, True), (True, 30, False), (False, 2, False)])
def test_a_wide_table_is_turned_where_that_fits_it_into_the_terminal(is_terminal, rows, is_turned, monkeypatch, capsys):
    monkeypatch.setattr(console, "out", Console(force_terminal=is_terminal, width=60))
    table = pd.DataFrame({f"measure {number}": [number + 0.5] * rows for number in range(12)})
    console.show_table(table.assign(last=["x", "y"] * (rows // 2)))
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert (["measure", "7", "7.5", "7.5"] in lines and ["last", "x", "y"] in lines) == is_turned
    assert ([*(f"{number}.5" for number in range(12)), "y"] in lines) != is_turned
