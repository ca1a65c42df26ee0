"""The nnsight backend: the same hooks, in a trace over the untouched Hugging Face model."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import nnsight
from nnsight.intervention.backends.remote import RemoteError
from torch import Tensor

from dialoc.errors import DialocError
from dialoc.models.architecture import Architecture, walk
from dialoc.models.passes import LOGITS, Pass, as_output, hidden_of, in_float32, output_length, with_hidden
from dialoc.models.points import COMPONENTS, point
from dialoc.models.sources import Remote
from dialoc.models.torch_hooks import TorchHookWatch


def _moved(value: Any, device: Any) -> Any:
    if isinstance(value, dict):
        return {name: _moved(item, device) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_moved(item, device) for item in value)
    return value.to(device) if isinstance(value, Tensor) else value


def _follow(
    traced: Any, architecture: Architecture, length: int | None, forward: Pass, found: dict[str, Tensor]
) -> None:
    """Visits the hook points inside a trace, which allows only the order of execution."""
    edits = defaultdict(list)
    for name, tap in forward.edits:
        edits[name].append(tap)

    def wanted(layer: int, component: str) -> bool:
        return point(layer, component) in edits or point(layer, component) in forward.reads

    def visit(layer: int, component: str, activation: Tensor) -> Tensor:
        name = point(layer, component)
        for tap in edits.get(name, ()):
            activation = tap(activation)
        if name in forward.reads:
            found[name] = forward.reads[name](activation)
        return activation

    narrowing = forward.narrowing
    blocks = walk(traced, architecture.blocks)
    for layer in range(len(blocks) if forward.stop is None else forward.stop + 1):
        block, parts, at = blocks[layer], architecture.parts[layer], partial(visit, layer)
        if forward.residual is not None and layer < forward.start:
            block.skip(as_output(length, forward.residual))
            continue
        if wanted(layer, "resid_pre"):
            block.input = at("resid_pre", block.input)
        if narrowing:
            block.inputs = narrowing.inputs(layer, *block.inputs)
        shape = block.input.shape if any(wanted(layer, part) for part in ("attn", "neuron", "mlp")) else ()
        if wanted(layer, "head"):
            projection = walk(block, parts["head"])
            heads = projection.input.unflatten(-1, (architecture.n_heads, -1))
            projection.input = at("head", heads).flatten(-2)
        for component in ("attn", "mlp"):
            if component == "mlp" and wanted(layer, "neuron"):
                projection = walk(block, parts["neuron"])
                neurons = projection.input
                projection.input = at("neuron", neurons.reshape(*shape[:2], -1)).reshape(neurons.shape)
            if wanted(layer, component):
                module = walk(block, parts[component])
                branch = hidden_of(module.output)  # some models flatten the batch inside a block
                added = at(component, architecture.branch_scale * branch.reshape(shape))
                module.output = with_hidden(module.output, added.reshape(branch.shape) / architecture.branch_scale)
        if narrowing or wanted(layer, "resid") or layer == forward.stop:
            output = narrowing.output(block.output) if narrowing else block.output
            block.output = with_hidden(output, at("resid", hidden_of(output)))


def _end_in_float32(traced: Any, architecture: Architecture, forward: Pass) -> None:
    for path, outputs in forward.ending(architecture.ending):
        module = walk(traced, path)
        hidden = module.input
        if hasattr(module._module, "_hf_hook"):  # its weights may be on another device, or on disk
            from accelerate.utils import align_module_device

            with align_module_device(module._module):
                result = in_float32(module._module, hidden.to(next(module._module.parameters()).device), outputs)
        else:
            result = in_float32(module._module, hidden, outputs)
        module.skip(result)


@contextmanager
def _explaining_ndif() -> Iterator[None]:
    try:
        yield
    except RemoteError as error:
        cause = (str(error).strip().splitlines() or ["no reason given"])[-1]  # the server sends a whole traceback
        raise DialocError(f"NDIF did not run the request: {cause}") from error


class NnsightBackend:
    def __init__(self, model: Any, tokenizer: Any, architecture: Architecture, remote: Remote) -> None:
        # nnsight switches the tokenizer that it is given to left padding.
        # Its pipeline would also move the model to a GPU, unless it is told where the model is.
        place = {} if getattr(model, "hf_device_map", None) else {"device": model.device}
        self.native = nnsight.TransformersModel(
            model, task="text-generation", tokenizer=copy.deepcopy(tokenizer), **place
        )
        self._remote = remote
        if remote:
            nnsight.register("dialoc")  # NDIF has no dialoc, so its functions travel by value
        self._architecture = architecture
        self._output_lengths: list[int | None] = []
        self.points = [
            point(layer, component)
            for layer, parts in enumerate(architecture.parts)
            for component in COMPONENTS
            if component in parts or component.startswith("resid")
        ]
        self._watch = TorchHookWatch(model.modules())

    def distinct(self, names: Sequence[str]) -> list[str]:
        return list(names)

    def has_foreign_hooks(self) -> bool:
        return self._watch.changed()

    def _output_length(self, inputs: dict[str, Any]) -> int | None:
        """What a skipped block must return. Only a pass can tell, since the weights may be on a server."""
        if not self._output_lengths:
            traced, blocks, remote = self.native, self._architecture.blocks, self._remote
            with traced.trace(inputs["input_ids"][:1, :1], remote=remote) as tracer:
                lengths = nnsight.save([output_length(walk(traced, blocks)[0].output)])
                tracer.stop()
            self._output_lengths = list(lengths)
        return self._output_lengths[0]

    def run(self, forward: Pass) -> dict[str, Tensor]:
        with _explaining_ndif():
            return self._traced(forward, None if forward.residual is None else self._output_length(forward.inputs))

    def _traced(self, forward: Pass, length: int | None) -> dict[str, Tensor]:
        # Whatever the trace names is sent along with it, so it must not name `self`.
        traced, architecture, remote = self.native, self._architecture, self._remote
        with traced.trace(forward.inputs["input_ids"], remote=remote) as tracer:
            if remote:
                forward = replace(
                    forward, **_moved({"inputs": forward.inputs, "residual": forward.residual}, traced.device)
                )
            # Set from inside, since `trace` would pad and mask the batch by its own rules.
            traced.inputs = ((), forward.inputs)
            found = nnsight.save({})
            _follow(traced, architecture, length, forward, found)
            _end_in_float32(traced, architecture, forward)
            if forward.stop is None:
                found[LOGITS] = traced.output.logits
            if remote:
                found.update(_moved(found, "cpu"))
            if forward.stop is not None:
                tracer.stop()
        return dict(found)
