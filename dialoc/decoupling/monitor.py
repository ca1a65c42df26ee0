"""What happens between steps: refreshing the probe, validating, keeping the best model, and resuming."""

import logging
import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from transformers import TrainerCallback

from dialoc import files, ranks
from dialoc.decoupling.packing import Scorer, pack
from dialoc.decoupling.penalty import Penalty
from dialoc.decoupling.probing import Prober
from dialoc.decoupling.recipe import Recipe
from dialoc.decoupling.tasks import Example
from dialoc.errors import DialocError
from dialoc.probes import subspace_angles

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
STATE_FILE = "decoupling.json"  # written last, so it also marks a checkpoint as whole
_VALIDATION_BATCH = 8


@dataclass
class Progress:
    """All that a run needs to resume, beyond the Trainer's own checkpoint; and, at the end, its record."""

    steps: list[dict[str, Any]] = field(default_factory=list)
    refreshes: list[dict[str, Any]] = field(default_factory=list)
    tracking: list[dict[str, Any]] = field(default_factory=list)
    validation: list[dict[str, Any]] = field(default_factory=list)
    directions: list[list[float]] = field(default_factory=list)  # the probe's, at each refresh
    subspace: list[Any] = field(default_factory=list)  # the penalised one
    mix: list[float] = field(default_factory=list)
    sentences: list[str] = field(default_factory=list)  # keys of those trained on, so that none is tested on
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, folder: Path) -> Self:
        saved = files.read_json(folder / STATE_FILE)
        files.check_format(folder / STATE_FILE, saved.get("format_version"), FORMAT_VERSION)
        return cls(**saved)

    def stalled_epochs(self, threshold: float) -> int:
        best, stalled = math.inf, 0
        for row in self.validation:
            stalled = 0 if row["validation_loss"] < best - threshold else stalled + 1
            best = min(best, row["validation_loss"])
        return stalled


def not_finite(what: str, step: int) -> DialocError:
    return DialocError(
        f"The {what} is not finite at step {step}. The last good checkpoint is kept. "
        "Lower --learning-rate or --penalty-weight, or use --precision float32."
    )


@dataclass
class Monitor(TrainerCallback):
    recipe: Recipe
    progress: Progress
    penalty: Penalty
    prober: Prober
    scorer: Scorer
    validation: Sequence[Example]
    steps_per_epoch: int
    tokenizer: Any
    model_folder: Path
    ticks: Iterator[int]  # advances the progress bar
    sums: np.ndarray = field(default_factory=lambda: np.zeros(4))  # LM loss, penalty, first tokens', all tokens'

    def _refresh(self, step: int) -> None:
        progress, recipe = self.progress, self.recipe
        refresh = ranks.from_first(lambda: self.prober.refresh(step))
        probe = refresh.probe
        progress.directions.append(probe.direction.tolist())
        first, previous = (torch.tensor(each) for each in (progress.directions[0], progress.directions[-2:][0]))
        drifts = {"drift": previous, "drift_from_start": first}
        angles = {name: subspace_angles(probe.direction, other)[0] for name, other in drifts.items()}
        progress.refreshes.append({"step": step, "probe_accuracy": probe.accuracy, **angles})
        progress.tracking += [{"step": step, **row} for row in refresh.tracked]
        if recipe.arm != "static" or not progress.subspace:
            subspace = probe.weight if recipe.subspace == "span" else probe.direction
            if recipe.arm == "random":
                subspace = torch.from_numpy(np.random.default_rng([recipe.seed, step]).normal(size=subspace.shape))
            progress.subspace, progress.mix = subspace.tolist(), probe.mix.tolist()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % self.recipe.refresh_every == 0:
            self._refresh(state.global_step)
        self.penalty.aim(torch.tensor(self.progress.subspace), torch.tensor(self.progress.mix))

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        step = state.global_step
        lm_loss, penalty, first, every = np.sum(ranks.gathered(self.sums), axis=0).tolist()
        self.sums = np.zeros(4)
        share = first / every if every else 0.0
        self.progress.steps.append({"step": step, "lm_loss": lm_loss, "penalty": penalty, "first_token_share": share})
        if step % self.steps_per_epoch == 0 or step == state.max_steps:
            self._validate(model, step)
            if self.progress.stalled_epochs(self.recipe.threshold) >= self.recipe.patience and step < state.max_steps:
                log.info("Stopping early at step %d: the validation loss no longer improves.", step)
                control.should_training_stop = True
        control.should_save = step % self.recipe.save_every == 0 and not control.should_training_stop
        if control.should_save and not all(bool(parameter.isfinite().all()) for parameter in model.parameters()):
            raise not_finite("model", step)
        next(self.ticks, None)

    def _validate(self, model: Any, step: int) -> None:
        model.eval()
        batches = [
            self.validation[n : n + _VALIDATION_BATCH] for n in range(0, len(self.validation), _VALIDATION_BATCH)
        ]
        with torch.no_grad():
            own = batches[ranks.own() :: ranks.count()]
            total = sum(float(self.scorer.losses(model, pack(some, share=self.scorer.share)).sum()) for some in own)
        loss = sum(ranks.gathered(total)) / sum(len(example.answer) for example in self.validation)
        if not math.isfinite(loss):
            raise not_finite("validation loss", step)
        if all(loss < row["validation_loss"] for row in self.progress.validation):
            ranks.from_first(lambda: self._keep(model))
        self.progress.validation.append({"step": step, "validation_loss": loss})

    def _keep(self, model: Any) -> None:
        fresh = self.model_folder.with_name(".model-in-writing")
        shutil.rmtree(fresh, ignore_errors=True)
        model.save_pretrained(fresh)
        self.tokenizer.save_pretrained(fresh)
        self.model_folder.mkdir(exist_ok=True)
        for path in fresh.iterdir():
            path.replace(self.model_folder / path.name)
        fresh.rmdir()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        ranks.wait()
        path = Path(args.output_dir, f"checkpoint-{state.global_step}", STATE_FILE)
        ranks.from_first(lambda: files.write_json(path, asdict(self.progress)))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._refresh(state.global_step)
