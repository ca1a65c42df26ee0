"""Cases held at one layer, so that a span's residuals can be changed there and the rest of the model run."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dialoc.causal.cases import Case
from dialoc.causal.metrics import MARGIN, Reading
from dialoc.models import HookedModel
from dialoc.models.gradients import batch_gradients
from dialoc.models.layout import padded
from dialoc.models.points import point

States = Float[Tensor, "token d_model"]
Change = Callable[[int, States], States]  # from a case's number and its span's residuals
A, B = 0, 1


def span_positions(case: Case, span: str) -> list[list[int]]:
    """On each side. Not the first token, whose huge activations would swamp a mean."""
    return [[position for position in side if position] for side in case.positions(span)]


class SpanRuns:
    """Residuals are kept in float32, on the CPU."""

    def __init__(self, model: HookedModel, cases: Sequence[Case], layer: int, span: str) -> None:
        self._model, self._layer, self.count = model, layer, len(cases)
        self._positions = [span_positions(case, span) for case in cases]
        self._readings = list(map(MARGIN.readings, cases))
        runs = list({self._run(reading, side): None for each in self._readings for reading in each for side in (A, B)})
        self._states: dict[tuple[tuple[int, ...], int], States] = {}
        for rows in model.plan([len(ids) for ids, _ in runs]):
            sentences, prompts = zip(*(runs[row] for row in rows), strict=True)
            found = model.run(padded(sentences, prompts=prompts), {point(layer): lambda x: x.float().cpu()})
            self._states |= {
                runs[row]: x[: len(runs[row][0])] for row, x in zip(rows, found[point(layer)], strict=True)
            }

    @staticmethod
    def _run(reading: Reading, side: int) -> tuple[tuple[int, ...], int]:
        context = reading.case.source if side else reading.case.target
        return context + reading.tail, len(context)

    def span(self, number: int, side: int) -> States:
        return self._states[self._run(self._readings[number][0], side)][self._positions[number][side]]

    def _in_one_batch(self, readings: Sequence[Reading], side: int, entering: Tensor) -> Float[Tensor, " reading"]:
        sentences, prompts = zip(*(self._run(reading, side) for reading in readings), strict=True)
        batch, start = padded(sentences, prompts=prompts), (self._layer + 1, entering.detach())
        chains = (batch.ends + torch.arange(1 + batch.layout.new_tokens)).clamp(max=batch.ids.shape[1] - 1)
        found: list[Tensor] = []

        def summed(final: Tensor) -> Tensor:
            finals = final[torch.arange(len(chains))[:, None], chains]
            found.append(MARGIN.values(self._model, readings, finals[:, None])[:, 0])
            return found[0].sum()

        if not entering.requires_grad:
            summed(self._model.final_residual(batch, start=start))
            return found[0].cpu()
        ((_, slopes),) = batch_gradients(self._model, batch, [point(start[0], "resid_pre")], summed, start=start)
        # Its value is m, and its gradient is that of m.
        return found[0].detach().cpu() + ((entering - entering.detach()) * slopes.float().cpu()).sum(dim=(1, 2))

    def margins(self, numbers: Sequence[int], side: int, change: Change = lambda _, x: x) -> Float[Tensor, " case"]:
        """`m` with the span changed. Gradients reach whatever the change depends on."""
        runs = [(place, number, reading) for place, number in enumerate(numbers) for reading in self._readings[number]]
        sizes, m = [len(self._run(reading, side)[0]) for *_, reading in runs], torch.zeros(len(numbers))
        for rows in self._model.plan(sizes, with_gradients=torch.is_grad_enabled()):
            places, _, readings = zip(*(runs[row] for row in rows), strict=True)
            states = []
            for _, number, reading in (runs[row] for row in rows):
                positions = (torch.tensor(self._positions[number][side]),)
                states.append(
                    self._states[self._run(reading, side)].index_put(positions, change(number, self.span(number, side)))
                )
            m = m.index_add(
                0, torch.tensor(places), self._in_one_batch(readings, side, pad_sequence(states, batch_first=True))
            )
        return m
