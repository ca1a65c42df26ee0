"""`HookedModel`: the only model interface that analyses see."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, overload

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy

from dialoc import files
from dialoc.errors import DialocError, check_choice, check_index, check_positive, unknown
from dialoc.models import generation
from dialoc.models.allocator import reuse_freed_memory
from dialoc.models.architecture import Architecture, walk
from dialoc.models.layout import Batch, Layout, Tokens, padded, plan_batches
from dialoc.models.passes import LOGITS, Backend, Narrowing, Pass, Tap, as_output
from dialoc.models.points import HookPoint, layer_of, point
from dialoc.models.sources import Remote

HookFunction = Callable[..., Tensor | None]
Hook = tuple[str | Callable[[str], bool], HookFunction]
BackendName = Literal["lens", "nnsight"]
READOUT_ROWS = 256  # of logits at a time: a vocabulary can be far wider than the model


def _backend_class(name: BackendName, remote: Remote) -> Callable[..., Backend]:
    # Imported on demand: each takes seconds, and nnsight adds `.save` to every Python object.
    if name == "lens":
        from dialoc.models.lens_backend import LensBackend

        return LensBackend
    from dialoc.models.nnsight_backend import NnsightBackend

    return partial(NnsightBackend, remote=remote)


def _blocks_return_tuples(model: Any, architecture: Architecture, device: torch.device) -> bool:
    outputs: list[Any] = []
    with walk(model, architecture.blocks)[0].register_forward_hook(lambda _, __, output: outputs.append(output)):
        model(torch.zeros(1, 2, dtype=torch.long, device=device), use_cache=False)
    return not isinstance(outputs[0], Tensor)


def _finite(read: Tensor | tuple[Tensor, ...]) -> bool:
    return all(map(_finite, read)) if isinstance(read, tuple) else bool(read.isfinite().all())


def _bind(name: str, function: HookFunction, layout: Layout) -> Tap:
    """A user's hook as a function of the activation alone."""
    by_keyword = "hook" in inspect.signature(function).parameters

    def tap(activation: Tensor) -> Tensor:
        # Inside a block, the forks that it is spared are missing from the end of the batch.
        seen = layout[:, : activation.shape[1]] if bool(layout.fork.any()) else layout
        hook = HookPoint(name, {"layout": seen.to(activation.device)})
        activation = activation.clone()  # hooks often edit in place
        try:
            result = function(activation, hook=hook) if by_keyword else function(activation, hook)
        except Exception as error:
            error.add_note(f"Raised by the hook at {name}. The model is as it was.")
            raise
        if result is not None and getattr(result, "shape", None) != activation.shape:
            raise DialocError(f"The hook at {name} must return None or a tensor of shape {tuple(activation.shape)}.")
        return activation if result is None else result

    return tap


