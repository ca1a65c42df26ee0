"""Sampling replies, beside transformers' batched `generate` on the same prompts."""

from dataclasses import dataclass
from statistics import median

import torch
import tyro
from common import describe, hooked_twin, stock_model, timed

import dialoc


@dataclass
class Settings:
    model: str = "gpt2"
    prompts: int = 64
    tokens: int = 48
    turns: int = 3
    device: str = "auto"


def main(settings: Settings) -> None:
    stock, tokenizer = stock_model(settings.model, settings.device)
    model = hooked_twin(stock, tokenizer)
    prompts = dialoc.load_contrast("spelling").texts_b[: settings.prompts]
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left").to(stock.device)
    options = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "pad_token_id": tokenizer.eos_token_id}

    def plain(tokens: int) -> None:
        stock.generate(**inputs, max_new_tokens=tokens, **options)

    def ours(tokens: int) -> None:
        model.generate(prompts, max_new_tokens=tokens, temperature=1.0)

    plain(2), ours(2)  # warm-up
    turns = [[timed(way, settings.tokens)[0] for way in (plain, ours)] for _ in range(settings.turns)]
    ratios = [theirs / own for theirs, own in turns]
    print(f"{settings.model}, float32, {len(prompts)} prompts and {settings.tokens} tokens; {describe(stock)}")
    print("transformers: {:.1f} s. dialoc: {:.1f} s.".format(*map(median, zip(*turns, strict=True))), end=" ")
    print(f"{median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f} by turn)")


if __name__ == "__main__":
    with torch.no_grad():
        main(tyro.cli(Settings, description=__doc__))
