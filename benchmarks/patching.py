"""The last-token layer sweep: dialoc beside the usual ways to get the same curve, and beside the floor."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import tyro
from common import QWEN_SHAPE, describe, hooked_twin, peak_memory, stock_model, timed
from release import FIRST_RELEASE, released

import dialoc
from dialoc import patching
from dialoc.models.layout import padded, plan_batches
from dialoc.models.sources import resolve
from dialoc.patching.last_token import layer_sweeps

_FLOOR_TOKENS = 1024  # in one pass on a CPU


@dataclass
class Settings:
    model: str = "smollm2-135m"
    """A Llama-style model, or qwen2.5-1.5b-shape: random weights with SmolLM2's tokenizer."""
    contrast: str = "d1"
    pairs: int = 50
    sample: int = 4
    """The slow methods are timed on this many pairs, at evenly spaced ranks of length, and scaled up."""
    idioms: bool = True
    """Also time the TransformerLens and nnsight idioms, and dialoc on nnsight."""
    memory_pairs: int = 0
    """Also measure peak memory on this many pairs, repeating the contrast as needed."""
    rounds: int = 3
    """The quick methods take turns this many times, and the median counts."""
    release: str | None = FIRST_RELEASE
    """Also time the command's default job, three starter sets with their nulls, beside this commit's."""
    device: str = "auto"


def transfer(logits_a, logits_b, patched):
    log_p = torch.stack([logits_a, *patched]).cpu().double().log_softmax(-1)
    kl = (log_p.exp() * (log_p - logits_b.cpu().double().log_softmax(-1))).sum(-1)
    return (1 - kl[1:] / kl[0]).numpy()


def rerun(model, a, b, layers=None):
    """The paper's method: the stock model, one sentence a pass, one pass a layer."""
    blocks, kept = [model.model.layers[layer] for layer in layers or range(len(model.model.layers))], []
    handles = [block.register_forward_hook(lambda _, __, out: kept.append(out[0, -1])) for block in blocks]
    logits_b = model(b).logits[0, -1]
    for handle in handles:
        handle.remove()

    def patch(value, _, __, out):
        out[0, -1] = value

    patched = []
    for block, value in zip(blocks, kept, strict=True):
        with block.register_forward_hook(partial(patch, value)):
            patched.append(model(a).logits[0, -1])
    return transfer(model(a).logits[0, -1], logits_b, patched)


def lens_idiom(bridge, a, b):
    """`run_with_cache`, then `run_with_hooks` for each layer."""
    names = [f"blocks.{layer}.hook_resid_post" for layer in range(bridge.cfg.n_layers)]
    logits_b, cache = bridge.run_with_cache(b, names_filter=names)

    def patch(name, activation, hook):
        activation[0, -1] = cache[name][0, -1]
        return activation

    patched = [bridge.run_with_hooks(a, fwd_hooks=[(name, partial(patch, name))])[0, -1] for name in names]
    return transfer(bridge(a)[0, -1], logits_b[0, -1], patched)


def nnsight_idiom(traced, a, b):
    """One trace of the source, then one batch with a row for each layer."""
    import nnsight

    blocks = traced.model.layers
    with traced.trace(b):
        kept = nnsight.save([block.output[0, -1] for block in blocks])
        logits_b = traced.output.logits[0, -1].save()
    with traced.trace(a.repeat(len(blocks) + 1, 1), logits_to_keep=1):
        for layer, block in enumerate(blocks):
            block.output[layer + 1, -1] = kept[layer]
        logits = traced.output.logits[:, -1].save()
    return transfer(logits[0], logits_b, logits[1:])


def floor(model, sides, budget):
    """Two clean passes, length-sorted and batched, with logits at one position."""
    for side in sides:
        for indices in plan_batches([len(tokens) for tokens in side], budget):
            batch = padded([side[index] for index in indices])
            model(batch.ids.to(model.device), logits_to_keep=1, use_cache=False)


