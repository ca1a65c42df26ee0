import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from placebos import language

from dialoc import Contrast, Pair
from dialoc.cues import following
from dialoc.results.opening import find_runs
from dialoc.running import driver, guided
from dialoc.running.study_file import parse_study
from tests.support import command, refused

BASE = ["study", "--contrast", "pairs.csv", "--out", "out"]


def summary():
    page = Path("out/report.html").read_text(encoding="utf-8")
    return page.partition('<section id="findings"')[2].partition("</section>")[0]


def ran():
    return sorted((run.experiment, run.settings.get("at", "")) for run in find_runs([Path("out")])[0])


def save_pairs(contrast, **more):
    pd.DataFrame({"Uplandish": contrast.texts_a, "Coastal": contrast.texts_b, **more}).to_csv("pairs.csv", index=False)


def test_a_model_that_follows_the_cue_is_asked_every_question_once(knowing, capsys, monkeypatch):
    save_pairs(language.varieties(np.random.default_rng(0), 80))
    built, evened = mock.Mock(wraps=following.cued_choices), mock.Mock(wraps=following.evened)
    with mock.patch.multiple(following, cued_choices=built, evened=evened):
        command(*BASE, "--model", knowing)
    printed = capsys.readouterr()
    assert 'patching 2: not needed, since "follows cue" was found.' in printed.out
    # Once for all six steps. A circuit's halves have cues of their own.
    assert [len(call.args[1]) == 80 for call in built.call_args_list] == [True, False, False]
    assert sum(bool(call.args[1]) for call in evened.call_args_list) == 1
    assert ran() == [
        ("circuit", "cue"),
        ("gap", ""),
        ("patching", "cue"),
        ("probes", ""),
        ("replies", ""),
        ("route", "cue"),
        ("steering", ""),
    ]
    assert (
        "[found] After a sentence in Coastal, knowing leans further toward Coastal" in printed.out
        and "minute" in printed.err
    )
    first = summary()
    assert "80 of the 80 pairs that were checked can be used" in first and "untested" not in first
    assert first.index("leans toward Coastal") < first.index("particular parts") < first.index("A push inside")

    monkeypatch.setattr(driver, "_analyse", None)
    for again in ([*BASE, "--model", knowing], ["study", "out/study.toml"]):
        command(*again)
        assert summary() == first

    Path("out/study.toml").write_text(Path("out/study.toml").read_text() + "\n[heads]\n")
    assert "was edited" in refused(capsys, *BASE, "--model", knowing)

    for name, then in {"gap": "patching --at cue", "patching": "circuit"}.items():
        (run,) = find_runs(list(Path("out/knowing").glob(f"{name}-*")))[0]
        command(*shlex.split(run.record["command"])[1:], "--out", run.path)
        last = capsys.readouterr().out.splitlines()[-1]
        assert last.startswith(f"Next: dialoc {then} --model {knowing} --contrast pairs.csv")


def test_a_placebo_skips_what_is_pointless_and_a_failure_stops_nothing_else(knowing, capsys, monkeypatch):
    random = np.random.default_rng(0)
    save_pairs(language.swapped_at_random(random, language.varieties(random, 40)), answer=language.COMMON[:2] * 20)
    monkeypatch.setattr("dialoc.probes.cka", None)
    assert "probes on knowing" in refused(capsys, *BASE, "--model", knowing)
    assert ran() == [("gap", ""), ("patching", "last"), ("replies", ""), ("task", "")]
    assert "It is not shown that knowing leans toward Coastal" in summary() and "One part is left out" in summary()
    assert "Not measured, since probes on knowing failed" in summary()
    page = Path("out/report.html").read_text(encoding="utf-8").partition('<section id="reading">')[2]
    assert "probes on knowing</b> is left out. It failed" in page
    assert page.count("do not show that knowing follows a") == 4


def test_slow_analyses_are_flags_and_long_sentences_get_a_smaller_sample():
    short, long = (
        Contrast("x", [Pair(f"{n} {text}", f"{n}. {text}") for n in range(99)]) for text in ("ja", "好" * 99)
    )
    plain, whole = (
        {"contrast": ["x.csv"], "model": ["m"], "out": Path("o"), **more}
        for more in ({}, {"sae": True, "fine_tune": True})
    )
    first, second = guided.study_for(guided.Wishes(**plain), [short]), guided.study_for(guided.Wishes(**whole), [long])
    assert first["sample"] > second["sample"] and "longest" not in first
    growing = Contrast("x", [(f"{n} " + "好" * n, f"{n} " + "们" * n) for n in range(1, 150)])
    assert guided.study_for(guided.Wishes(**plain), [growing])["longest"] == len("60 ") + 60
    asked = [{entry.experiment for entry in parse_study(own, Path("s"), {}).entries} for own in (first, second)]
    assert asked[1] - asked[0] == {"sae", "decoupling"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give --contrast"),
        (["s.toml", "--sae"], "for a study without a file"),
        (["--contrast", "d1", "--template", "Q: {text}"], "need a task"),
        (["--contrast", "d1", "--answer", "label"], "no answers in"),
    ],
)
def test_bad_input(arguments, message, capsys):
    assert message in refused(capsys, "study", *arguments)
    assert not Path("runs").exists()


def test_a_fresh_process_knows_the_claims_that_a_study_waits_for(tiny):
    arguments = ["study", "--contrast", "spelling", "--model", tiny, "--dry-run"]
    assert b'if "follows cue" is found' in subprocess.check_output([sys.executable, "-m", "dialoc", *arguments])
