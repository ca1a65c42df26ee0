"""A task with four choices beside one plain pass for each choice."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
import tyro
from common import describe, hooked_twin, stock_model, timed

import dialoc
from dialoc import behaviour
from dialoc.behaviour.prompts import prompts_for
from dialoc.contrasts.questions import Question

TEMPLATE = "Read this sentence: {text}\nWhat is it about?"
CHOICES = {
    "one token": ["work", "food", "travel", "family"],
    "several tokens": ["a day at work", "something to eat", "travelling abroad", "friends and family"],
}


@dataclass
class Settings:
    model: str = "smollm2-135m"
    contrast: str = "spelling"
    pairs: int = 40
    sample: int = 15
    """The plain passes are timed on this many prompts, at evenly spaced ranks of length, and scaled up."""
    device: str = "auto"


def plain_passes(stock, answered) -> list[float]:
    """One pass for each choice, the choices of a prompt in one batch, and logits only where they are needed."""
    first, width = answered[0][1], max(len(ids) for ids, _ in answered)
    rows = torch.tensor([ids + [0] * (width - len(ids)) for ids, _ in answered], device=stock.device)
    logits = stock(rows[:, :-1], logits_to_keep=width - first, use_cache=False).logits
    scores = logits.log_softmax(-1).gather(-1, rows[:, first:, None])[..., 0]
    return [float(row[: len(ids) - first].sum()) for row, (ids, _) in zip(scores, answered, strict=True)]


def compare(model, stock, contrast, choices, count) -> str:
    question = Question.checked(TEMPLATE, choices, None)
    prompts = prompts_for(contrast, question, model.encoder, model.max_positions, 512, 0)
    answered = [[(option.ids, option.first) for option in asked.options] for asked in prompts.asked]
    by_length = np.argsort([len(asked.tokens) for asked in prompts.asked])
    sample = by_length[((np.arange(count) + 0.5) * len(by_length) / count).astype(int)]
    plain_passes(stock, answered[0])  # warm-up
    seconds, found = timed(lambda: behaviour.task(model, contrast, choices=choices, template=TEMPLATE))
    by_prompt = [answered[index] for index in sample]
    took, theirs = timed(lambda: [plain_passes(stock, own) for own in by_prompt])
    slow = took * len(by_length) / count
    gap = np.abs(found.table["logprob"].to_numpy().reshape(-1, len(choices))[sample] - theirs).max()
    return f"{seconds:.1f} s, against {slow:.0f} s: {slow / seconds:.1f}x; largest gap {gap:.0e} nats"


def main(settings: Settings) -> None:
    stock, tokenizer = stock_model(settings.model, settings.device)
    model, contrast = hooked_twin(stock, tokenizer), dialoc.load_contrast(settings.contrast)[: settings.pairs]
    behaviour.task(model, contrast[:2], choices=CHOICES["one token"])  # warm-up
    print(f"{settings.model}, float32, {len(contrast)} pairs of {contrast.name}; {describe(stock)}")
    for chat in [False, True] if tokenizer.chat_template else [False]:
        for name, choices in CHOICES.items():
            with model.chat() if chat else nullcontext():
                found = compare(model, stock, contrast, choices, settings.sample)
            print(f"Choices of {name}{', as a chat' if chat else ''}: {found}")


if __name__ == "__main__":
    with torch.no_grad():
        main(tyro.cli(Settings, description=__doc__))
