"""Makes each remedy, and its controls, from the training pairs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from dialoc import circuits, work
from dialoc.circuits.routes import heads_of
from dialoc.contrasts.marks import Marks
from dialoc.contrasts.word_lists import WordList
from dialoc.cues import claims as cue_claims
from dialoc.cues.following import cued_cases
from dialoc.direction import Direction
from dialoc.models.tokens import continuing
from dialoc.steering import lora
from dialoc.steering.bench import Bench
from dialoc.steering.remedy import Remedy
from dialoc.steering.wishes import VARIETY

STRENGTHS: Mapping[str, Sequence[float]] = {
    "prompt": (1,),
    "examples": (1, 2, 4, 8),
    "bias": (1, 2, 4, 8),
    "vector": (0.5, 1, 2, 3, 4, 6, 8, 12),
    "heads": (1.5, 2, 3, 4),
    "lora": (0.5, 1, 2, 4),
}
_INSTRUCTION, _CHAT_INSTRUCTION = f"The following text is written in {VARIETY}.", f"Write in {VARIETY}."
_RANDOM_CONTROLS, _TRACED_PAIRS = 5, 120
_UNNAMED = "the sides have no names for an instruction to use. Give them with --names"
_NO_CUE = "the training pairs do not show that the model follows the cue, so there is no circuit"
_NO_HEADS = "no circuit of heads is confirmed on the training pairs"


class Candidate(NamedTuple):
    remedy: Remedy
    controls: Sequence[Remedy] = ()  # without any, the unchanged model is the control
    strengths: Sequence[float] = ()
    left_out: str = ""  # why it cannot be tried


class _Traced(NamedTuple):
    heads: Sequence[tuple[int, int]] = ()
    direction: Direction | None = None
    why_no_heads: str = _NO_CUE
    why_no_direction: str = _NO_CUE


@dataclass
class Maker:
    bench: Bench
    names: Sequence[str]  # of the two sides, or none
    instruction: str
    listed: WordList
    cues: int
    epochs: int
    new_tokens: int

    @cached_property
    def _traced(self) -> _Traced:
        model, pairs, seed = self.bench.model, self.bench.training, self.bench.seed
        rows = np.random.default_rng(seed).permutation(len(pairs))[:_TRACED_PAIRS]
        pairs = pairs.with_pairs(pairs[row] for row in sorted(rows.tolist()))
        if not cue_claims.cue_verdict(cued_cases(model, pairs, self.cues, seed).test().iloc[0]).found:
            return _Traced()
        circuit = circuits.find(model, pairs, component="head", top=1, cues=self.cues, seed=seed)
        best = circuits.route(model, pairs, circuit=circuit, cues=self.cues, seed=seed).best
        return _Traced(heads_of(circuit), best and best.direction, _NO_HEADS, "the route has no direction")

    def _leading(self, kind: str, of_a: Sequence[str], of_b: Sequence[str]) -> Candidate:
        remedy, control = Remedy(kind, texts=of_b), Remedy(kind, texts=of_a)
        if not self.bench.model.encoder.can_read(*of_a, *of_b):
            return Candidate(remedy, left_out="the model's tokenizer lacks some of its characters")
        strengths = [
            count
            for count in STRENGTHS[kind]
            if count <= len(of_b)
            and all(
                self.bench.has_room(replace(each, strength=count).lead, self.new_tokens) for each in (remedy, control)
            )
        ]
        return Candidate(remedy, [control], strengths, "" if strengths else "the model's context is too short for it")

    def prompt(self) -> Iterator[Candidate]:
        if not self.names:
            yield Candidate(Remedy("prompt"), left_out=_UNNAMED)
            return
        wording = self.instruction or (_CHAT_INSTRUCTION if self.bench.model.encoder.closing else _INSTRUCTION)
        yield self._leading("prompt", *([wording.replace(VARIETY, name)] for name in self.names))

    def examples(self) -> Iterator[Candidate]:
        pairs = [facing.pair for facing in self.bench.choices_in(self.bench.fitting)] or list(self.bench.fitting)
        pairs = pairs[: int(max(STRENGTHS["examples"]))]
        yield self._leading(
            "examples", [pair.text_a.strip() for pair in pairs], [pair.text_b.strip() for pair in pairs]
        )

    def bias(self) -> Iterator[Candidate]:
        """On the tokens of b's marks that side a has no use for."""
        model, marks = self.bench.model, Marks.fit(self.bench.fitting, self.listed)

        def tokens_of(marks: Sequence[str]) -> set[int]:
            forms = [form for mark in marks for form in (mark, mark.capitalize()) if model.encoder.can_read(form)]
            return {token for form in forms for token in continuing(model.tokenizer, f" {form}")[0]}

        in_a = {token for text in self.bench.fitting.texts_a for token in model.encoder.scored(text)[0]}
        tokens = tokens_of(list(marks.of_b)) - tokens_of(list(marks.of_a)) - in_a - {*model.tokenizer.all_special_ids}
        remedy = Remedy("bias", tensors={"tokens": torch.tensor(sorted(tokens), dtype=torch.long)})
        yield Candidate(remedy, (), STRENGTHS["bias"], "" if tokens else "no token is known to belong to one side only")

    def vector(self) -> Iterator[Candidate]:
        if (direction := self._traced.direction) is None:
            yield Candidate(Remedy("vector"), left_out=self._traced.why_no_direction)
            return
        noise = np.random.default_rng(self.bench.seed).normal(size=(_RANDOM_CONTROLS, len(direction.vector)))
        others = direction.vector.norm() * torch.nn.functional.normalize(torch.from_numpy(noise).float())
        remedy, *controls = (
            Remedy("vector", layers=[direction.layer], tensors={"vector": vector})
            for vector in (direction.vector, *others)
        )
        yield Candidate(remedy, controls, STRENGTHS["vector"])

    def heads(self) -> Iterator[Candidate]:
        model, heads, random = self.bench.model, self._traced.heads, np.random.default_rng(self.bench.seed)
        if not heads:
            yield Candidate(Remedy("heads"), left_out=self._traced.why_no_heads)
            return
        every = [(layer, head) for layer in model.points.layers_with("head") for head in range(model.n_heads)]
        others = [head for head in every if head not in heads] or every
        drawn = [random.permutation(others)[: len(heads)].tolist() for _ in range(_RANDOM_CONTROLS)]
        remedy, *controls = (
            Remedy("heads", layers=sorted({layer for layer, _ in members}), tensors={"heads": torch.tensor(members)})
            for members in (heads, *drawn)
        )
        yield Candidate(remedy, controls, STRENGTHS["heads"])

    def _adapters(self, variant: str, layers: Sequence[int], why_none: str) -> Candidate:
        bench, remedy = self.bench, Remedy("lora", variant=variant, layers=layers)
        if not layers:
            return Candidate(remedy, left_out=why_none)

        def trained(side: str) -> work.Step:
            texts = [text.strip() for text in getattr(bench.fitting, f"texts_{side}")]
            weights = lora.train(bench.model, texts, layers, self.epochs, bench.seed)
            return {name: matrix.numpy() for name, matrix in weights.items()}

        steps = work.steps(f"Training LoRA ({variant} layers) on {bench.fitting.name}", ["b", "a"], trained, key=layers)
        remedy, control = (replace(remedy, tensors={name: torch.tensor(step[name]) for name in step}) for step in steps)
        return Candidate(remedy, [control], STRENGTHS["lora"])

    def lora(self) -> Iterator[Candidate]:
        every = lora.adaptable_layers(self.bench.model)
        yield self._adapters("all", every, "the model has no projection that dialoc can adapt")
        in_circuit, why_none = sorted({layer for layer, _ in self._traced.heads}), self._traced.why_no_heads
        yield self._adapters("circuit", in_circuit, why_none)
        rest = np.random.default_rng(self.bench.seed).permutation(sorted(set(every) - set(in_circuit))).tolist()
        why_none = "the circuit has heads in every layer" if in_circuit else why_none
        yield self._adapters("other", sorted(rest[: len(in_circuit)]), why_none)
