"""The fast paths through a model. Each gives way to a plain pass if it does not agree with one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor

from dialoc.fast_paths import FastPath
from dialoc.models.beginnings import Beginning
from dialoc.models.engine import Engine
from dialoc.models.kept import Start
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
        *,
        edits: Sequence[tuple[str, Tap]] = (),
        beginning: Beginning | None = None,
        start: Start | None = None,
        layers: Sequence[int] = (),
    ) -> list[Float[Tensor, "... d_model"]]:
        """The outputs of `layers` at the `wanted` slots, and then the last block's. The texts follow `beginning`."""
        model, batch, inputs, cached = self._model, packed.batch, {}, []
        if beginning:
            batch, cached = beginning.before(batch), beginning.tokens
            inputs = {"past_key_values": beginning.cache(len(batch.ids)), "use_cache": True}
        longest, its_slots = max(zip(packed.texts, packed.slots, strict=True), key=lambda both: len(both[1]))

        def at_wanted(hidden: Tensor) -> Tensor:
            return hidden.flatten(0, 1)[wanted]

        def with_checks(hidden: Tensor) -> tuple[Tensor, ...]:
            last = hidden.flatten(0, 1)[its_slots[-1]].clone()
            return at_wanted(hidden), hidden[:, -1].clone(), batch.at_ends(hidden)[:, 0], last

        final = point(model.n_layers - 1)
        reads: dict[str, Any] = dict.fromkeys(map(point, layers), at_wanted) | {final: with_checks}
        found = model.run(batch, reads, edits=edits, start=start, inputs=inputs)
        found[final], canaries, copied, last = found[final]
        firsts = [cached + ids[: end + 1].tolist() for ids, end in zip(batch.ids, batch.ends[:, 0], strict=True)]
        model.check_same(canaries, copied, firsts)
        if not start:  # a canary cannot show that the mask itself is wrong
            self.check_alone([*cached, *longest.ids], len(cached) + longest.prompt, last)
        return [found[name] for name in (*map(point, layers), final)]
