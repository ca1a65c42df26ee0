"""One fine-tuning run, on `transformers.Trainer`."""

import copy
import logging
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PrinterCallback, Trainer, TrainingArguments

from dialoc import files, ranks, seals, upgrades, work
from dialoc.contrasts.sharing import sentence_key
from dialoc.decoupling.monitor import Monitor
from dialoc.decoupling.objective import Objective, probed_points
from dialoc.decoupling.packing import Scorer
from dialoc.decoupling.precision import precision_of, resolve_precision
from dialoc.decoupling.probing import Prober
from dialoc.decoupling.progress import STATE_FILE, Diverged, Progress
from dialoc.decoupling.recipe import Recipe
from dialoc.decoupling.schedule import Part, Schedule
from dialoc.decoupling.tasks import TRAINED_TO_CHAT, Task
from dialoc.decoupling.trainable import trainable
from dialoc.errors import DialocError
from dialoc.models.allocator import reuse_freed_memory
from dialoc.models.pairs import MAX_TOKENS
from dialoc.models.products import use_fast_products
from dialoc.models.sources import ModelSource, resolve
from dialoc.models.weights import check_fits, load_weights

log = logging.getLogger(__name__)


class _Trainer(Trainer):
    monitor: Monitor

    def compute_loss(self, model: Any, inputs: dict[str, Part], **_: Any) -> Tensor:
        monitor, part = self.monitor, inputs["part"]
        if not part.examples:
            return torch.zeros((), device=self.args.device, requires_grad=True)
        part.seed_dropout()
        weight = monitor.progress.penalty_weight or 0.0
        terms = monitor.objective.terms(model, part, penalty_gradient=weight != 0)
        loss = terms.lm_loss + weight * terms.penalty
        monitor.sums.update({name: term.item() for name, term in {**terms._asdict(), "loss": loss}.items()})
        return loss * ranks.count()  # gradients are averaged over processes


class _Arguments(TrainingArguments):
    """Alone, Trainer takes the first GPU, wherever the model is."""

    placed: torch.device | None = None

    @property
    def device(self) -> torch.device:
        usual = super().device
        return self.placed or usual


