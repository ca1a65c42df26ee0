"""Capture and head ablation beside plain loops, and how the probes' time grows with the sentences."""

import os
import tempfile
from dataclasses import dataclass

import numpy as np
import torch
import tyro
from common import describe, hooked_twin, stock_model, timed

import dialoc
from dialoc import probes
from dialoc.probes.folds import make_folds, out_of_fold, side_labels
from dialoc.protocols import CONTROLLED


@dataclass
class Settings:
    model: str = "smollm2-135m"
    contrast: str = "d1"
    pairs: int = 30
    """For the heads. The screen ranks on these and tests on as many others."""
    sample: int = 3
    """The full rerun is timed on this many heads, and scaled up."""
    sentences: int = 200
    """Pairs for the capture. Growth is measured from a tenth of them."""
    device: str = "auto"


def plain_means(model, sentences, layers):
    """One sentence a pass, without the unembedding."""
    kept = []
    handles = [
        model.model.layers[n].register_forward_hook(lambda _, __, out: kept.append(out[0].mean(0))) for n in layers
    ]
    for ids in sentences:
        model.model(torch.tensor([ids], device=model.device), use_cache=False)
    for handle in handles:
        handle.remove()
    return torch.stack(kept).cpu().numpy()


def plain_head(model, sentences, layer):
    def zero(_, args):
        args[0][..., : model.config.head_dim] = 0

    with model.model.layers[layer].self_attn.o_proj.register_forward_pre_hook(zero):
        pooled = plain_means(model, sentences, [-1])
    pairs = len(sentences) // 2
    out_of_fold(pooled, side_labels(pairs), make_folds(range(pairs), CONTROLLED, 0, ""), standardise=True)


def all_probes(model, acts):
    probes.cosine(acts), probes.cka(acts), probes.logit_lens(model, acts), probes.linear_probe(acts)


def main(settings: Settings) -> None:
    stock, tokenizer = stock_model(settings.model, settings.device)
    model, whole = hooked_twin(stock, tokenizer), dialoc.load_contrast(settings.contrast)
    print(f"{settings.model}, float32, {whole.name}; {describe(stock)}")
    tenth, many = whole[: settings.sentences // 10], whole[: settings.sentences]
    dialoc.capture(model, tenth, store=False)  # warm-up

    ours, acts = timed(dialoc.capture, model, many)
    plain, _ = timed(plain_means, stock, model.tokenize(many.texts_a + many.texts_b), range(model.n_layers))
    print(f"capture, {len(many)} pairs: {ours:.1f} s; one sentence at a time {plain:.1f} s; {plain / ours:.2f}x")
    print(f"the same from the store: {timed(dialoc.capture, model, many)[0]:.1f} s")
    large = ours + timed(all_probes, model, acts)[0]
    small = timed(lambda: all_probes(model, dialoc.capture(model, tenth, store=False)))[0]
    print(f"capture, P1-P4: {small:.1f} s for {len(tenth)} pairs, {large:.1f} s for {len(many)}; {large / small:.1f}x")

    pairs, others = whole[: settings.pairs], whole[settings.pairs : 2 * settings.pairs]
    sentences, count = model.tokenize(pairs.texts_a + pairs.texts_b), model.n_layers * model.n_heads
    layers = np.linspace(0, model.n_layers - 1, settings.sample).astype(int)
    rerun = count * np.mean([timed(plain_head, stock, sentences, layer)[0] for layer in layers])
    print(f"full rerun of {count} heads on {len(pairs)} pairs, from {len(layers)} heads: {rerun:.0f} s")
    seconds, exact = timed(probes.ablate_heads, model, pairs)
    print(f"exact: {seconds:.0f} s; {rerun / seconds:.1f}x")
    seconds, screen = timed(lambda: probes.screen_heads(model, pairs, held_out=others))
    print(f"screen with its 15 exact checks: {seconds:.1f} s; {rerun / seconds:.1f}x")
    for top in (10, 15):
        print(f"the screen's top {top} hold {len(set(screen.top(top)) & set(exact.top(10)))} of the exact top 10")


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as os.environ["DIALOC_CACHE"]:
        main(tyro.cli(Settings, description=__doc__))
