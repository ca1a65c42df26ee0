"""`HookedModel`: the only model interface that users and analyses see."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, overload

from jaxtyping import Float
from torch import Tensor

from dialoc.contrasts.templates import Prompt
from dialoc.errors import DialocError, check_index
from dialoc.models import generation, scoring
from dialoc.models.active_hooks import HookFunction
from dialoc.models.encoders import ChatEncoder
from dialoc.models.engine import BackendName as BackendName, Engine
from dialoc.models.gradients import batch_gradients
from dialoc.models.layout import padded
from dialoc.models.points import point

Hook = tuple[str | Callable[[str], bool], HookFunction]


class HookedModel(Engine):
    """A causal language model that runs under hooks. `dialoc.load_model` makes one from a name.

    The constructor takes over a Hugging Face model: it freezes the weights, and the `lens` backend rewires
    the modules, after which the model cannot be saved. Its keywords are those of `load_model`.
    """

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
            if check := getattr(hook[1], "check_model", None):
                check(self)
            names = self._resolve(*hook)
            entered += [(name, hook[1]) for name in names]
        with self._hooks.entering(entered):
            yield

    @contextmanager
    def chat(self, system: str | None = None, *, reply: str | None = None) -> Iterator[None]:
        """Inside the block, every text goes in as the user's turn of the model's own chat template.

        Args:
            system: A system prompt. Without one, the template's own default stands.
            reply: The first words of the model's reply, such as "The answer is". They count as part of the template.
        """
        outside, self.encoder = self.encoder, ChatEncoder(self.tokenizer, system, reply)
        try:
            yield
        finally:
            self.encoder = outside

    @overload
    def tokenize(self, texts: str) -> list[int]: ...  # type: ignore[overload-overlap]
    @overload
    def tokenize(self, texts: Sequence[str]) -> list[list[int]]: ...
    def tokenize(self, texts: str | Sequence[str]) -> list[int] | list[list[int]]:
        """The token ids of a text, or of each of several. A tokenizer's BOS is kept, and an appended EOS is not.

        Outside a chat, a special token's name stands for that token in all the methods that take text.
        """
        return self.tokenize([texts])[0] if isinstance(texts, str) else self.encoder.whole(list(map(Prompt, texts)))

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

    @overload
    def logprob(self, texts: str, *, given: str = "") -> float: ...  # type: ignore[overload-overlap]
    @overload
    def logprob(self, texts: Sequence[str], *, given: str | Sequence[str] = "") -> list[float]: ...
    def logprob(self, texts: str | Sequence[str], *, given: str | Sequence[str] = "") -> float | list[float]:
        """The summed log-probability in nats of a text, or of each of several, under the active hooks.

        Every token counts, the first too: it follows the tokenizer's BOS, or else the document separator. `given` is a
        prompt, or one for each text. It is not scored, and a space joins it to the text where the script uses one.
        Hooks then see the text as generated tokens. In a chat, `given` is the user's turn and the text is the reply.
        """
        if isinstance(texts, str):
            return self.logprob([texts], given=given)[0]
        prompts = [given] * len(texts) if isinstance(given, str) else given
        if len(prompts) != len(texts):
            raise DialocError(f"`given` is one prompt, or one for each of the {len(texts)} texts, not {len(prompts)}.")
        for number, text in enumerate(texts, 1):
            if not text:
                raise DialocError(f"Text {number} is empty.")
        self.encoder.check_readable(*texts, *set(prompts))
        prompts, texts = list(map(Prompt, prompts)), list(map(Prompt, texts))
        both = list(zip(prompts, texts, strict=True))
        if any(prompts):
            answered = [
                self.encoder.answered(prompt, text) if prompt else self.encoder.scored(text) for prompt, text in both
            ]
            self.check_lengths([ids for ids, _ in answered])
            return scoring.answer_logprobs(self, answered, "Scoring").tolist()
        scored = [self.encoder.scored(text) for text in texts]
        queries = [scoring.every_token(ids, first) for ids, first in scored]
        return [
            float(by_token.sum()) for by_token in scoring.logprobs(self, [ids for ids, _ in scored], queries, "Scoring")
        ]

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
        found = batch_gradients(self, batch, points, lambda final: objective(self.readout(final[0])))
        return {name: gradient[0] for name, (_, gradient) in zip(points, found, strict=True)}

    def run_from(self, layer: int, residual: Float[Tensor, "position d_model"]) -> Float[Tensor, "position vocab"]:
        """Logits from the output of block `layer` for one text. Blocks up to that one are not run."""
        check_index("layer", layer, self.n_layers)
        if residual.ndim != 2 or residual.shape[1] != self.d_model:
            raise DialocError(f"A residual is [position, {self.d_model}], not {list(residual.shape)}.")
        if layer < self.n_layers - 1:
            residual = self.final_residual(padded([[0] * len(residual)], [0]), start=(layer + 1, residual[None]))[0]
        return self.readout(residual)

    def _resolve(self, where: str | Callable[[str], bool], function: HookFunction) -> list[str]:
        if callable(where) and not hasattr(where, "names"):
            names = self._backend.distinct([name for name in self._backend.points if where(name)])
            if not names:
                raise DialocError(f"The filter {where!r} matches no hook point. One is {point(0)!r}.")
            return names
        names = list(getattr(where, "names", [where]))
        for name in names:
            if not (name in self.points.only_watched and getattr(function, "keeps_values", False)):
                self.points.check(name, strictly=getattr(function, "layout_aware", False))
        return names
