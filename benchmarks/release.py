"""An earlier commit of dialoc in a process of its own, so that one run can time it beside this one."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

FIRST_RELEASE = "2c850db"


@contextmanager
def checked_out(commit: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as tree:
        archive = subprocess.check_output(["git", "archive", commit], cwd=Path(__file__).parents[1])
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
        yield tree


@contextmanager
def released(commit: str, model: str, device: str) -> Iterator[Callable[..., tuple[float, list]]]:
    """Loads `model` in float32, and gives a function that sweeps contrasts: its seconds, and the transfers."""
    with checked_out(commit) as tree:
        command, environment = [sys.executable, __file__, model, device], os.environ | {"PYTHONPATH": tree}
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as own:

            def sweep(contrasts: list[str], pairs: int, null: bool) -> tuple[float, list]:
                print(json.dumps([contrasts, pairs, null]), file=own.stdin, flush=True)
                return tuple(json.loads(own.stdout.readline()))

            assert own.stdout.readline().startswith(tree), "the earlier commit was not the one imported"
            yield sweep


def serve(name: str, device: str) -> None:
    import torch

    import dialoc
    from dialoc import patching

    torch.set_grad_enabled(False)
    model = dialoc.load_model(name, device=device, dtype="float32")
    patching.layer_sweep(model, dialoc.load_contrast("d1")[:1])  # warm-up
    print(dialoc.__file__, flush=True)
    for request in sys.stdin:
        names, pairs, null = json.loads(request)
        contrasts = [dialoc.load_contrast(name)[:pairs] for name in names]
        start = time.perf_counter()
        sweeps = [patching.layer_sweep(model, contrast) for contrast in contrasts]
        for contrast in contrasts if null else ():
            patching.layer_sweep(model, contrast, null=True)
        print(json.dumps([time.perf_counter() - start, [sweep.transfer.tolist() for sweep in sweeps]]), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
