from dataclasses import replace
from pathlib import Path

import torch

from dialoc.decoupling import Recipe, training
from tests.support import plain_model, tokenizer

SMALL = Recipe(
    max_steps=6, batch_size=4, accumulate=1, refresh_every=2, penalty_weight=0.5, learning_rate=1e-4, track_sentences=0
)


def trained(task, name, architecture="llama", **changes):
    model = plain_model(architecture)
    progress = training.train(model, tokenizer(), task, replace(SMALL, **changes), Path(name))
    return model.state_dict(), progress


def gap(first, second):
    return max(float((first[name] - second[name]).abs().max()) for name in first)


def equation_one(model, ids, basis, mix):
    """`|H P|` for each token of one sentence, and its logits."""
    blocks = model.model.layers if hasattr(model, "model") else model.transformer.h
    last = []
    with blocks[-1].register_forward_hook(lambda _, __, out: last.append(out[0] if isinstance(out, tuple) else out)):
        output = model(torch.tensor([ids]), output_hidden_states=True)
    mixed = sum(weight * hidden[0] for weight, hidden in zip(mix, [*output.hidden_states[:-1], *last], strict=True))
    return (mixed @ (basis @ torch.linalg.pinv(basis))).norm(dim=-1), output.logits[0]
