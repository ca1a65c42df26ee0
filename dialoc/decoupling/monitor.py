"""What happens between steps: refreshing the probe, dosing, validating, keeping the best model, and resuming."""

import logging
import math
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from transformers import TrainerCallback

from dialoc import files, ranks, seals
from dialoc.decoupling import dose
from dialoc.decoupling.arms import BASELINE, Aim
from dialoc.decoupling.objective import Objective
from dialoc.decoupling.probing import Prober
from dialoc.decoupling.progress import STATE_FILE, Diverged, Progress, Unaimed
from dialoc.decoupling.recipe import Recipe
from dialoc.decoupling.schedule import Schedule
from dialoc.decoupling.tasks import Example
from dialoc.probes import subspace_angles

log = logging.getLogger(__name__)
T = TypeVar("T")

VALIDATION_BATCH = 8
_LOST_STEPS = 10  # in a row, with a loss that has doubled and is worse than guessing


def _elsewhere(aim: Aim) -> Aim:
    return aim._replace(subspace=np.roll(aim.subspace, 1, axis=0))


@dataclass
class Monitor(TrainerCallback):
    recipe: Recipe
    progress: Progress
    objective: Objective
    prober: Prober
    schedule: Schedule
    validation: Sequence[Example]
    tokenizer: Any
    model_folder: Path
    ticks: Iterator[int]  # advances the progress bar
    shared: dict[Any, Any]  # what the runs of one comparison have measured on the untuned model
    sums: Counter[str] = field(default_factory=Counter)  # of the step's `Terms`, and of the whole `loss`
    gradient_share: float | None = None
    _doubt: str = ""  # why the first aim is noise, if it is

    def _once(self, key: tuple[Any, ...], compute: Callable[[], T]) -> T:
        key = (self.recipe.seed, *key)
        if key not in self.shared:
            self.shared[key] = compute()
        return self.shared[key]

    def _aimed(self, fitted: Aim, step: int) -> Aim:
        return self.objective.arm.aim(fitted, self.progress.aim, np.random.default_rng([self.recipe.seed, step]))

    def _refresh(self, step: int) -> None:
        def fit() -> Any:
            return ranks.from_first(lambda: self.prober.refresh(step))

        progress, refresh = self.progress, fit() if step else self._once(("probe",), fit)
        probe = refresh.probe
        earlier = progress.directions or [probe.direction.tolist()]
        drifts = {"drift": earlier[-1], "drift_from_start": earlier[0]}
        angles = {name: subspace_angles(probe.direction, torch.tensor(other))[0] for name, other in drifts.items()}
        progress.directions.append(probe.direction.tolist())
        progress.refreshes.append({"step": step, "probe_accuracy": probe.accuracy, **angles})
        progress.tracking += [{"step": step, **row} for row in refresh.tracked]
        subspace = probe.weight if self.recipe.subspace == "span" else probe.direction
        fitted = Aim(subspace.numpy(), probe.mix.numpy())
        aim = self._aimed(fitted, step)
        if refresh.doubt and not np.array_equal(aim.subspace, self._aimed(_elsewhere(fitted), step).subspace):
            # The arm follows this probe, which is noise. Later on that may be the penalty's own doing.
            self._doubt = "" if progress.aim else refresh.doubt
            if progress.aim and self.objective.arm != BASELINE:
                log.warning("At step %d the arm keeps its direction: %s.", step, refresh.doubt)
            aim = progress.aim or aim
        progress.subspace, progress.mix = aim.subspace.tolist(), aim.mix.tolist()
        progress.aims.append({"step": step, "subspace": progress.subspace, "mix": progress.mix})

    def _share_at_lambda_one(self, model: Any, step: int) -> float:
        return dose.share_at_lambda_one(model, self.objective, self.schedule.parts(step, ranks.own()))

    def _set_dose(self, model: Any) -> None:
        """Before the first step. A resumed run has its lambda in `progress`."""
        name, asked = self.objective.arm.name, self.recipe.share
        steps = range(min(dose.CALIBRATION_STEPS if asked else 1, self.schedule.steps))
        shares = self._once((name, steps), lambda: [self._share_at_lambda_one(model, step) for step in steps])
        dose.check_has_gradient(shares, name)
        weight = self.progress.penalty_weight = dose.weight_for(asked, shares) if asked else self.recipe.weight
        self.gradient_share = weight * shares[0]
        if self.gradient_share < dose.NEXT_TO_NOTHING:
            log.warning(
                "At lambda %.2g the penalty is only %.1g%% of the gradient, so it will hardly act, and the run will "
                "say little about the method. Try --penalty-share 0.01 0.1 1.",
                *(weight, 100 * self.gradient_share),
            )

    def on_step_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        done, progress = state.global_step, self.progress
        if done % self.recipe.refresh_every == 0:
            self._refresh(done)
        assert progress.aim
        self.objective.aim(progress.aim)
        self.gradient_share = None
        if self.objective.arm == BASELINE:
            progress.penalty_weight = 0.0
        elif done == 0:
            if self._doubt and self.objective.projects(model, self.schedule.parts(0, 0)[0]):
                raise Unaimed(self.objective.arm.name, self._doubt)
            self._set_dose(model)
        elif dose.is_measured(done + 1):
            self.gradient_share = (progress.penalty_weight or 0.0) * self._share_at_lambda_one(model, done)

    def _is_lost(self) -> bool:
        losses = [row["lm_loss"] for row in self.progress.steps]
        return min(losses[-_LOST_STEPS:]) > max(2 * losses[0], math.log(len(self.tokenizer)))

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        # Each test of divergence is on what all processes share, so that they all stop together.
        step, progress = state.global_step, self.progress
        every = ranks.gathered(self.sums)
        sums, self.sums = {name: sum(of_process[name] for of_process in every) for name in self.sums}, Counter()
        if not all(map(math.isfinite, sums.values())):
            raise Diverged(progress, f"the loss is not finite at step {step}")
        row = {"step": step, "lm_loss": sums["lm_loss"], "penalty": sums["penalty"]}
        row["first_token_share"] = sums["at_first_tokens"] / sums["at_all_tokens"] if sums["at_all_tokens"] else 0.0
        progress.steps.append(row | {"gradient_share": self.gradient_share})
        if self._is_lost():
            raise Diverged(progress, f"by step {step} the loss has doubled, and is worse than guessing")
        validates = step % self.schedule.steps_per_epoch == 0 or step == state.max_steps
        control.should_save = step % self.recipe.save_every == 0
        is_read = validates or control.should_save or step % self.recipe.refresh_every == 0
        if is_read and not all(bool(weight.isfinite().all()) for weight in model.parameters()):
            raise Diverged(progress, f"the model is not finite at step {step}")
        if validates:
            self._validate(model, step)
            if progress.stalled_epochs(self.recipe.threshold) >= self.recipe.patience and step < state.max_steps:
                log.info("Stopping early at step %d: the validation loss no longer improves.", step)
                control.should_training_stop, control.should_save = True, False
        next(self.ticks, None)

    def _validate(self, model: Any, step: int) -> None:
        model.eval()
        scorer, starts = self.objective.scorer, range(0, len(self.validation), VALIDATION_BATCH)
        batches = [self.validation[start : start + VALIDATION_BATCH] for start in starts[ranks.own() :: ranks.count()]]
        with torch.no_grad():
            total = sum(float(scorer.losses(model, scorer.pack(some)).sum()) for some in batches)
        loss = sum(ranks.gathered(total)) / sum(len(example.answer) for example in self.validation)
        if not math.isfinite(loss):
            raise Diverged(self.progress, f"the validation loss is not finite at step {step}")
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
        ranks.from_first(lambda: self._complete(Path(args.output_dir, f"checkpoint-{state.global_step}")))

    def _complete(self, checkpoint: Path) -> None:
        files.write_json(checkpoint / STATE_FILE, asdict(self.progress))
        seals.seal(checkpoint)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._refresh(state.global_step)
