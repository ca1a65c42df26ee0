"""The TransformerLens backend: hooks sit on the hook points of a `TransformerBridge`."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformer_lens.model_bridge.generalized_components import PositionEmbeddingsAttentionBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformer_lens.utilities.attn_implementation import force_eager_attention
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from dialoc import fast_paths
from dialoc.errors import DialocError, first_line
from dialoc.models.architecture import Architecture, walk
from dialoc.models.passes import LOGITS, Narrowing, Pass, as_output, hidden_of, in_float32, output_length, with_hidden
from dialoc.models.points import COMPONENTS, layer_of, point
from dialoc.models.torch_hooks import TorchHookWatch, replacing_forward

_LEVEL = -1  # marks our hooks on a hook point; TransformerLens counts its own levels up from 0


class _Stop(Exception):
    """Ends a pass once the last block that matters has run."""


def _stop(*_: Any) -> None:
    raise _Stop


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


def _fusable(model: Any, blocks: Sequence[Any]) -> list[Any]:
    """The attention bridges whose own module can run PyTorch's fused kernel in their place."""
    if not model._supports_sdpa or getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        return []
    bridges = [block.attn for block in blocks if type(block._modules.get("attn")) is PositionEmbeddingsAttentionBridge]
    return [bridge for bridge in bridges if hasattr(bridge.original_component, "config")]


def _fused_attention(bridge: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    """The bridge spells attention out for its hooks inside it, which takes a sixth of a small model's time."""
    module = bridge.original_component
    eager, module.config = module.config, config
    try:
        output = module(*args, **kwargs)
    finally:
        module.config = eager
    return with_hidden(output, bridge.hook_out(hidden_of(output)))


class LensBackend:
    def __init__(self, model: Any, tokenizer: Any, architecture: Architecture) -> None:
        self._inner_blocks = list(walk(model, architecture.blocks))
        self._ending = [walk(model, path) for path in architecture.ending]
        self.native = _bridged(model, tokenizer)
        self._model = model
        self._blocks = list(self.native.blocks)
        self._points = {name: hook for name, hook in self.native.hook_dict.items() if name.startswith("blocks.")}
        self.points = list(self._points)
        # Where a block flattens its batch, as OPT's does, the bridge undoes that by the shape that entered the block.
        conversions = {hook.hook_conversion for hook in self._points.values()}
        self._unflatteners = [conversion for conversion in conversions if hasattr(conversion, "batch_seq")]
        self._fusable = _fusable(model, self._blocks)
        self._fused_config = copy.deepcopy(model.config.get_text_config())
        self._fused_config._attn_implementation = "sdpa"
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
            for bridge in self._fusing(forward):
                stack.enter_context(replacing_forward(bridge, partial(_fused_attention, bridge, self._fused_config)))
            for name, tap in [*forward.edits, *((name, partial(read, name)) for name in forward.reads)]:
                self._points[name].add_hook(lambda activation, hook, tap=tap: tap(activation), level=_LEVEL)
                stack.callback(self._points[name].remove_hooks, level=_LEVEL)
            # The bridge's own `start_at_layer` still runs the earlier blocks.
            if forward.residual is not None:
                skipped = as_output(self._output_length, forward.residual)
                for block in self._blocks[: forward.start]:
                    stack.enter_context(replacing_forward(block, lambda *args, **kwargs: skipped))
            for module, outputs in forward.ending(self._ending):
                stack.enter_context(replacing_forward(module, partial(in_float32, module, outputs=outputs)))
            if forward.narrowing:
                self._narrow(stack, forward.narrowing)
            if forward.stop is not None:
                stack.enter_context(self._blocks[forward.stop].register_forward_hook(_stop))
            # The bridged Hugging Face model, since `bridge.forward` takes no mask for each layer type.
            found[LOGITS] = self._model(**forward.inputs).logits
        return found

    def _fusing(self, forward: Pass) -> list[Any]:
        """The attention bridges to fuse in this pass."""
        if forward.start >= len(self._blocks):
            return []
        names = [*forward.reads, *(name for name, _ in forward.edits)]
        common = all(name in (point(layer_of(name), component) for component in COMPONENTS) for name in names)
        cause = "" if common and not self.has_foreign_hooks() else "a hook may look inside it"
        cause = cause if self._fusable else "the bridge has no fused form of this model's"
        fast_paths.note("attention", "spelt out" if cause else "fused", cause)
        return [] if cause else self._fusable

    def _narrow(self, stack: ExitStack, narrowing: Narrowing) -> None:
        for layer, block in enumerate(self._inner_blocks):

            def before(_: nn.Module, args: Any, kwargs: Any, layer: int = layer) -> Any:
                for conversion in self._unflatteners:
                    conversion.batch_seq = (len(narrowing.parents), narrowing.live[layer])
                return narrowing.inputs(layer, args, kwargs)

            stack.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(block.register_forward_hook(lambda _, __, output: narrowing.output(output)))
