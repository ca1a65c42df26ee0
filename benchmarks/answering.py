"""Asking again for a finished run, beside a bare import and load. Each is a new process."""

import subprocess
import sys
import tempfile
import time
from statistics import median

import tyro


def seconds(arguments: list[str], folder: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def main(model: str = "smollm2-135m", rounds: int = 3) -> None:
    bare = ["-c", "import sys, dialoc; dialoc.load_model(sys.argv[1])", model]
    asking = ["-m", "dialoc.experiments.patching", "--model", model, "--limit", "5"]
    with tempfile.TemporaryDirectory() as folder:
        seconds(asking, folder)
        turns = [[seconds(own, folder) for own in (asking, bare, ["-m", "dialoc", "--help"])] for _ in range(rounds)]
    answer, load, menu = map(median, zip(*turns, strict=True))
    print(f"A finished run: {answer:.1f} s. Import and load: {load:.1f} s. Ratio {answer / load:.2f}")
    print(f"--help: {menu:.2f} s")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
