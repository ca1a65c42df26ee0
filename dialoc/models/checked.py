"""The fast paths through a model. Each gives way to a plain pass if it does not agree with one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from jaxtyping import Float, Int
from torch import Tensor

from dialoc.fast_paths import FastPath
from dialoc.models.beginnings import Beginning
from dialoc.models.engine import Engine
from dialoc.models.layout import Tokens, padded
from dialoc.models.packing import Packed
from dialoc.models.passes import Tap
from dialoc.models.points import point


class CheckedPath(FastPath):
    def __init__(
        self, model: Engine, job: str, paths: tuple[str, str], refusal: Callable[[], str], ruled_out: str = ""
    ) -> None:
        super().__init__(job, paths, refusal, ruled_out or model.refusals.known.get(job, ""))
        self._model, self._checked = model, set[Hashable]()

    def _cause_of(self, error: Exception) -> str:
        cause = super()._cause_of(error)
        if not self._model.hooked:  # a hook may be to blame, and the next call may run without it
            self._model.refusals.known[self._job] = cause
        return cause

    def check_alone(self, ids: Tokens, prompt: int, final: Float[Tensor, " d_model"], kind: Hashable = None) -> None:
        """Runs a text by itself, once for each `kind` of pass. Only a long one can show that a window is misplaced."""
        kind = kind, len(ids) > self._model.attention_reach
        if kind not in self._checked:
            alone = self._model.final_residual(padded([ids], prompts=[prompt]), lambda hidden: hidden[0, -1].clone())
            self._model.check_same(final, alone, [ids])
            self._checked.add(kind)

    def run_packed(
        self,
        packed: Packed,
        wanted: Int[Tensor, "..."],
        edits: Sequence[tuple[str, Tap]] = (),
        beginning: Beginning | None = None,
    ) -> Float[Tensor, "... d_model"]:
        """The last block's output at the `wanted` slots. The texts follow the `beginning`, if there is one."""
        model, batch, inputs, start = self._model, packed.batch, {}, []
        if beginning:
            batch, start = beginning.before(batch), beginning.tokens
            inputs = {"past_key_values": beginning.cache(len(batch.ids)), "use_cache": True}
        longest, its_slots = max(zip(packed.texts, packed.slots, strict=True), key=lambda both: len(both[1]))

        def read(hidden: Tensor) -> tuple[Tensor, ...]:
            slots = hidden.flatten(0, 1)
            return slots[wanted], hidden[:, -1].clone(), batch.at_ends(hidden)[:, 0], slots[its_slots[-1]].clone()

        final = point(model.n_layers - 1)
        found, canaries, copied, last = model.run(batch, {final: read}, edits=edits, inputs=inputs)[final]
        firsts = [start + ids[: end + 1].tolist() for ids, end in zip(batch.ids, batch.ends[:, 0], strict=True)]
        model.check_same(canaries, copied, firsts)
        # A canary cannot show that the mask itself is wrong.
        self.check_alone([*start, *longest.ids], len(start) + longest.prompt, last)
        return found
