"""Draws the German study's figures from its tables. Usage: python figures/redraw_german.py [FOLDER]"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from dialoc.decoupling.view import VIEW
from dialoc.results import Run

FIGURES = Path(__file__).parent
NAMES = ("doses", "training", "scores", "gains")


def redraw(out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(FIGURES / "german", Path(folder, "run"))  # drawing writes into a run's folder
        record = json.loads((copy / "study.json").read_text(encoding="utf-8"))
        VIEW.draw(Run(copy, record | {"files": [], "finished": False}))
        for name in NAMES:
            shutil.copy(copy / f"{name}.png", out / f"german-{name}.png")


if __name__ == "__main__":
    redraw(Path(sys.argv[1]) if len(sys.argv) > 1 else FIGURES)
