"""A decoupled training step beside a plain one, and a refresh beside the steps between two refreshes."""

import statistics
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro
from common import describe, peak_memory, stock_model, timed

import dialoc
from dialoc.decoupling import Penalty, Task
from dialoc.decoupling.packing import Scorer, pack
from dialoc.decoupling.probing import Prober
from dialoc.decoupling.recipe import Recipe
from dialoc.decoupling.schedule import Schedule
from dialoc.decoupling.training import share_loss
from dialoc.models.allocator import reuse_freed_memory


@dataclass
class Settings:
    model: str = "smollm2-135m-base"
    corpus: str = "d1"
    corpus_path: Path | None = None
    steps: int = 8
    """Steps of each kind, taken in turn, with the paper's batch of 1 x 4."""
    device: str = "auto"


def main(settings: Settings) -> None:
    reuse_freed_memory()
    model, tokenizer = stock_model(settings.model, settings.device)
    task, recipe = Task.of(dialoc.load_corpus(settings.corpus, path=settings.corpus_path)), Recipe()
    examples = task.examples(task.train, tokenizer)
    scorer, penalty, schedule = Scorer(model, examples), Penalty(model), Schedule(examples, recipe, 1)
    optimizer = torch.optim.AdamW(model.requires_grad_().train().parameters(), recipe.learning_rate, fused=True)
    penalty.aim(torch.randn(model.config.hidden_size))

    def stock(share):
        (example,) = share.examples
        ids, labels = ([head + example.answer] for head in (example.prompt, [-100] * len(example.prompt)))
        return model(torch.tensor(ids, device=model.device), labels=torch.tensor(labels, device=model.device)).loss

    losses = {
        "plain": lambda share: scorer.losses(model, pack(share.examples, share=scorer.share)).sum() / share.labels,
        "decoupled": lambda share: share_loss(model, share, scorer, penalty, recipe)[0],
        "plain, all logits": stock,
    }

    def step(loss, number):
        for part in range(recipe.accumulate):
            loss(schedule[number * recipe.accumulate + part]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def saved_for_backward(loss):
        """MiB of activations that one pass keeps: the part of the memory in which the kinds of step can differ."""
        weights, sizes = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}, {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss(schedule[0])
        return sum(size for address, size in sizes.items() if address not in weights) / 2**20

    step(losses["plain"], 0)  # warm-up
    seconds, peaks = ({name: [] for name in losses} for _ in range(2))
    for number in range(settings.steps):
        for name, loss in losses.items():
            with peak_memory() as peak:
                seconds[name].append(timed(step, loss, number)[0])
            peaks[name].append(peak.gib)
    print(f"{settings.model}, float32, {len(task.train)} training pairs of {task.train.name}; {describe(model)}")
    for name, loss in losses.items():
        ratio = statistics.median(own / plain for own, plain in zip(seconds[name], seconds["plain"], strict=True))
        print(
            f"{name:18} {statistics.mean(seconds[name]):.2f} s a step, {ratio:.2f}x; peak {max(peaks[name]):.2f} GiB, "
            f"{max(peaks[name]) / max(peaks['plain']):.2f}x; activations {saved_for_backward(loss):.1f} MiB"
        )
    refresh = timed(Prober(model, tokenizer, task, recipe, penalty.points).refresh, 0)[0]
    between = recipe.refresh_every * statistics.mean(seconds["decoupled"])
    print(f"refresh with tracking: {refresh:.0f} s, {refresh / between:.1%} of {recipe.refresh_every} steps")


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
