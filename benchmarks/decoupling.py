"""A decoupled training step beside a plain one; and with --whole, a whole run beside the first release's."""

import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import tyro
from common import describe, peak_memory, stock_model, timed
from release import FIRST_RELEASE, checked_out

import dialoc
from dialoc.decoupling import Recipe, Task, dose
from dialoc.decoupling.arms import Aim
from dialoc.decoupling.objective import Objective, probed_points
from dialoc.decoupling.packing import Scorer
from dialoc.decoupling.probing import Prober
from dialoc.decoupling.schedule import Schedule
from dialoc.models.allocator import reuse_freed_memory

# The paper's batch and lambda. The sizes are cut, so that both runs end in minutes.
WHOLE_RUN = (
    "--arms baseline online --seeds 0 --max-steps 30 --train-pairs 100 --test-pairs 30 --probe-sentences 40 "
    "--track-sentences 0 --comet off"
)


@dataclass
class Settings:
    model: str = "smollm2-135m-base"
    corpus: str = "d1"
    corpus_path: Path | None = None
    steps: int = 8
    """Steps of each kind, taken in turn, with the paper's batch of 1 x 4."""
    run_steps: tuple[int, ...] = (100, 450, 1800)
    """Lengths of run over which to spread the share's measurements: a short one, a default epoch, and four."""
    whole: bool = False
    device: str = "auto"


def time_steps(settings: Settings) -> None:
    reuse_freed_memory()
    model, tokenizer = stock_model(settings.model, settings.device)
    task, recipe = Task.of(dialoc.load_corpus(settings.corpus, path=settings.corpus_path)), Recipe()
    examples, points = task.examples(task.train, tokenizer), probed_points(model, recipe)
    scorer, schedule = Scorer(model, examples), Schedule(examples, recipe, 1, joins=model.device.type == "cpu")
    objective = Objective(model, scorer, recipe)
    objective.aim(Aim(np.random.default_rng(0).normal(size=model.config.hidden_size), np.ones(len(points))))
    optimizer = torch.optim.AdamW(model.requires_grad_().train().parameters(), recipe.learning_rate, fused=True)

    def plain(part):
        return scorer.losses(model, scorer.pack(part.examples)).sum() / part.step_labels

    def decoupled(part):
        terms = objective.terms(model, part)
        return terms.lm_loss + recipe.penalty_weight * terms.penalty

    def step(loss, parts):
        for part in parts:
            loss(part).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    apart = Schedule(examples, recipe, 1)
    kinds = {
        "plain": lambda number: step(plain, schedule.parts(number, 0)),
        "decoupled": lambda number: step(decoupled, schedule.parts(number, 0)),
        "measuring the share": lambda number: dose.share_at_lambda_one(model, objective, schedule.parts(number, 0)),
        "plain, in four passes": lambda number: step(plain, apart.parts(number, 0)),
    }
    kinds["plain"](0)  # warm-up
    seconds, peaks = ({name: [] for name in kinds} for _ in range(2))
    for number in range(settings.steps):
        for name in list(kinds)[:: -1 if number % 2 else 1]:  # so that no kind always follows the same one
            with peak_memory() as peak:
                seconds[name].append(timed(kinds[name], number)[0])
            peaks[name].append(peak.gib)
    print(f"{settings.model}, float32, {len(task.train)} training pairs of {task.train.name}; {describe(model)}")
    ratios = {name: statistics.median(np.divide(own, seconds["plain"])) for name, own in seconds.items()}
    for name, ratio in ratios.items():
        print(f"{name:22} {statistics.mean(seconds[name]):.2f} s, {ratio:.3f}x; peak {max(peaks[name]):.2f} GiB")
    for length in settings.run_steps:
        measurements = dose.CALIBRATION_STEPS + sum(map(dose.is_measured, range(2, length + 1)))
        averaged = ratios["decoupled"] + ratios["measuring the share"] * measurements / length
        print(f"decoupled, with {measurements} measurements in {length} steps: {averaged:.3f}x")
    refresh = timed(Prober(model, tokenizer, task, recipe, points).refresh, 0)[0]
    between = recipe.refresh_every * statistics.mean(seconds["decoupled"])
    print(f"refresh with tracking: {refresh:.0f} s, {refresh / between:.1%} of {recipe.refresh_every} steps")


def time_whole_runs(settings: Settings) -> None:
    flags = ["--model", settings.model, "--corpus", settings.corpus, "--device", settings.device, *WHOLE_RUN.split()]
    flags += ["--corpus-path", str(settings.corpus_path.resolve())] if settings.corpus_path else []

    def run(tree: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"PYTHONPATH": tree}
            command = [sys.executable, "-m", "dialoc", "decoupling", *flags]
            subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)

    with checked_out(FIRST_RELEASE) as tree:
        now, before = timed(run, str(Path(__file__).resolve().parents[1]))[0], timed(run, tree)[0]
    print(f"a whole run: {now:.0f} s, against {before:.0f} s at {FIRST_RELEASE}: {before / now:.2f}x")


if __name__ == "__main__":
    chosen = tyro.cli(Settings, description=__doc__)
    (time_whole_runs if chosen.whole else time_steps)(chosen)
