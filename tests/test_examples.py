import runpy
import sys
from pathlib import Path

import pytest

import dialoc
from tests.circuits import wiring
from tests.support import command

EXAMPLES = Path(__file__).parents[1] / "experiments"
TRAINS_IN_FULL = "consistency_loss.py"
EXPECTED = {
    "ablate_circuit.py": "Without 4 at random, seed 2: shift",
    "compose_hooks.py": "along the direction",
    "consistency_loss.py": "the penalty of consistency acts.",
    "guise_to_layer.py": "with that layer's attention ablated",
    "native_lens.py": "layer 3: KL to side b 0.0000",
    "native_nnsight.py": "own hook: 0.0000",
    "probe_after_decoupling.py": "online: accuracy",
}


def circuit_run():
    pairs = wiring.pairs("first")
    dialoc.Contrast("first", [*zip(pairs.texts_a, pairs.texts_b, strict=True), (pairs.texts_a[0],) * 2]).save(
        "first.jsonl"
    )
    options = ["--contrast", "first.jsonl", "--at", "answer", "--answers", *wiring.ANSWERS, "--component", "head"]
    command("circuit", "--model", wiring.saved(Path("wired")), *options, "--out", "run")
    return ["wired", "run", "first.jsonl"]


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(path.name, marks=[pytest.mark.slow] * (path.name == TRAINS_IN_FULL))
        for path in sorted(EXAMPLES.glob("*.py"))
    ],
)
@pytest.mark.usefixtures("brief_outputs", "trusted_probe")
def test_each_example_is_short_and_runs(script, tiny, monkeypatch, capsys):
    assert len((EXAMPLES / script).read_text().splitlines()) < 40
    arguments = circuit_run() if script == "ablate_circuit.py" else [str(tiny), *["2"] * (script != TRAINS_IN_FULL)]
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    assert EXPECTED[script] in capsys.readouterr().out
