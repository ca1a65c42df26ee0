import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "experiments"
EXPECTED = {
    "compose_hooks.py": "along the direction",
    "guise_to_layer.py": "with that layer's attention ablated",
    "native_lens.py": "layer 3: KL to side b 0.0000",
    "native_nnsight.py": "own hook: 0.0000",
    "probe_after_decoupling.py": "online: accuracy",
}


@pytest.mark.parametrize("script", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_each_example_is_short_and_runs(script, tiny, monkeypatch, capsys):
    assert len((EXAMPLES / script).read_text().splitlines()) < 40
    monkeypatch.setattr(sys, "argv", [script, str(tiny), "2"])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    assert EXPECTED[script] in capsys.readouterr().out