def default_job(model, settings: Settings) -> None:
    names = ["d1", "d2", "d3"]
    contrasts = [dialoc.load_contrast(name)[:50] for name in names]
    ours, theirs = [], []
    with released(settings.release, resolve(settings.model).location, settings.device) as sweep:
        for _ in range(settings.rounds):
            seconds, sweeps = timed(partial(layer_sweeps, null=True), model, contrasts)
            ours.append(seconds)
            seconds, expected = sweep(names, 50, True)
            theirs.append(seconds)
    gap = max(np.abs(sweeps[name].transfer - own).max() for name, own in zip(names, expected, strict=True))
    ratios = ", ".join(f"{old / new:.2f}" for old, new in zip(theirs, ours, strict=True))
    print(f"The default job with its nulls: {np.median(ours):.1f} s, against {np.median(theirs):.1f} s in", end=" ")
    print(f"{settings.release}: {np.median(theirs) / np.median(ours):.2f}x (by round: {ratios}); largest gap {gap:.0e}")


def main(settings: Settings) -> None:
    stock, tokenizer = stock_model(settings.model, settings.device)
    model = hooked_twin(stock, tokenizer)
    whole = dialoc.load_contrast(settings.contrast)
    contrast = whole[: settings.pairs]
    floor(stock, [model.tokenize(contrast.texts_a[:2])], model.batch_tokens)  # warm-up
    with peak_memory() as peak:
        sweep = patching.layer_sweep(model, contrast)
    weights = sum(parameter.nbytes for parameter in stock.parameters()) / 2**30
    print(f"{settings.model}, float32, {len(sweep.contrast)} pairs of {contrast.name}; {describe(stock)}")
    print(f"Peak memory {peak.gib:.2f} GiB, of which weights {weights:.2f} GiB")
    if settings.memory_pairs:
        repeated = [whole[index % len(whole)] for index in range(settings.memory_pairs)]
        with peak_memory() as peak:
            patching.layer_sweep(model, whole.with_pairs(dialoc.Pair(p.text_a, p.text_b) for p in repeated))
        print(f"Peak memory on {settings.memory_pairs} pairs {peak.gib:.2f} GiB")

    sides = [model.tokenize(texts) for texts in (sweep.contrast.texts_a, sweep.contrast.texts_b)]
    by_length = np.argsort([len(tokens) for tokens in sides[0]])
    sample = by_length[((np.arange(settings.sample) + 0.5) * len(by_length) / settings.sample).astype(int)]
    print(
        f"Slow methods: {len(sample)} pairs, of {np.mean([len(sides[0][n]) for n in sample]):.1f} tokens in a",
        end="",
    )
    print(f" on average (all pairs: {np.mean([len(tokens) for tokens in sides[0]]):.1f})")

    def scaled(method, target):
        pairs = [[torch.tensor([side[index]], device=stock.device) for side in sides] for index in sample]
        seconds, curves = timed(lambda: [method(target, a, b) for a, b in pairs])
        return seconds * len(by_length) / len(sample), np.abs(np.stack(curves) - sweep.transfer[sample]).max()

    budget = _FLOOR_TOKENS if stock.device.type == "cpu" else model.batch_tokens
    turns = [
        (timed(patching.layer_sweep, model, contrast)[0], timed(floor, stock, sides, budget)[0])
        for _ in range(settings.rounds)
    ]
    print("dialoc against the floor, by round:", ", ".join(f"{ours / least:.2f}" for ours, least in turns))
    ours, least = np.median(turns, axis=0)
    rows = {"dialoc (lens)": (ours, None), "rerun for each layer": scaled(rerun, stock)}
    rows["floor: two clean passes"] = (least, None)
    if settings.idioms:
        rows["TransformerLens idiom"] = scaled(lens_idiom, model.native)
        traced = hooked_twin(stock, tokenizer, "nnsight")
        rows["nnsight idiom"] = scaled(nnsight_idiom, traced.native)
        seconds, other = timed(patching.layer_sweep, traced, contrast)
        rows["dialoc (nnsight)"] = (seconds, np.abs(other.transfer - sweep.transfer).max())
    print(f"{'method':26}{'seconds':>9}{'x rerun':>9}{'x floor':>9}  largest gap to dialoc")
    for name, (seconds, gap) in rows.items():
        speed, cost = rows["rerun for each layer"][0] / seconds, seconds / rows["floor: two clean passes"][0]
        print(f"{name:26}{seconds:9.1f}{speed:9.1f}{cost:9.2f}  {'' if gap is None else f'{gap:.0e}'}")
    if settings.release and settings.model != QWEN_SHAPE:
        default_job(model, settings)


if __name__ == "__main__":
    with torch.no_grad():
        main(tyro.cli(Settings, description=__doc__))
