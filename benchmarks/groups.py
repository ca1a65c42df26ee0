"""How time and memory grow with the pairs and with the varieties. The model is tiny, so dialoc's own work shows."""

import tracemalloc
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import tyro
from common import timed
from placebos.language import garbled, trained, varieties

import dialoc
from dialoc import behaviour


@dataclass
class Settings:
    pairs: tuple[int, ...] = (200, 2000)
    varieties: tuple[int, ...] = (2, 8)
    rows: int = 60
    """Of the corpus."""
    memory: bool = True
    """It is measured in a run of its own, which is slow."""


def by_group(count: int) -> int:
    pairs = varieties(np.random.default_rng(0), count)
    found = behaviour.gap(trained(), [replace(pair, columns={"kind": int(pair.id) % 5}) for pair in pairs], by="kind")
    found.findings()
    return len(found.cues)


def crossed(rows: int, count: int) -> int:
    random = np.random.default_rng(0)
    pairs = varieties(random, rows)
    others = {f"v{number}": garbled(random, pairs.texts_b, 0.2) for number in range(1, count)}
    found = behaviour.confusion(trained(), dialoc.Corpus("corpus", {"base": pairs.texts_a} | others))
    found.findings()
    off_diagonal = found.table.query("cue_variety != choice_variety")["cases"].sum()
    return sum(len(gap.cues) for gap in found.gaps.values()) + off_diagonal


def traced(job) -> int:
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main(settings: Settings) -> None:
    torch.set_num_threads(1)  # the model is too small to share out
    by_group(20)  # warm-up
    jobs = {f"{count:,} pairs in five groups": partial(by_group, count) for count in settings.pairs}
    jobs |= {f"{count} varieties": partial(crossed, settings.rows, count) for count in settings.varieties}
    print("| Data | Cases | Milliseconds a case | KiB a case, without PyTorch's |\n" + "|---" * 4 + "|")
    for name, job in jobs.items():
        seconds, cases = timed(job)
        peak = traced(job) if settings.memory else float("nan")
        print(f"| {name} | {cases:,} | {1000 * seconds / cases:.1f} | {peak / 1024 / cases:.0f} |", flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        main(tyro.cli(Settings, description=__doc__))
