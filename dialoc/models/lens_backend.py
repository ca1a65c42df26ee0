"""The TransformerLens backend: hooks sit on the hook points of a `TransformerBridge`."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformer_lens.utilities.attn_implementation import force_eager_attention
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from dialoc.errors import DialocError, first_line
from dialoc.models.architecture import Architecture, walk
from dialoc.models.passes import LOGITS, Narrowing, Pass, as_output, in_float32, output_length
from dialoc.models.torch_hooks import TorchHookWatch

_LEVEL = -1  # marks our hooks on a hook point; TransformerLens counts its own levels up from 0


class _Stop(Exception):
    """Ends a pass once the last block that matters has run."""


def _stop(*_: Any) -> None:
    raise _Stop


@contextmanager
def _replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    previous = module.__dict__.get("forward")
    module.__dict__["forward"] = forward
    try:
        yield
    finally:
        del module.__dict__["forward"]
        if previous is not None:
            module.__dict__["forward"] = previous


def _bridged(model: Any, tokenizer: Any) -> Any:
    """Not `boot_transformers`: to load a multimodal model's processor, that runs `pip install torchvision`."""
    force_eager_attention(model)
    maybe_install_capturing_hooks(model)
    try:
        return build_bridge_from_module(
            model,
            type(model).__name__,
            hf_config=copy.deepcopy(model.config),
            tokenizer=copy.deepcopy(tokenizer),  # the bridge sets its special tokens
            model_name=model.name_or_path or type(model).__name__,
        )
    except (ValueError, NotImplementedError, AttributeError) as error:
        raise DialocError(
            f"TransformerLens cannot bridge {type(model).__name__} ({first_line(error)}). Use --backend nnsight."
        ) from error


class LensBackend:
    def __init__(self, model: Any, tokenizer: Any, architecture: Architecture) -> None:
        self._inner_blocks = list(walk(model, architecture.blocks))
        self._ending = [walk(model, path) for path in architecture.ending]
        self.native = _bridged(model, tokenizer)
        self._model = model
        self._blocks = list(self.native.blocks)
        self._points = {name: hook for name, hook in self.native.hook_dict.items() if name.startswith("blocks.")}
        self.points = list(self._points)
        # The bridge wires some hooks of its own on the first pass; they are not foreign.
        with self._blocks[0].register_forward_hook(self._note_output):
            self.native(model.dummy_inputs["input_ids"][:1, :2].to(model.device), use_cache=False)
        self._watch = TorchHookWatch([*model.modules(), *self.native.hook_dict.values()])

    def _note_output(self, _: nn.Module, __: Any, output: Any) -> None:
        self._output_length = output_length(output)

    def distinct(self, names: Sequence[str]) -> list[str]:
        return list({id(self._points[name]): name for name in names}.values())

    def has_foreign_hooks(self) -> bool:
        return self._watch.changed()

    def run(self, forward: Pass) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}

        def read(name: str, activation: Tensor) -> Tensor:
            found[name] = forward.reads[name](activation)
            return activation

        with ExitStack() as stack, suppress(_Stop):
            for name, tap in [*forward.edits, *((name, partial(read, name)) for name in forward.reads)]:
                self._points[name].add_hook(lambda activation, hook, tap=tap: tap(activation), level=_LEVEL)
                stack.callback(self._points[name].remove_hooks, level=_LEVEL)
            # The bridge's own `start_at_layer` still runs the earlier blocks.
            if forward.residual is not None:
                skipped = as_output(self._output_length, forward.residual)
                for block in self._blocks[: forward.start]:
                    stack.enter_context(_replaced(block, lambda *args, **kwargs: skipped))
            for module in self._ending if forward.float32_ending else ():
                stack.enter_context(_replaced(module, partial(in_float32, module)))
            if forward.narrowing:
                self._narrow(stack, forward.narrowing)
            if forward.stop is not None:
                stack.enter_context(self._blocks[forward.stop].register_forward_hook(_stop))
            # The bridged Hugging Face model, since `bridge.forward` takes no mask for each layer type.
            found[LOGITS] = self._model(**forward.inputs).logits
        return found

    def _narrow(self, stack: ExitStack, narrowing: Narrowing) -> None:
        for layer, block in enumerate(self._inner_blocks):

            def before(_: nn.Module, args: Any, kwargs: Any, layer: int = layer) -> Any:
                return narrowing.inputs(layer, args, kwargs)

            stack.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(block.register_forward_hook(lambda _, __, output: narrowing.output(output)))
