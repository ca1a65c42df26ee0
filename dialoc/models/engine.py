"""Runs batches through a backend, under the active hooks. Analyses use this part of `HookedModel`; users need not."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import DynamicCache

from dialoc import fast_paths, files
from dialoc.errors import DialocError, check_choice, check_positive
from dialoc.models import devices, products, soundness
from dialoc.models.active_hooks import ActiveHooks
from dialoc.models.allocator import reuse_freed_memory
from dialoc.models.architecture import Architecture, walk
from dialoc.models.encoders import Encoder
from dialoc.models.kept import KeptInputs, Start
from dialoc.models.layout import Batch, Tokens, padded, plan_batches
from dialoc.models.naming import Checkpoint
from dialoc.models.parts import Parts
from dialoc.models.passes import Backend, Narrowing, Pass, Tap
from dialoc.models.point_checks import PointChecks
from dialoc.models.points import layer_of, pattern_point, point
from dialoc.models.readout import Readout
from dialoc.models.refusals import Refusals
from dialoc.models.rounding import SelfCheck, nudge
from dialoc.models.sources import Remote
from dialoc.models.widened import Widened
from dialoc.signature import Signature

log = logging.getLogger(__name__)

BackendName = Literal["lens", "nnsight"]
_SIXTEEN_BITS = (torch.bfloat16, torch.float16)


def _backend_class(name: BackendName, remote: Remote) -> Callable[..., Backend]:
    # Imported on demand: each takes seconds, and nnsight adds `.save` to every Python object.
    if name == "lens":
        from dialoc.models.lens_backend import LensBackend

        return LensBackend
    from dialoc.models.nnsight_backend import NnsightBackend

    return partial(NnsightBackend, remote=remote)


def _not_finite(found: Mapping[str, Tensor | tuple[Tensor, ...]], device: torch.device) -> list[str]:
    """The names of the reads that hold such a number, for one copy from the device."""
    parts = [(name, part) for name, read in found.items() for part in (read if isinstance(read, tuple) else [read])]
    finite = torch.stack([part.isfinite().all().to(device) for _, part in parts]).tolist()
    return [name for (name, _), is_finite in zip(parts, finite, strict=True) if not is_finite]


class Engine:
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
        self.parts = Parts(model, self._architecture)
        self._hooks = ActiveHooks()
        self._kept: KeptInputs | None = None
        self.memo: dict[Any, Any] | None = None  # a command's, whose weights never change: what its steps share
        self._unembedding = model.get_output_embeddings().weight
        self.name: str = model.name_or_path or type(model).__name__
        self.checkpoint: Checkpoint | None = None  # known if dialoc loaded it
        self.tokenizer = tokenizer
        self.generation_config = getattr(model, "generation_config", None)
        self.encoder = Encoder(tokenizer)
        self.n_layers = len(self._architecture.parts)
        self.n_heads = self._architecture.n_heads
        self.d_model = self._architecture.d_model
        self.remote = remote
        self.device: torch.device = torch.device("cpu") if model.device.type == "meta" else model.device
        self.dtype: torch.dtype = model.dtype
        self.widens = any(isinstance(weight, Widened) for weight in model.parameters())
        self.signature = Signature.of(self.name, model, walk(model, self._architecture.blocks))
        self.batch_tokens = batch_tokens or self._tokens_in_a_pass(with_gradients=False)
        self._gradient_tokens = batch_tokens or self._tokens_in_a_pass(with_gradients=True)

        if self.device.type == "cpu":
            reuse_freed_memory()
        if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # the fused kernel leaves the softcap out
        sample, stock = soundness.sample_inputs(model, self.device), soundness.StockPass()
        if remote is not True:
            with products.full_precision():
                stock = soundness.stock_pass(model, self._architecture, sample)
        speeds_up = self.dtype == torch.float32 and not remote
        if speeds_up:  # first, since nnsight keeps the methods that it finds
            products.use_fast_products(model)
        self._backend = _backend_class(backend, remote)(model, tokenizer, self._architecture)
        model.requires_grad_(False)  # the bridge makes new layers of the ones that it splits
        if speeds_up:
            products.use_fast_products(model)
        find_unsound = partial(soundness.unsound_points, self._backend, self._architecture, sample, stock)
        self.points = PointChecks(self._backend.points, self.n_layers, find_unsound)
        self._readout = Readout(self._backend, self._architecture, self.device, self.dtype)
        self.check_same = SelfCheck(self.dtype, self._run_nudged)
        self.refusals = Refusals(self._backend, self._architecture, self.device, self.dtype, self.new_cache)
        if remote is not True:  # loading sends no request
            self.points.unsound  # noqa: B018
        self._warn_if_inexact()

    def _tokens_in_a_pass(self, *, with_gradients: bool) -> int:
        needed = self._architecture.bytes_a_token(with_gradients=with_gradients)
        spread = {str(weight.device) for weight in self._model.parameters() if weight.is_cuda}
        places = spread or [str(self.device)]
        return min(devices.tokens_in_a_pass(place, needed, with_gradients=with_gradients) for place in places)

    def _run_nudged(self, rows: list[Tokens]) -> Float[Tensor, "row d_model"]:
        """Under no hook, since a recording would keep these rows."""
        final, edits = point(self.n_layers - 1), [(point(0, "resid_pre"), nudge)]
        forward = Pass(self._inputs(padded(rows)), edits, {final: torch.clone}, stop=self.n_layers - 1)
        with torch.no_grad(), products.full_precision():
            return self._backend.run(forward)[final][:, -1]

    def _warn_if_inexact(self) -> None:
        if self.dtype in _SIXTEEN_BITS:
            remedy = "NDIF chooses its own arithmetic" if self.remote is True else "--dtype auto is exact"
            log.warning(
                "The blocks run in %s, and only the readout in float32. A pair's transfer can be off by tenths, "
                "a commit layer can move, and both can change with the batch size. %s.",
                str(self.dtype).removeprefix("torch."),
                remedy,
            )

    @property
    def arithmetic(self) -> str:
        """In words, for a run's record."""
        if self.dtype in _SIXTEEN_BITS:
            return f"{str(self.dtype).removeprefix('torch.')}, with a float32 readout"
        return "float32, on weights stored in 16 bits" if self.widens else str(self.dtype).removeprefix("torch.")

    @property
    def readout_rows(self) -> int:
        """How many rows of logits to hold at a time: a vocabulary can be far wider than the model."""
        return max(256, self.batch_tokens // 8)

    @property
    def hooked(self) -> bool:
        return any(self._hooks.groups) or self._backend.has_foreign_hooks()

    @property
    def has_raw_hooks(self) -> bool:
        """Whether an active hook knows nothing of the layout, so that a pass must hold one bare sentence."""
        return not all(self._hooks.declare("layout_aware")) or self._backend.has_foreign_hooks()

    def why_alone(self, longest: int) -> str:
        """Why texts of up to that many tokens cannot share a row or a cache, if they cannot."""
        if longest > self.rescaled_after:
            return f"the model rescales its positions past {self.rescaled_after} tokens"
        return "a raw hook is active" if self.has_raw_hooks else ""

    @property
    def rescaled_after(self) -> float:
        return self._architecture.rescaled_after

    @property
    def is_recording(self) -> bool:
        return any(self._hooks.declare("keeps_values"))

    @property
    def max_positions(self) -> int | None:
        return self._architecture.max_positions

    @property
    def attention_reach(self) -> float:
        return self._architecture.reach

    def weights(self) -> dict[str, Tensor]:
        """The tensors that decide the model's output as they are now; none if some are not in memory."""
        tensors = dict(self._model.named_parameters())
        return {} if any(tensor.is_meta for tensor in tensors.values()) else tensors

    def config_digest(self) -> str:
        return files.digest({k: v for k, v in self._model.config.to_dict().items() if not k.startswith("_")})

    def readout(self, residual: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        """Float32 logits through the model's own ending: final norm, unembedding, and any scale or softcap."""
        return self._readout(residual)

    def logits_of(self, residual: Float[Tensor, "... d_model"], tokens: Int[Tensor, "... k"]) -> Float[Tensor, "... k"]:
        """`readout` at `tokens`, from their rows of the unembedding alone. `tokens` is on the CPU, and broadcasts."""
        return self._readout.at(residual, tokens, self.readout_rows)

    @contextmanager
    def biasing(self, tokens: Int[Tensor, " token"], amount: float) -> Iterator[None]:
        """Inside, that is added to the logits of those tokens."""
        outside = self._readout.bias
        bias = torch.zeros(len(self._unembedding)).index_fill(0, tokens, amount).to(self.device)
        self._readout.bias = bias if outside is None else outside + bias
        try:
            yield
        finally:
            self._readout.bias = outside

    def unembed(self, residual: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        if self._unembedding.is_meta:
            raise DialocError("The unembedding's weights are not in memory, so the paper's logit lens cannot run.")
        rows = residual.to(self._unembedding.device).float().reshape(-1, residual.shape[-1])
        with products.full_precision():
            logits = rows @ self._unembedding.float().T
        return logits.reshape(*residual.shape[:-1], -1)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}: {self.n_layers} layers, {self.n_heads} heads, on {self.device}>"

    def new_cache(self, *, keeps_all: bool = False) -> Any:
        """Without `keeps_all`, a sliding-window layer drops what no later token can see."""
        return DynamicCache(config=None if keeps_all and not self.parts.is_hybrid else self._model.config)

    def filled_cache(self, batch: Batch) -> Any:
        cache = self.new_cache()
        self.final_residual(batch, lambda hidden: hidden[:, -1], inputs={"past_key_values": cache, "use_cache": True})
        return cache

    def attention_from_ends(
        self, batch: Batch, layers: Sequence[int], **options: Any
    ) -> Float[Tensor, "batch layer head slot"]:
        """Where each row's last token attends."""
        rows, ends = torch.arange(len(batch.ids)), batch.ends[:, 0]
        reads = dict.fromkeys(map(pattern_point, layers), lambda pattern: pattern[rows, :, ends].float())
        found = self.run(batch, reads, **options)
        return torch.stack([found[name].to(self.device) for name in reads], dim=1).cpu()

    def plan(self, sizes: Sequence[int], *, with_gradients: bool = False) -> list[list[int]]:
        budget = self._gradient_tokens if with_gradients else self.batch_tokens
        if cause := self.why_alone(max(sizes, default=0)):
            fast_paths.note("batching", "a text a pass", cause)
        return plan_batches(sizes, 1 if self.has_raw_hooks else budget, self.rescaled_after)

    def batches(self, sentences: Sequence[Tokens], *, with_gradients: bool = False) -> list[tuple[list[int], Batch]]:
        """Length-sorted batches, each with the indices of its sentences."""
        self.check_lengths(sentences)
        plan, call = self.plan(list(map(len, sentences)), with_gradients=with_gradients), object()
        return [(indices, padded([sentences[index] for index in indices], indices, call=call)) for indices in plan]

    def can_hold(self, *sentences: Tokens) -> bool:
        return not self.max_positions or all(len(ids) <= self.max_positions for ids in sentences)

    def check_lengths(self, sentences: Sequence[Tokens], room: Sequence[int] = ()) -> None:
        for number, (tokens, new_tokens) in enumerate(zip(sentences, room or [0] * len(sentences), strict=True), 1):
            if not tokens:
                raise DialocError(f"Text {number} is empty.")
            if max(tokens) >= len(self._unembedding):
                raise DialocError(f"Text {number} holds {self.tokenizer.decode([max(tokens)])}, which the model lacks.")
            if self.max_positions and len(tokens) + new_tokens > self.max_positions:
                raise DialocError(
                    f"Text {number} needs {len(tokens) + new_tokens} positions; the model has {self.max_positions}."
                )

    @contextmanager
    def keeping_inputs(self) -> Iterator[None]:
        """Inside, a pass starts at the first block that it reads or edits, or that a hook entered since is on."""
        outside, self._kept = self._kept, KeptInputs(len(self._hooks.groups))
        try:
            yield
        finally:
            self._kept = outside

    def final_residual(self, batch: Batch, read: Tap = lambda hidden: hidden, **options: Any) -> Tensor:
        final = point(self.n_layers - 1)
        return self.run(batch, {final: read}, **options)[final]

    def run(
        self,
        batch: Batch,
        reads: Mapping[str, Callable[[Tensor], Any]],
        *,
        edits: Sequence[tuple[str, Tap]] = (),
        start: Start | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Runs a batch, and returns each of `reads` applied to the activation at its hook point.

        At a hook point the user's hooks come first, then `edits`, then the read. The blocks before `start`, and
        the hooks on them, are not run.
        """
        used = [*reads, *(name for name, _ in edits)]
        for name in used:
            if name not in self.points.only_watched:
                self.points.check(name)
        layout = replace(batch.layout, opening=len(self.encoder.opening))
        taps = [*self._hooks.taps(layout), *edits]
        arguments = self._inputs(batch) | dict(inputs or {})

        def attempt(reads: Mapping[str, Tap], start: Start | None, stop: int | None = None) -> dict[str, Tensor]:
            first, residual = start or (0, None)
            stop = max(map(layer_of, [*reads, *(name for name, _ in taps)])) if stop is None else stop
            active = [(name, tap) for name, tap in taps if first <= layer_of(name) <= stop]
            narrowing = None
            if batch.live and batch.parents is not None:
                narrowing = Narrowing(batch.live, batch.ids.shape[1], batch.parents.to(self.device))
            entering = None if residual is None else residual.to(self.device, self.dtype, copy=True)
            return self._run_pass(Pass(arguments, active, reads, first, entering, stop, narrowing))

        if self._kept and not (start or inputs or self._backend.has_foreign_hooks()):
            used += [name for name, _ in self._hooks.placed(self._kept.settled)]
            below = min(map(layer_of, used)) - 1
            start = self._kept.start(
                batch, below + 1, lambda earlier: attempt({point(below): torch.clone}, earlier, below)[point(below)]
            )
        found = attempt(reads, start)
        if silent := [name for name in reads if name not in found]:
            raise DialocError(f"This model never computes {silent[0]}.")
        if broken := _not_finite(found, self.device):
            layer = min(map(layer_of, broken))
            if not inputs:  # a pass that fills a cache cannot be repeated
                outputs = map(point, range(start[0] if start else 0, layer + 1))
                finite = attempt(dict.fromkeys(outputs, lambda hidden: hidden.isfinite().all()), start)
                layer = min((layer_of(name) for name, fine in finite.items() if not fine), default=layer)
            raise DialocError(
                f"Layer {layer} gives non-finite activations. Check the weights and the active hooks"
                f"{'' if self.dtype == torch.float32 else ', or use --dtype auto'}."
            )
        return found

    def _run_pass(self, forward: Pass) -> dict[str, Tensor]:
        """Patterns for which the backend has no hook point are taken from the attention modules' own outputs."""
        taps = [
            (name, tap) for name, tap in [*forward.edits, *forward.reads.items()] if name in self.points.only_watched
        ]
        seen: dict[str, Tensor] = {}

        def keep(layer: int, pattern: Tensor) -> None:
            seen.update((name, tap(pattern)) for name, tap in taps if layer_of(name) == layer)

        watching = self.parts.watching_attention({layer_of(name) for name, _ in taps}, keep) if taps else nullcontext()
        with watching, products.full_precision():
            return self._backend.run(forward) | {name: seen[name] for name in seen.keys() & forward.reads.keys()}

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        layout = batch.layout
        inputs: dict[str, Any] = {"input_ids": batch.ids.to(self.device), "use_cache": False}
        if batch.sight or not bool(layout.real[:, 0].all() and (layout.positions[:, 0] == 0).all()):
            inputs["position_ids"] = layout.positions.to(self.device)
        if not batch.sight:
            return inputs | {"attention_mask": layout.real.to(self.device).long()}
        visible = batch.sight.visible(self.device)
        return inputs | {"attention_mask": self._architecture.attention_mask(visible, layout.positions, self.dtype)}
