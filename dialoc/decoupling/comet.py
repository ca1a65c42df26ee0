"""COMET through its own program. Its package needs older libraries than dialoc's, so it lives elsewhere."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from dialoc.errors import DialocError


def comet_scores(
    program: str, sources: Sequence[str], outputs: Sequence[str], references: Sequence[str], model: str | None = None
) -> list[float]:
    """A score for each sentence, from 0 to 100."""
    with tempfile.TemporaryDirectory() as folder:
        command = [program, "--gpus", str(int(torch.cuda.is_available())), "--quiet", "--to_json", f"{folder}/out.json"]
        if sys.platform == "darwin":  # COMET's default of no workers fails on Apple's chips
            command += ["--num_workers", "1"]
        for flag, lines in {"-s": sources, "-t": outputs, "-r": references}.items():
            path = Path(folder, f"{flag[1]}.txt")
            path.write_text("".join(" ".join(line.split()) + "\n" for line in lines), encoding="utf-8")
            command += [flag, str(path)]
        try:
            subprocess.run(command + (["--model", model] if model else []), capture_output=True, check=True, text=True)
            (segments,) = json.loads(Path(folder, "out.json").read_text(encoding="utf-8")).values()
            scores = [100 * float(segment["COMET"]) for segment in segments]
        except subprocess.CalledProcessError as error:
            raise DialocError(f"{program} failed: {error.stderr.strip().rpartition(chr(10))[2]}") from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DialocError(f"{program} gave no scores ({error}).") from None
    if len(scores) != len(outputs):
        raise DialocError(f"{program} gave {len(scores)} scores for {len(outputs)} sentences.")
    return scores
