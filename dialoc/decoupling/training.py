"""One fine-tuning run, on `transformers.Trainer`."""

import logging
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import PrinterCallback, Trainer, TrainingArguments

from dialoc import files, ranks, work
from dialoc.contrasts.sharing import sentence_key
from dialoc.decoupling.monitor import STATE_FILE, Monitor, Progress, not_finite
from dialoc.decoupling.packing import Scorer, pack
from dialoc.decoupling.penalty import Penalty
from dialoc.decoupling.probing import Prober
from dialoc.decoupling.recipe import Recipe
from dialoc.decoupling.schedule import Schedule, Share
from dialoc.decoupling.tasks import Task
from dialoc.errors import DialocError
from dialoc.models.allocator import reuse_freed_memory
from dialoc.models.pairs import MAX_TOKENS
from dialoc.models.sources import ModelSource, resolve
from dialoc.models.weights import check_fits, load_weights
from dialoc.models.widened import Widened

log = logging.getLogger(__name__)


def share_loss(model: Any, share: Share, scorer: Scorer, penalty: Penalty, recipe: Recipe) -> tuple[Tensor, np.ndarray]:
    """This pass's part of the step's loss, and of the sums that `Monitor` logs.

    Both terms are divided by the whole step's token counts, so the parts simply add up.
    """
    batch = pack(share.examples, share=scorer.share)
    with penalty.watching():
        lm_loss = scorer.losses(model, batch).sum() / share.labels
    weight = 0.0 if recipe.arm == "baseline" else recipe.penalty_weight
    with torch.set_grad_enabled(weight != 0):
        projections = penalty.projections()
        size = (projections * batch.penalised(recipe.penalty_tokens).to(projections)).sum() / share.penalised
    counted = projections.detach().cpu() * batch.counts
    sums = np.array([lm_loss.item(), size.item(), counted[batch.positions == 0].sum(), counted.sum()])
    return (lm_loss + weight * size) * share.counts, sums * share.counts


class _Trainer(Trainer):
    monitor: Monitor
    _pass = (0, 0)  # the step, and the passes made in it

    def compute_loss(self, model: Any, inputs: dict[str, Share], **_: Any) -> Tensor:
        monitor, step = self.monitor, self.state.global_step
        # Dropout then depends on nothing that a resumed run, or a refresh, could have done otherwise.
        self._pass = (step, self._pass[1] + 1 if self._pass[0] == step else 1)
        torch.manual_seed(np.random.SeedSequence([monitor.recipe.seed, ranks.own(), *self._pass]).generate_state(1)[0])
        loss, sums = share_loss(model, inputs["share"], monitor.scorer, monitor.penalty, monitor.recipe)
        if not np.isfinite(sums).all() or not bool(loss.isfinite()):
            raise not_finite("loss", step + 1)
        monitor.sums += sums
        return loss * ranks.count()  # gradients are averaged over processes


