"""The language-model loss of a batch of examples, in which a prompt's shared beginning is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from dialoc.decoupling.tasks import Example
from dialoc.errors import DialocError
from dialoc.fast_paths import FastPath
from dialoc.models.architecture import Architecture
from dialoc.models.layout import Sight, Tokens, padded
from dialoc.models.packing import Packer, Text
from dialoc.models.points import point
from dialoc.models.refusals import masked_inputs, refusal
from dialoc.models.rounding import SelfCheck, nudge
from dialoc.models.torch_hooks import watching

_IN_ONE_ROW = Packer(d_model=10**9)  # in so wide a model, a wide row would cost no more


@dataclass(frozen=True)
class ExampleBatch:
    """A slot that several examples share counts once for each of them."""

    examples: Sequence[Example]
    ids: Int[Tensor, "row slot"]
    positions: Int[Tensor, "row slot"]
    sight: Sight | None  # None: one example a row
    holds: Bool[Tensor, "example token"]  # tokens are the slots of all rows, in one list
    scored: Int[Tensor, " label"]  # the tokens that predict an answer's token
    labels: Int[Tensor, " label"]

    def marks(self, name: str) -> Bool[Tensor, "example token"]:
        """The tokens of each example's `Example.span`."""
        spans = [example.span(name) for example in self.examples]
        starts, stops = torch.tensor([[span.start, span.stop] for span in spans]).T[..., None]
        return self.holds & (starts <= self.positions.flatten()) & (self.positions.flatten() < stops)


class Scorer:
    """The language-model loss of packed examples, with logits only where an answer's token is predicted."""

    def __init__(self, model: Any, examples: Sequence[Example]) -> None:
        self._model, self._architecture = model.eval(), Architecture.of(model)
        self._head = model.get_output_embeddings()
        by_length = sorted(examples, key=lambda example: len(example.prompt) + len(example.answer))
        sample = [by_length[0], by_length[-1]]
        if len(sample[1].prompt + sample[1].answer) > (limit := self._architecture.rescaled_after):
            raise DialocError(f"This model cannot batch examples of over {limit} tokens. Lower --max-tokens to that.")
        path = FastPath("training", ("packed rows", "a row for each example"), self._refusal)
        with torch.no_grad():
            self.share: bool = path.run(lambda: self._packs_rightly(sample), lambda: False)

    def pack(self, examples: Sequence[Example]) -> ExampleBatch:
        return self._packed(examples, Packer(self._architecture.d_model) if self.share else None)

    def _packed(self, examples: Sequence[Example], packer: Packer | None) -> ExampleBatch:
        texts = [Text((*example.prompt, *example.answer), len(example.prompt)) for example in examples]
        if packer:
            packed = packer.lay_out(texts)
            batch, slots = packed.batch, packed.slots
        else:
            batch = padded([text.ids for text in texts])
            width = batch.ids.shape[1]
            slots = [list(range(row * width, row * width + len(text.ids))) for row, text in enumerate(texts)]
        holds, scored = torch.zeros(len(examples), batch.ids.numel(), dtype=torch.bool), []
        for number, (text, path) in enumerate(zip(texts, slots, strict=True)):
            holds[number, path] = True
            scored += path[text.prompt - 1 : -1]
        labels = torch.tensor([token for example in examples for token in example.answer])
        return ExampleBatch(
            examples, batch.ids, batch.layout.positions, batch.sight, holds, torch.tensor(scored), labels
        )

    def _refusal(self) -> str:
        inputs = masked_inputs(self._architecture, self._model.device, self._model.dtype)
        return refusal("4D mask with position ids", lambda: self._model(**inputs, use_cache=False))

    def _finals(self, batch: ExampleBatch) -> Float[Tensor, "label d_model"]:
        """The last block's output where an answer's token is predicted."""
        final = point(len(self._architecture.parts) - 1)
        with watching(self._model, [final]) as seen:
            self.losses(self._model, batch)
        return seen[final].flatten(0, 1)[batch.scored]

    def _run_nudged(self, rows: list[Tokens]) -> Float[Tensor, "row d_model"]:
        examples = [Example(list(tokens), [tokens[-1]]) for tokens in rows]
        with self._model.get_input_embeddings().register_forward_hook(lambda _, __, embedded: nudge(embedded)):
            return self._finals(self._packed(examples, None))

    def _packs_rightly(self, sample: Sequence[Example]) -> bool:
        """Some architectures ignore position ids."""
        contexts = [each.prompt + each.answer[:done] for each in sample for done in range(len(each.answer))]
        packed, alone = (self._finals(self._packed(sample, packer)) for packer in (_IN_ONE_ROW, None))
        SelfCheck(self._model.dtype, self._run_nudged)(packed, alone, contexts)
        return True

    def logits_after(self, sentences: Sequence[Tokens]) -> Float[Tensor, "sentence vocab"]:
        return self._logits(self._model, self.pack([Example(list(tokens), [tokens[-1]]) for tokens in sentences]))

    def losses(self, wrapped: Any, batch: ExampleBatch) -> Float[Tensor, " label"]:
        """`wrapped` is the model under any LoRA, mixed-precision and distributed wrappers."""
        logits = self._logits(wrapped, batch)
        return torch.nn.functional.cross_entropy(logits, batch.labels.to(logits.device), reduction="none")

    def _logits(self, wrapped: Any, batch: ExampleBatch) -> Float[Tensor, "label vocab"]:
        device = self._model.device
        inputs: dict[str, Any] = {
            "input_ids": batch.ids.to(device),
            "attention_mask": batch.holds.any(dim=0).view_as(batch.ids).long().to(device),
        }
        if batch.sight:
            mask = self._architecture.attention_mask(batch.sight.visible(device), batch.positions, self._model.dtype)
            inputs |= {"position_ids": batch.positions.to(device), "attention_mask": mask}
        scored = batch.scored.to(device)
        with self._head.register_forward_pre_hook(lambda _, args: (args[0].flatten(0, 1)[scored][None],)):
            return wrapped(**inputs, use_cache=False).logits[0].float()