def _arguments(recipe: Recipe, steps: int, precision: str, device: torch.device, folder: Path) -> Any:
    arguments = _Arguments(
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
    if device.type == "cuda" and ranks.count() == 1:
        arguments.placed = arguments.distributed_state.device = device
        torch.cuda.set_device(device)
    return arguments


def _last_checkpoint(folder: Path) -> Path | None:
    for checkpoint in folder.glob("checkpoint-*"):
        if not ((checkpoint / STATE_FILE).exists() and seals.is_intact(checkpoint)):
            shutil.rmtree(checkpoint)
    return max(folder.glob("checkpoint-*"), key=lambda path: int(path.name.rpartition("-")[2]), default=None)


def _begun(kept_in: Path, folder: Path, task: Task, recipe: Recipe, tokenizer: Any) -> Progress:
    """The record of a run or of its checkpoint. Going on with other prompts is refused."""
    saved = vars(Progress.read(kept_in))
    begun = Progress(**upgrades.training_record(saved, recipe.weight, bool(tokenizer.chat_template)))
    if begun.steps and begun.chat != task.chats(tokenizer):
        how, flag = ("with", "--chat") if begun.chat else ("without", "--no-chat")
        raise DialocError(f"{folder} was trained {how} the chat template. To go on with it, pass {flag}.")
    return begun


def train(
    model: Any,
    tokenizer: Any,
    task: Task,
    recipe: Recipe,
    folder: Path,
    shared: dict[Any, Any] | None = None,
    commit: str | None = None,
) -> Progress:
    """Fine-tunes a plain Hugging Face model, resuming from what `folder` holds.

    `folder/model` gets the weights with the best validation loss; `model` itself is left with the last. Runs that
    differ only in arm, dose, refresh interval and seed may be given one `shared` dict, to do their common work once.
    An adapter records `commit`, the hub's revision of the model.
    """
    reuse_freed_memory()
    use_fast_products(model)
    ranks.use_device(str(model.device))
    checkpoints = folder / "checkpoints"
    resumed = ranks.from_first(lambda: _last_checkpoint(checkpoints))
    task = task.for_model(tokenizer, model.generation_config)
    progress = _begun(resumed, folder, task, recipe, tokenizer) if resumed else Progress()
    progress.sentences = sorted({sentence_key(text) for column in task.train.columns.values() for text in column})
    if resumed:
        progress.precision = precision_of(progress, recipe.precision, model.device.type)
    else:
        progress.precision = resolve_precision(recipe.precision, model.device.type, model.config)
    if tokenizer.chat_template:  # saved so, the model is later prompted as it was trained
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.chat_template = tokenizer.chat_template if task.chat else None
        tokenizer.init_kwargs[TRAINED_TO_CHAT] = task.chat
    examples = task.examples(task.train, tokenizer)
    schedule = Schedule(examples, recipe, ranks.count(), joins=model.device.type == "cpu")
    scorer = Scorer(model, examples)
    progress.packed, progress.chat = scorer.share, task.chats(tokenizer)
    objective, trained = Objective(model, scorer, recipe), trainable(model, recipe, commit)
    label = f"Training {folder.parent.name}, seed {recipe.seed}"
    ticks = iter(work.track(label, range(len(progress.steps), schedule.steps)))
    monitor = Monitor(
        recipe,
        progress,
        objective,
        Prober(model, tokenizer, task, recipe, probed_points(model, recipe)),
        schedule,
        task.examples(task.validation, tokenizer),
        tokenizer,
        folder / "model",
        ticks,
        {} if shared is None else shared,
    )
    use_cache = getattr(model.config, "use_cache", True)
    trainer = _Trainer(
        trained,
        _arguments(recipe, schedule.steps, progress.precision, model.device, checkpoints),
        data_collator=lambda items: {"part": items[0]},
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
    ranks.from_first(lambda: _finish(progress, folder))
    return progress


def _finish(progress: Progress, folder: Path) -> None:
    files.write_json(folder / STATE_FILE, asdict(progress))
    shutil.rmtree(folder / "checkpoints", ignore_errors=True)


def train_source(
    source: ModelSource,
    task: Task,
    recipe: Recipe,
    folder: Path,
    shared: dict[Any, Any] | None = None,
    *,
    may_diverge: bool = False,
) -> Progress:
    """`train` from a model's weights on disk, unless `folder` holds the finished run.

    With `may_diverge`, a run that diverges is finished too, and its record says why.
    """
    if (folder / STATE_FILE).exists():
        progress = _begun(folder, folder, task, recipe, source.tokenizer())
        if progress.diverged and not may_diverge:
            raise Diverged(progress, progress.diverged)
        return progress
    if not recipe.lora_rank:  # the weights, their gradients and Adam's two moments
        source = replace(source, may_widen=False)
        if source.dtype != "float32":
            log.warning("Small updates round away in %s weights. Use --dtype float32, or --lora-rank.", source.dtype)
        check_fits(source, 4 * source.weight_bytes, "That is for full fine-tuning: try --lora-rank 16.")
    try:
        return train(load_weights(source), source.tokenizer(), task, recipe, folder, shared, source.checkpoint.commit)
    except Diverged as error:
        if not may_diverge:
            raise
        progress = replace(error.progress, diverged=error.reason)
    ranks.from_first(lambda: _finish(progress, folder))
    return progress


def claim_folder(source: ModelSource, task: Task, recipe: Recipe, folder: Path) -> None:
    """Marks `folder` as this run's, and refuses one that holds anything else."""
    prompts = [task.prompt(route, "") for route in task.routes] + ([] if task.chat else ["no chat"])
    key = files.digest([source.revision, source.dtype, recipe.recorded(), task.train.digest(), task.dominant, prompts])
    marker = folder / "recipe.json"
    if any(folder.glob("*")) and not (marker.exists() and files.read_json(marker).get("key") == key):
        raise DialocError(f"{folder} holds another run, or other files. Choose another folder.")
    files.write_json(marker, {"format_version": 1, "key": key, "model": source.location, "recipe": recipe.recorded()})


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
    task, _ = task.suited_to(source, MAX_TOKENS)
    claim_folder(source, task, recipe, folder)
    train_source(source, task, recipe, folder)
    return folder / "model"
