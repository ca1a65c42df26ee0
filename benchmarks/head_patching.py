"""Patching every head at the last token: by forks, beside one rerun for each head."""

from dataclasses import dataclass

import numpy as np
import torch
import tyro
from common import describe, hooked_twin, stock_model, timed
from patching import transfer

import dialoc
from dialoc import patching


@dataclass
class Settings:
    model: str = "smollm2-135m"
    contrast: str = "d1"
    pairs: int = 20
    sample: int = 40
    """The rerun is timed on this many (pair, head) combinations, spread evenly, and scaled up."""
    device: str = "auto"


def main(settings: Settings) -> None:
    stock, tokenizer = stock_model(settings.model, settings.device)
    model, contrast = hooked_twin(stock, tokenizer), dialoc.load_contrast(settings.contrast)[: settings.pairs]
    patching.layer_sweep(model, contrast[:2])  # warm-up
    ours, sweep = timed(lambda: patching.layer_sweep(model, contrast, component="head"))
    seconds, gaps = [], []
    for number, site in enumerate(np.linspace(0, len(sweep.sites) - 1, settings.sample).astype(int)):
        row, (layer, head) = number % len(sweep.contrast), sweep.sites.iloc[site]
        pair, kept = sweep.contrast[row], []
        a, b = (torch.tensor([ids], device=stock.device) for ids in model.tokenize([pair.text_a, pair.text_b]))
        projection = stock.model.layers[layer].self_attn.o_proj

        def part(args, head=head):
            return args[0][0, -1].view(model.n_heads, -1)[head]

        def patch(_, args, kept=kept):
            part(args).copy_(kept[0])

        with projection.register_forward_pre_hook(lambda _, args, kept=kept: kept.append(part(args))):
            logits_b = stock(b).logits[0, -1]
        with projection.register_forward_pre_hook(patch):
            took, output = timed(stock, a)
        seconds.append(took)
        gaps.append(
            abs(transfer(stock(a).logits[0, -1], logits_b, [output.logits[0, -1]])[0] - sweep.transfer[row, site])
        )
    rerun = np.mean(seconds) * sweep.transfer.size
    print(f"{settings.model}, float32, {len(sweep.contrast)} pairs of {contrast.name}; {describe(stock)}")
    print(
        f"{len(sweep.sites)} heads: forks {ours:.1f} s, rerun {rerun:.0f} s, {rerun / ours:.0f}x; gap {max(gaps):.0e}"
    )


if __name__ == "__main__":
    with torch.no_grad():
        main(tyro.cli(Settings, description=__doc__))