def _arguments(recipe: Recipe, steps: int, device: torch.device, folder: Path) -> Any:
    precision = recipe.precision
    if precision == "auto":
        precision = "bfloat16" if device.type == "cuda" and torch.cuda.is_bf16_supported() else "float32"
    arguments = TrainingArguments(
        output_dir=str(folder),
        max_steps=steps,
        per_device_train_batch_size=1,  # an item of the schedule is a whole pass
        gradient_accumulation_steps=recipe.accumulate,
        train_sampling_strategy="sequential",
        learning_rate=recipe.learning_rate,
        bf16=precision == "bfloat16",
        fp16=precision == "float16",
        activation_checkpointing=recipe.gradient_checkpointing,
        activation_checkpointing_kwargs={"use_reentrant": False},  # the other kind detaches hook points
        use_cpu=device.type == "cpu",
        ddp_backend="gloo" if device.type == "cpu" and ranks.count() > 1 else None,
        ddp_find_unused_parameters=False,
        seed=recipe.seed,
        save_strategy="no",
        save_total_limit=2,
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or Trainer would spread one packed batch over all GPUs
    return arguments


def _last_checkpoint(folder: Path) -> Path | None:
    for checkpoint in folder.glob("checkpoint-*"):
        if not (checkpoint / STATE_FILE).exists():
            shutil.rmtree(checkpoint)
    return max(folder.glob("checkpoint-*"), key=lambda path: int(path.name.rpartition("-")[2]), default=None)


def train(model: Any, tokenizer: Any, task: Task, recipe: Recipe, folder: Path) -> Progress:
    """Fine-tunes a plain Hugging Face model, resuming from what `folder` holds.

    `folder/model` gets the weights with the best validation loss; `model` itself is left with the last.
    """
    reuse_freed_memory()
    ranks.use_device(str(model.device))
    checkpoints = folder / "checkpoints"
    resumed = ranks.from_first(lambda: _last_checkpoint(checkpoints))
    progress = Progress.read(resumed) if resumed else Progress()
    progress.sentences = sorted({sentence_key(text) for column in task.train.columns.values() for text in column})
    examples = task.examples(task.train, tokenizer)
    schedule, scorer = Schedule(examples, recipe, ranks.count()), Scorer(model, examples)
    penalty = Penalty(model, recipe.points)
    trained = model.requires_grad_(True)
    if recipe.lora_rank:
        torch.manual_seed(recipe.seed)
        lora = LoraConfig(
            r=recipe.lora_rank, lora_alpha=2 * recipe.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        trained = get_peft_model(model, lora)
        # Each process has read these from the same file. Receiving them again would move them to float32 memory.
        stored = [
            name for name, weight in trained.named_parameters(remove_duplicate=False) if isinstance(weight, Widened)
        ]
        trained._ddp_params_and_buffers_to_ignore = stored
    label = f"Training {folder.parent.name}, seed {recipe.seed}"
    ticks = iter(work.track(label, range(len(progress.steps), schedule.steps)))
    monitor = Monitor(
        recipe,
        progress,
        penalty,
        Prober(model, tokenizer, task, recipe, penalty.points),
        scorer,
        task.examples(task.validation, tokenizer),
        schedule.steps_per_epoch,
        tokenizer,
        folder / "model",
        ticks,
    )
    use_cache = getattr(model.config, "use_cache", True)
    trainer = _Trainer(
        trained,
        _arguments(recipe, schedule.steps, model.device, checkpoints),
        data_collator=lambda items: {"share": items[0]},
        train_dataset=schedule,
        callbacks=[monitor],
    )
    model.config.use_cache = use_cache  # Trainer turns it off, and the saved model would generate slowly
    trainer.monitor, trainer.loss_is_scaled_for_ga = monitor, True
    trainer.remove_callback(PrinterCallback)
    next(ticks, None)
    try:
        with torch.enable_grad():
            trainer.train(resume_from_checkpoint=resumed and str(resumed))
    finally:
        getattr(ticks, "close", lambda: None)()

    def finish() -> None:
        files.write_json(folder / STATE_FILE, asdict(progress))
        shutil.rmtree(checkpoints, ignore_errors=True)

    ranks.from_first(finish)
    return progress


def train_source(source: ModelSource, task: Task, recipe: Recipe, folder: Path) -> Progress:
    """`train` from a model's weights on disk, unless `folder` holds the finished run."""
    if (folder / STATE_FILE).exists():
        return Progress.read(folder)
    if not recipe.lora_rank:  # the weights, their gradients and Adam's two moments
        source = replace(source, may_widen=False)
        if source.dtype != "float32":
            log.warning("Small updates round away in %s weights. Use --dtype float32, or --lora-rank.", source.dtype)
        check_fits(source, 4 * source.weight_bytes, "That is for full fine-tuning: try --lora-rank 16.")
    return train(load_weights(source), source.tokenizer(), task, recipe, folder)


def fine_tune(model: str | Path, task: Task, recipe: Recipe, folder: str | Path, *, device: str = "auto") -> Path:
    """Runs one arm with one seed, and returns the folder of the model with the best validation loss.

    The same call resumes an interrupted run, and returns at once on a finished one.

    Args:
        model: An alias, a hub id or a folder.
        task: The splits and the directions, from `Task.of`.
        recipe: The arm, the seed and the training settings.
        folder: Where to keep the run: a new or empty folder, or that of the same call.
        device: "auto" takes a GPU if there is one.
    """
    source, folder = resolve(str(model), device=device), Path(folder)
    task, _ = task.usable(source.tokenizer(), MAX_TOKENS)
    prompts = [task.prompt(route, "") for route in task.routes]
    key = files.digest([source.revision, source.dtype, asdict(recipe), task.train.digest(), task.dominant, prompts])
    marker = folder / "recipe.json"
    if any(folder.glob("*")) and not (marker.exists() and files.read_json(marker).get("key") == key):
        raise DialocError(f"{folder} holds another run, or other files. Choose another folder.")
    files.write_json(marker, {"format_version": 1, "key": key, "model": source.location, "recipe": asdict(recipe)})
    train_source(source, task, recipe, folder)
    return folder / "model"