class HookedModel:
    """A causal language model that runs under hooks. `dialoc.load_model` makes one from a name.

    The constructor takes over a Hugging Face model: it freezes the weights, and the `lens` backend rewires
    the modules, after which the model cannot be saved.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        backend: BackendName = "lens",
        batch_tokens: int | None = None,
        remote: Remote = False,
    ) -> None:
        check_choice("backend", backend, ("lens", "nnsight"))
        if remote and backend != "nnsight":
            raise DialocError("Only the nnsight backend runs remotely.")
        check_positive(batch_tokens=batch_tokens)
        self._model = model.eval().requires_grad_(False)
        self._architecture = Architecture.of(model)
        self._hooks: list[list[tuple[str, HookFunction]]] = []
        self._unembedding = model.get_output_embeddings().weight
        self.name: str = model.name_or_path or type(model).__name__
        self.tokenizer = tokenizer
        self.n_layers = len(self._architecture.parts)
        self.n_heads = self._architecture.n_heads
        self.d_model = self._architecture.d_model
        self.remote = remote
        self.device: torch.device = torch.device("cpu") if model.device.type == "meta" else model.device
        self.dtype: torch.dtype = model.dtype
        self.batch_tokens = batch_tokens or (1024 if self.device.type == "cpu" else 8192)

        if self.device.type == "cpu":
            reuse_freed_memory()
        tuples = remote is not True and _blocks_return_tuples(model, self._architecture, self.device)
        self._backend = _backend_class(backend, remote)(
            model, tokenizer, self._architecture, partial(as_output, tuples)
        )
        model.requires_grad_(False)  # the bridge makes new weights of the ones that it splits
        self._points = frozenset(self._backend.points)

    @property
    def native(self) -> Any:
        """The backend's own object: a `TransformerBridge`, or an nnsight `TransformersModel`."""
        return self._backend.native

    @contextmanager
    def hooks(self, *hooks: Hook) -> Iterator[None]:
        """Every pass inside the block runs under these hooks, after those of any enclosing block."""
        entered = []
        for hook in hooks:
            if not (isinstance(hook, tuple) and len(hook) == 2 and callable(hook[1])):
                raise DialocError(f"A hook is a pair (hook point, function), not {hook!r}.")
            if self.remote and getattr(hook[1], "keeps_values", False):
                raise DialocError("A recording would stay on the server. With a remote model, use `dialoc.capture`.")
            entered += [(name, hook[1]) for name in self._resolve(hook[0])]
        self._hooks.append(entered)
        try:
            yield
        finally:
            self._hooks = [group for group in self._hooks if group is not entered]

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """Token ids by the tokenizer's own special-token rule. Nothing is truncated."""
        return self.tokenizer(list(texts), verbose=False)["input_ids"] if len(texts) else []

    @overload
    def logits(self, texts: str) -> Float[Tensor, "position vocab"]: ...  # type: ignore[overload-overlap]
    @overload
    def logits(self, texts: Sequence[str]) -> list[Float[Tensor, "position vocab"]]: ...
    def logits(self, texts: str | Sequence[str]) -> Tensor | list[Tensor]:
        """Float32 logits at every position of a text, or of each of several."""
        if isinstance(texts, str):
            return self.logits([texts])[0]
        logits = {}
        for indices, batch in self.batches(self.tokenize(texts)):
            final = self.final_residual(batch)
            for row, index in enumerate(indices):
                logits[index] = self.readout(final[row, batch.layout.real[row]])
        return [logits[index] for index in range(len(texts))]

    def readout(self, residual: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        """Float32 logits through the model's own ending: final norm, unembedding, and any scale or softcap."""
        rows = residual.reshape(-1, 1, self.d_model).to(self.device, self.dtype)
        ids = torch.zeros(len(rows), 1, dtype=torch.long, device=self.device)
        forward = Pass({"input_ids": ids, "use_cache": False}, start=self.n_layers, residual=rows)
        return self._backend.run(forward)[LOGITS].float().reshape(*residual.shape[:-1], -1)

    @overload
    def generate(self, prompts: str, **options: Any) -> str: ...
    @overload
    def generate(self, prompts: Sequence[str], **options: Any) -> list[str]: ...
    def generate(self, prompts: str | Sequence[str], **options: Any) -> str | list[str]:
        """The continuation of a prompt, or of each of several, under the active hooks.

        Options: `max_new_tokens` (40); `temperature` (0, greedy) with `seed`; `stop`, a text that ends the
        continuation and is left out; `use_cache` (True).
        """
        if isinstance(prompts, str):
            return self.generate([prompts], **options)[0]
        return [item.text for item in generation.complete(self, self.tokenize(prompts), **options)]

    def gradients(
        self, text: str, points: Sequence[str], objective: Callable[[Float[Tensor, "position vocab"]], Tensor]
    ) -> dict[str, Float[Tensor, "position ..."]]:
        """The gradient, at each hook point, of a number computed from the text's logits."""
        ((_, batch),) = self.batches(self.tokenize([text]))
        found = self.batch_gradients(batch, points, lambda final: objective(self.readout(final[0])))
        return {name: gradient[0] for name, (_, gradient) in zip(points, found, strict=True)}

    def run_from(self, layer: int, residual: Float[Tensor, "position d_model"]) -> Float[Tensor, "position vocab"]:
        """Logits from the output of block `layer` for one text. Blocks up to that one are not run."""
        check_index("layer", layer, self.n_layers)
        if residual.ndim != 2 or residual.shape[1] != self.d_model:
            raise DialocError(f"A residual is [position, {self.d_model}], not {list(residual.shape)}.")
        if layer < self.n_layers - 1:
            residual = self.final_residual(padded([[0] * len(residual)], [0]), start=(layer + 1, residual[None]))[0]
        return self.readout(residual)

    # The rest serves dialoc's analyses, and is not public.

    @property
    def hooked(self) -> bool:
        return any(self._hooks) or self._backend.has_foreign_hooks()

    @property
    def has_raw_hooks(self) -> bool:
        """Whether an active hook knows nothing of the layout, so that a pass must hold one bare sentence."""
        aware = all(getattr(function, "layout_aware", False) for group in self._hooks for _, function in group)
        return not aware or self._backend.has_foreign_hooks()

    @property
    def max_positions(self) -> int | None:
        return self._architecture.max_positions

    def weights(self) -> dict[str, Tensor]:
        """The tensors that decide the model's output as they are now; none if some are not in memory."""
        tensors = dict(self._model.named_parameters())
        return {} if any(tensor.is_meta for tensor in tensors.values()) else tensors

    def config_digest(self) -> str:
        return files.digest({k: v for k, v in self._model.config.to_dict().items() if not k.startswith("_")})

    def unembed(self, residual: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        if self._unembedding.is_meta:
            raise DialocError("The unembedding's weights are not in memory, so the paper's logit lens cannot run.")
        return residual.to(self._unembedding.device).float() @ self._unembedding.float().T

    def sentence_losses(self, batch: Batch, final: Float[Tensor, "batch slot d_model"]) -> Float[Tensor, " batch"]:
        """Each row's summed next-token loss, from the last block's output."""
        scored = (batch.layout.real & ~batch.layout.last).to(final.device)
        targets = batch.ids.roll(-1, dims=1).to(final.device)[scored]
        losses = torch.zeros(scored.shape, device=final.device)
        if len(targets):
            parts = zip(final[scored].split(READOUT_ROWS), targets.split(READOUT_ROWS), strict=True)
            losses[scored] = torch.cat(
                [cross_entropy(self.readout(x).to(y.device), y, reduction="none") for x, y in parts]
            )
        return losses.sum(dim=1)

    def batch_gradients(self, batch: Batch, points: Sequence[str], objective: Tap) -> list[tuple[Tensor, Tensor]]:
        """The activation and the gradient at each point, of a number computed from the last block's output."""
        if self.remote:
            raise DialocError("Gradients are not available from a remote model.")
        watched: dict[str, Tensor] = {}

        def watch(name: str, activation: Tensor) -> Tensor:
            # A copy, since the backends reshape activations and later code may edit them in place.
            watched[name] = activation.clone().requires_grad_()
            return watched[name].clone()

        with torch.enable_grad():
            final = self.final_residual(batch, edits=[(name, partial(watch, name)) for name in dict.fromkeys(points)])
            gradients = torch.autograd.grad(objective(final), [watched[name] for name in points])
        return [(watched[name].detach(), gradient) for name, gradient in zip(points, gradients, strict=True)]

    def check_point(self, name: str) -> None:
        if name not in self._points:
            if name.startswith("blocks.") and name.split(".")[1].lstrip("-").isdigit():
                check_index("layer", layer_of(name), self.n_layers)
            raise unknown("hook point", name, self._backend.points)

    def _resolve(self, where: str | Callable[[str], bool]) -> list[str]:
        if callable(where) and not hasattr(where, "names"):
            names = self._backend.distinct([name for name in self._backend.points if where(name)])
            if not names:
                raise DialocError(f"The filter {where!r} matches no hook point. One is {point(0)!r}.")
            return names
        names = list(getattr(where, "names", [where]))
        for name in names:
            self.check_point(name)
        return names

    def plan(self, sizes: Sequence[int]) -> list[list[int]]:
        return plan_batches(sizes, 1 if self.has_raw_hooks else self.batch_tokens)

    def batches(self, sentences: Sequence[Tokens]) -> list[tuple[list[int], Batch]]:
        """Length-sorted batches, each with the indices of its sentences."""
        self.check_lengths(sentences)
        plan, call = self.plan([len(tokens) for tokens in sentences]), object()
        return [(indices, padded([sentences[index] for index in indices], indices, call=call)) for indices in plan]

    def check_lengths(self, sentences: Sequence[Tokens], room: Sequence[int] = ()) -> None:
        for number, (tokens, new_tokens) in enumerate(zip(sentences, room or [0] * len(sentences), strict=True), 1):
            if not tokens:
                raise DialocError(f"Text {number} is empty.")
            if self.max_positions and len(tokens) + new_tokens > self.max_positions:
                raise DialocError(
                    f"Text {number} needs {len(tokens) + new_tokens} positions; the model has {self.max_positions}."
                )

    def final_residual(self, batch: Batch, read: Tap = lambda hidden: hidden, **options: Any) -> Tensor:
        final = point(self.n_layers - 1)
        return self.run(batch, {final: read}, **options)[final]

    def run(
        self,
        batch: Batch,
        reads: Mapping[str, Callable[[Tensor], Any]],
        *,
        edits: Sequence[tuple[str, Tap]] = (),
        start: tuple[int, Float[Tensor, "batch slot d_model"]] | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Runs a batch, and returns each of `reads` applied to the activation at its hook point.

        At a hook point the user's hooks come first, then `edits`, then the read. `start` is a block and the
        output of the block before it; earlier blocks, and the hooks on them, are not run.
        """
        first, residual = start or (0, None)
        for name in [*reads, *(name for name, _ in edits)]:
            self.check_point(name)
        taps = [(name, _bind(name, function, batch.layout)) for group in self._hooks for name, function in group]
        taps = [(name, tap) for name, tap in [*taps, *edits] if layer_of(name) >= first]
        arguments = self._inputs(batch) | dict(inputs or {})

        def attempt(reads: Mapping[str, Tap]) -> dict[str, Tensor]:
            stop = max(layer_of(name) for name in [*reads, *(name for name, _ in taps)])
            narrowing = Narrowing(batch.live, batch.ids.shape[1], batch.ends[:, 0]) if batch.live else None
            entering = None if residual is None else residual.to(self.device, self.dtype, copy=True)
            return self._backend.run(Pass(arguments, taps, reads, first, entering, stop, narrowing))

        found = attempt(reads)
        if silent := [name for name in reads if name not in found]:
            raise DialocError(f"This model never computes {silent[0]}.")
        if broken := [name for name, value in found.items() if not _finite(value)]:
            layer = min(map(layer_of, broken))
            if not inputs:  # a pass that fills a cache cannot be repeated
                finite = attempt({point(n): lambda hidden: hidden.isfinite().all() for n in range(first, layer + 1)})
                layer = min((layer_of(name) for name, fine in finite.items() if not fine), default=layer)
            raise DialocError(
                f"Layer {layer} gives non-finite activations. Check the weights and the active hooks"
                f"{'' if self.dtype == torch.float32 else ', or use --dtype float32'}."
            )
        return found

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        ids, layout = batch.ids.to(self.device), batch.layout.to(self.device)
        if batch.visible is not None:
            mask = self._architecture.attention_mask(batch.visible.to(self.device), layout.positions, self.dtype)
            return {
                "input_ids": ids,
                "attention_mask": mask,
                "position_ids": layout.positions,
                "use_cache": False,
            }
        inputs = {"input_ids": ids, "attention_mask": layout.real.long(), "use_cache": False}
        if bool(layout.real[:, 0].all() and (layout.positions[:, 0] == 0).all()):
            return inputs
        return inputs | {"position_ids": layout.positions}
