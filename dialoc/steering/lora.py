"""LoRA on the projections that write to the residual. It runs inside a `HookedModel`, and has PEFT's names."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from dialoc.decoupling.precision import gains_from_bfloat16
from dialoc.models import HookedModel
from dialoc.models.layout import Tokens, padded
from dialoc.models.torch_hooks import replacing_forward

RANK, ALPHA = 8, 16
DOWN, UP = ".lora_A.weight", ".lora_B.weight"
_LEARNING_RATE, _TEXTS_A_STEP = 5e-4, 4


def adaptable_layers(model: HookedModel) -> list[int]:
    return sorted({layer for layer, _ in model.parts.paths})


def _adapted(forward: Callable[[Tensor], Tensor], down: Tensor, up: Tensor, scale: float, hidden: Tensor) -> Tensor:
    output = forward(hidden)
    change = hidden.to(down.dtype) @ down.to(hidden.device).T @ up.to(hidden.device).T
    return output + (scale * change).to(output)


@contextmanager
def adapting(model: HookedModel, weights: Mapping[str, Tensor], strength: float) -> Iterator[None]:
    with ExitStack() as stack:
        for place, path in model.parts.paths.items():
            if path + DOWN in weights:
                module, both = model.parts.projections[place], [weights[path + end] for end in (DOWN, UP)]
                down, up = (matrix.to(model.device) for matrix in both)
                forward = partial(_adapted, module.forward, down, up, strength * ALPHA / RANK)
                stack.enter_context(replacing_forward(module, forward))
        yield


def _untrained(model: HookedModel, layers: Sequence[int], random: np.random.Generator) -> dict[str, Tensor]:
    weights = {}
    for (layer, component), path in sorted(model.parts.paths.items()):
        if layer in layers:
            outputs, inputs = model.parts.output_weight(layer, component).shape
            weights[path + DOWN] = torch.from_numpy(random.uniform(-1, 1, (RANK, inputs)) / math.sqrt(inputs)).float()
            weights[path + UP] = torch.zeros(outputs, RANK)
    return {name: matrix.to(model.device).requires_grad_() for name, matrix in weights.items()}


def _summed_loss(model: HookedModel, answered: Sequence[tuple[Tokens, int]]) -> Tensor:
    sentences, firsts = zip(*answered, strict=True)
    batch = padded(sentences, prompts=firsts)
    is_label = batch.layout.real & (batch.layout.positions >= batch.layout.lengths)
    rows, slots = is_label.nonzero().T
    logits = model.readout(model.final_residual(batch)[rows, slots - 1])
    return cross_entropy(logits, batch.ids[is_label].to(logits.device), reduction="sum")


def train(model: HookedModel, texts: Sequence[str], layers: Sequence[int], epochs: int, seed: int) -> dict[str, Tensor]:
    """On the next-token loss. In a chat each text is the model's reply."""
    random = np.random.default_rng(seed)
    weights, answered = _untrained(model, layers, random), [model.encoder.answered("", text) for text in texts]
    order = np.concatenate([random.permutation(len(texts)) for _ in range(epochs)])
    steps = np.array_split(order, math.ceil(len(order) / _TEXTS_A_STEP))
    optimizer = torch.optim.Adam(weights.values(), lr=_LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(steps))
    is_mixed = model.dtype == torch.float32 and gains_from_bfloat16(model.device.type, model.d_model)
    with torch.enable_grad(), adapting(model, weights, 1):
        for step in steps:
            examples = [answered[number] for number in step]
            labels = sum(len(ids) - first for ids, first in examples)
            for rows in model.plan([len(ids) for ids, _ in examples], with_gradients=True):
                with torch.autocast(model.device.type, torch.bfloat16) if is_mixed else nullcontext():
                    loss = _summed_loss(model, [examples[row] for row in rows]) / labels
                loss.backward()
            torch.nn.utils.clip_grad_norm_(weights.values(), 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return {name: matrix.detach().cpu() for name, matrix in weights.items()}
