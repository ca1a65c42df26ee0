"""Trains an SAE on activations streamed from disk."""

import logging
import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from jaxtyping import Float
from sae_lens import SAETrainer
from sae_lens.config import SAETrainerConfig
from sae_lens.saes.sae import SAEMetadata
from safetensors.torch import load_file, save_file
from torch import Tensor

from dialoc import files, seals, work
from dialoc.activations.store import fingerprint
from dialoc.activations.stream import TokenStream
from dialoc.contrasts.sharing import sentence_key
from dialoc.errors import DialocError, check_choice, check_positive
from dialoc.models import HookedModel
from dialoc.sae.architectures import PaperSAE, untrained
from dialoc.sae.loading import load

log = logging.getLogger(__name__)

_SHUFFLED_ROWS = 16_384  # held in memory at a time
_SECONDS_BETWEEN_CHECKPOINTS = 30
_ROWS_PER_FEATURE = 5
_RECORD = "training.json"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """`relu` is the paper's: raw inputs and every token. The others scale their inputs, and leave out first
    tokens and norm outliers. What is None takes the architecture's default."""

    architecture: Literal["topk", "batchtopk", "jumprelu", "relu"] = "topk"
    width: int | None = None  # features; 8 times the activation's width
    k: int = 64  # active features a token
    epochs: int | None = None  # 30 for relu, else 12
    learning_rate: float | None = None  # 3e-4 for relu, else 1e-3
    batch_size: int = 512
    pooling: Literal["tokens", "mean"] = "tokens"
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("architecture", self.architecture, ("topk", "batchtopk", "jumprelu", "relu"))
        check_choice("pooling", self.pooling, ("tokens", "mean"))
        check_positive(
            **{name: getattr(self, name) for name in ("width", "k", "epochs", "learning_rate", "batch_size")}
        )
        if self.width and self.architecture != "relu" and self.k >= self.width:
            raise DialocError(f"--k ({self.k}) must be below --width ({self.width}), the number of features.")

    def filled(self, d_in: int) -> Self:
        epochs, rate = (30, 3e-4) if self.architecture == "relu" else (12, 1e-3)
        return replace(
            self, width=self.width or 8 * d_in, epochs=self.epochs or epochs, learning_rate=self.learning_rate or rate
        )


def _chunks(sizes: np.ndarray, recipe: Recipe) -> Iterator[np.ndarray]:
    """The texts of each epoch in a new order, in groups whose rows are shuffled together."""
    for epoch in range(recipe.epochs or 0):
        order = np.random.default_rng([recipe.seed, epoch]).permutation(np.flatnonzero(sizes))
        yield from np.array_split(order, min(len(order), math.ceil(sizes.sum() / _SHUFFLED_ROWS)))


