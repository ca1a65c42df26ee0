import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from dialoc.registry import analyses
from dialoc.results import load_run
from tests.support import command, save_model, scarce_memory

TASK = "--train-pairs 16 --test-pairs 4 --comet off"
TRAINING = "--seeds 0 --max-steps 2 --probe-sentences 8 --track-sentences 0 --precision float32"
COMMANDS = [
    "gap --limit 14",
    "patching --limit 14 --at cue --contrast d1",
    "task --limit 14 --contrast d1 --choices ja nei kanskje --template Svar:{text}",
    "patching --limit 14 --at answer --contrast d1 --answers kanskje aldri",
    "patching --limit 6",
    "patching --limit 6 --backend nnsight --component head",
    "patching --limit 20 --at decision",
    "patching --at positions",
    "circuit --limit 60 --cues 1 --top 2 --contrast d2 --at answer --answers ble blir",
    "route --limit 60 --contrast d2 --at answer --answers ble blir",
    "probes --limit 12 --contrast d1 --no-store",
    "heads --limit 12 --contrast d1 --top 3",
    "geometry --limit 12 --probe-tokens 40 --protocol paper --no-store",
    "sae --limit 12 --contrast d1 --width 16 --k 4 --epochs 1 --no-store",
    "steering --limit 24 --contrast d1 --layers 1 --strengths 1 --max-new-tokens 3 --no-store",
    "replies --limit 14 --contrast spelling --cues 1 --samples 4 --max-new-tokens 3 --drift 32",
    "remedies --limit 24 --contrast d1 --cues 1 --samples 4 --max-new-tokens 3 --epochs 1",
    f"evaluate {TASK}",
    f"decoupling {TASK} {TRAINING} --arms baseline online",
    f"decoupling {TASK} {TRAINING} --arms online --lora-rank 2",
]


def test_the_list_has_every_analysis():
    assert {line.split()[0] for line in COMMANDS} == set(analyses())


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("which", ["not command", "command"])
def test_on_a_simulated_gpu(which):
    tests = Path(__file__).with_name("on_simulated_gpu.py")
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests, "-k", which], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("line", COMMANDS)
def test_a_gpu_gives_the_cpus_tables(line, tmp_path):
    device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
    if device is None:
        pytest.skip("needs a GPU")
    arguments = [*line.split(), "--model", save_model(tmp_path / "m", dtype=torch.bfloat16)]
    command(*arguments, "--device", "cpu", "--out", "cpu")
    with scarce_memory():  # so that the weights stay in 16 bits, as a large model's do
        command(*arguments, "--device", device, "--out", "gpu")
    check_same_tables(device)


def check_same_tables(device):
    cpu, gpu = load_run("cpu"), load_run("gpu")
    assert gpu.record["model"]["device"].startswith(device) and "16 bits" in gpu.record["model"]["arithmetic"]
    assert gpu.tables == cpu.tables
    for name in {"components", "sources", "directions"} & set(cpu.tables):
        assert len(cpu.table(name)), "without a shift, nothing is searched"
    for name in cpu.tables:
        # A sentence holds rounded numbers, which can fall either way.
        tables = [run.table(name).drop(columns="sentence", errors="ignore") for run in (gpu, cpu)]
        pd.testing.assert_frame_equal(*tables, atol=1e-3, rtol=1e-3, obj=name)