def _trainer(sae: Any, recipe: Recipe, steps: int) -> Any:
    paper, rate = isinstance(sae, PaperSAE), recipe.learning_rate or 0
    config = SAETrainerConfig(
        total_training_samples=steps * recipe.batch_size,
        train_batch_size_samples=recipe.batch_size,
        lr=rate,
        lr_end=rate / 10,
        lr_warm_up_steps=0 if paper else steps // 20,
        lr_decay_steps=0 if paper else steps // 3,
        dead_feature_window=max(50, steps // 10),
        device=str(sae.device),
    )
    trainer = SAETrainer(config, sae, iter(()))
    if paper:
        trainer.optimizer = torch.optim.AdamW(sae.parameters(), rate)
    return trainer


def _step(trainer: Any, rows: Tensor) -> float:
    trainer.n_training_steps += 1
    if not isinstance(trainer.sae, PaperSAE):
        return trainer.step(rows).loss.item()
    loss = trainer.sae.paper_loss(rows)  # SAELens's own step would clip the gradients, and the paper does not
    loss.backward()
    trainer.optimizer.step()
    trainer.optimizer.zero_grad()
    trainer.sae.post_optimizer_step()
    return loss.item()


def fit(
    rows_of: Callable[[int], Float[Tensor, "row width"]],
    texts: int,
    recipe: Recipe,
    folder: Path,
    metadata: dict[str, Any],
    device: str,
) -> None:
    """Trains on the rows of texts 0 to `texts` - 1, and saves to `folder`, resuming from what it holds."""
    sizes, total, squares = np.zeros(texts, dtype=int), torch.zeros((), dtype=torch.float64), 0.0
    for index in range(texts):
        rows = rows_of(index).double()
        sizes[index], total, squares = len(rows), total + rows.sum(dim=0), squares + float(rows.square().sum())
    mean = total / max(sizes.sum(), 1)
    variance = squares / max(sizes.sum(), 1) - float(mean.square().sum())
    if sizes.sum() < 2 or variance <= 1e-9 * float(mean.square().sum()):
        raise DialocError("There is nothing to train on: the activations are too few, or constant.")
    recipe = recipe.filled(len(mean))
    if sizes.sum() < _ROWS_PER_FEATURE * (recipe.width or 0):
        log.warning(
            "Only %d training tokens for %d features: too few for that width. Add --text, or lower --width.",
            *(sizes.sum(), recipe.width),
        )
    if sizes.sum() <= _SHUFFLED_ROWS:  # every epoch would read the same rows again
        rows_of = cache(rows_of)
    paper = recipe.architecture == "relu"
    scale = 1.0 if paper else math.sqrt(len(mean) / variance)
    batch_counts = [math.ceil(sizes[chunk].sum() / recipe.batch_size) for chunk in _chunks(sizes, recipe)]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.seed)
        shape = {"d_in": len(mean), "d_sae": recipe.width, "metadata": SAEMetadata(**metadata)}
        sae = untrained(recipe.architecture, recipe.k, sum(batch_counts), **shape)
    sae.to(device)  # drawn on the CPU, so that a seed gives the same start on every device
    if not paper:
        sae.b_dec.data += (mean * scale).to(sae.b_dec)
    trainer, record = _trainer(sae, recipe, sum(batch_counts)), files.read_json(folder / _RECORD)
    losses, checkpoints = record["losses"], folder / "checkpoints"
    if losses and not seals.is_intact(checkpoints / str(len(losses))):
        losses.clear()
    if losses:
        sae.load_state_dict(load_file(checkpoints / str(len(losses)) / "weights.safetensors"))
        trainer.load_trainer_state(checkpoints / str(len(losses)))

    chunks, saved = enumerate(_chunks(sizes, recipe)), time.monotonic()
    for number in work.track("Training the SAE", range(len(losses), len(batch_counts))):
        chunk = next(chunk for place, chunk in chunks if place == number)
        rows = torch.cat([rows_of(index) for index in chunk]).to(device) * scale
        order = np.random.default_rng([recipe.seed, number, 1]).permutation(len(rows))
        with torch.enable_grad():
            losses.append(
                float(np.mean([_step(trainer, rows[some]) for some in np.array_split(order, batch_counts[number])]))
            )
        if not math.isfinite(losses[-1]) or losses[-1] > 1e3 * losses[0]:
            raise DialocError(f"The SAE's loss diverged by step {trainer.n_training_steps}. Lower --learning-rate.")
        if time.monotonic() - saved >= _SECONDS_BETWEEN_CHECKPOINTS:
            checkpoint = checkpoints / str(len(losses))
            checkpoint.mkdir(parents=True, exist_ok=True)
            trainer.save_trainer_state(checkpoint)
            save_file(sae.state_dict(), checkpoint / "weights.safetensors")
            seals.seal(checkpoint)
            files.write_json(folder / _RECORD, record)
            for older in set(checkpoints.iterdir()) - {checkpoint}:
                shutil.rmtree(older)
            saved = time.monotonic()
    sae.fold_activation_norm_scaling_factor(scale)
    sae.to("cpu")
    sae.save_inference_model(folder)
    files.write_json(folder / _RECORD, record | {"finished": True, "recipe": asdict(recipe), "rows": int(sizes.sum())})
    shutil.rmtree(checkpoints, ignore_errors=True)


def trained_on(folder: Path) -> set[str]:
    """The keys of the sentences that the SAE in `folder` has seen, if dialoc trained it."""
    return set(files.read_json(folder / _RECORD)["sentences"]) if (folder / _RECORD).exists() else set()


def claim(folder: Path, key: str, texts: Sequence[str] = ()) -> bool:
    """Marks `folder` as this training's, and says whether it has finished."""
    record = files.read_json(folder / _RECORD) if (folder / _RECORD).exists() else {}
    if record:
        files.check_format(folder / _RECORD, record.get("format_version"), 1)
    elif not any(folder.glob("*")):
        record = {"format_version": 1, "key": key, "finished": False, "losses": []}
        files.write_json(folder / _RECORD, record | {"sentences": list(map(sentence_key, texts))})
    if record.get("key") != key:
        raise DialocError(f"{folder} holds another SAE, or other files. Choose another folder.")
    return record["finished"]


def train(
    model: HookedModel,
    texts: Sequence[str],
    point: str,
    folder: str | Path,
    recipe: Recipe | None = None,
    *,
    store: bool = True,
) -> Any:
    """Trains on the distinct `texts` at a hook point, saves in SAELens's format, and returns the saved SAE.

    The same call resumes an interrupted training, and only loads a finished one.

    Args:
        model: The model, with any active hooks.
        texts: The training text.
        point: The hook point, such as blocks.20.hook_resid_post.
        folder: Where to save it: a new or empty folder, or that of the same call.
        recipe: The architecture and its settings; by default TopK.
        store: Whether to read and write the activation store.
    """
    recipe, folder, texts = recipe or Recipe(), Path(folder), list(dict.fromkeys(texts))
    if not texts:
        raise DialocError("There is no text to train the SAE on.")
    stream = TokenStream(model, texts, point, store=store)
    # The norm stands for any active hooks, and for weights that are not in memory.
    key = files.digest([asdict(recipe), point, texts, fingerprint(model.weights()).hex(), f"{stream.outlier_norm:.4g}"])
    if not claim(folder, key, texts):
        every_token, mean = recipe.architecture == "relu", recipe.pooling == "mean"
        metadata = {"model_name": model.name, "hook_name": point, "every_token": every_token}
        metadata |= {"pooling": recipe.pooling, "outlier_norm": stream.outlier_norm}
        metadata["signature"] = asdict(model.signature)
        fit(
            lambda n: stream.rows(texts[n], every_token=every_token, mean=mean),
            len(texts),
            recipe,
            folder,
            metadata,
            str(model.device),
        )
    return load(folder, device=str(model.device))
