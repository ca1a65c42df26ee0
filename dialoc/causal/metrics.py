"""From the last block's output in a case's runs to one number for each run. All stays on the device until the end."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from dialoc.causal.cases import Case
from dialoc.causal.claims import ANSWERS
from dialoc.contrasts import Pair
from dialoc.errors import DialocError
from dialoc.models.engine import Engine
from dialoc.models.layout import Sentence

# A case's runs are the clean target, the clean source, and the patched ones. A chain begins at the last token.
Finals = Float[Tensor, "case run chain d_model"]
_ROWS_IN_CACHE = 2  # of float64 logits


def logits_in_parts(model: Engine, finals: Float[Tensor, "case run ... d_model"]) -> Iterator[tuple[int, Tensor]]:
    """A case's row and the logits of some of its runs, in order. A vocabulary can be far wider than the model."""
    chain = finals[0, 0, ..., 0].numel()
    runs = max(2, 2 * model.readout_rows // chain)
    together = max(1, runs // finals.shape[1])
    for first in range(0, len(finals), together):
        for part in finals[first : first + together].split(runs, dim=1):
            yield from enumerate(model.readout(part), first)


def _divergences(logits: Float[Tensor, "run vocab"], log_q: Float[Tensor, " vocab"]) -> Iterator[Tensor]:
    for rows in logits.split(_ROWS_IN_CACHE if logits.is_cpu else len(logits)):
        shifted = rows.double().sub_(rows.amax(-1, keepdim=True))
        weights = shifted.exp()
        total = weights.sum(-1)
        yield shifted.sub_(log_q).mul_(weights).sum(-1) / total - total.log()


def kl_to_source(model: Engine, _: object, finals: Finals) -> Float[Tensor, "case run"]:
    """In float64: the KL of two close distributions is a small difference of large sums."""
    divergences, begun = list[Tensor](), -1
    for row, logits in logits_in_parts(model, finals[:, :, 0]):
        logits = logits.cpu() if logits.is_mps else logits  # Apple's GPUs have no float64
        if row != begun:
            begun, log_q = row, logits[1].log_softmax(-1, dtype=torch.float64)
        divergences += _divergences(logits, log_q)
    return torch.cat(divergences).clamp_min_(0).view(finals.shape[:2])


@dataclass(frozen=True)
class Reading:
    """One run past a case's end, and the log-probabilities along it that go into `m`."""

    case: Case
    tail: Sentence = ()
    terms: tuple[tuple[int, int, int], ...] = ()  # how far past the last token, the next token, and its sign

    def of(self, logits: Float[Tensor, "run chain vocab"]) -> Float[Tensor, " run"]:
        total = torch.stack([sign * logits[:, offset, token] for offset, token, sign in self.terms]).sum(dim=0)
        for offset in range(1 + len(self.tail)):
            if surplus := sum(sign for place, _, sign in self.terms if place == offset):
                total = total - surplus * logits[:, offset].logsumexp(dim=-1)
        return total


def margins(model: Engine, readings: Sequence[Reading], finals: Finals) -> Float[Tensor, "case run"]:
    """Between two tokens at one place the softmax's sum cancels, so only those two are read out."""
    if any(reading.tail for reading in readings):
        values = [readings[row].of(logits) for row, logits in logits_in_parts(model, finals)]
        return torch.cat(values).view(finals.shape[:2])
    tokens = torch.tensor([[token for _, token, _ in reading.terms] for reading in readings])
    of_b, of_a = model.logits_of(finals[:, :, 0], tokens[:, None]).unbind(dim=-1)
    return of_b - of_a


def _both_answers(case: Case) -> list[Reading]:
    """An answer's last token is never run. So one run serves both, unless both have other tokens that differ."""
    case, signed = replace(case, null_source=(), null_spans={}, pair=Case.pair), {-1: case.answer_a, 1: case.answer_b}
    terms = {sign: tuple((n, token, sign) for n, token in enumerate(answer)) for sign, answer in signed.items()}
    shorter, longer = sorted([case.answer_a[:-1], case.answer_b[:-1]], key=len)
    if longer[: len(shorter)] == shorter:
        return [Reading(case, longer, terms[1] + terms[-1])]
    # The shorter is filled up, so that both can share a row. No earlier token sees the filling.
    return [Reading(case, answer[:-1] + longer[len(answer) - 1 :], terms[sign]) for sign, answer in signed.items()]


class Measure(NamedTuple):
    """A case's value is the sum over its readings. Those that are equal are run once."""

    name: str  # for sentences
    readings: Callable[[Case], list[Reading]]
    values: Callable[[Engine, Sequence[Reading], Finals], Float[Tensor, "case run"]]


MARGIN = Measure(ANSWERS, _both_answers, margins)
DIVERGENCE = Measure("", lambda case: [Reading(Case(case.target, case.source, spans=case.spans))], kl_to_source)
Metric = Callable[[Float[Tensor, " vocab"], Pair], Tensor | float]
_FORM = "A metric is metric(logits, pair): from one position's logits, [vocab], and the Pair, to one number."


def checked_metric(metric: Metric) -> str:
    """Its name, for sentences."""
    if not callable(metric):
        raise DialocError(f"{_FORM} {metric!r} is not a function.")
    name = getattr(metric, "__name__", "")
    return f"the metric {name}" if name.isidentifier() else "the metric"


def _not_a_number(pair: Pair, value: object) -> DialocError:
    return DialocError(f"On pair {pair.id} the metric gave {value!r:.60}, which is not one finite number.")


def _value(metric: Metric, logits: Float[Tensor, " vocab"], pair: Pair) -> Tensor | float:
    try:
        value = metric(logits.detach().clone(), pair)  # it may edit in place
    except Exception as error:
        error.add_note(f"Raised by the metric, on pair {pair.id}. {_FORM}")
        raise
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().reshape(()).clone()  # a view would keep all the logits
    if not isinstance(value, Real):
        raise _not_a_number(pair, value)
    return float(value)


def values_of(
    metric: Any, model: Engine, finals: Float[Tensor, "case run d_model"], pairs: Sequence[Pair]
) -> Float[Tensor, "case run"]:
    """`pairs` has each case's pair. The metric's tensors leave the device together."""
    found = [_value(metric, logits, pairs[row]) for row, part in logits_in_parts(model, finals) for logits in part]
    on_device = [value for value in found if isinstance(value, Tensor) and not value.is_cpu]
    copied = iter(torch.stack(on_device).tolist() if on_device else ())
    numbers = [next(copied) if isinstance(value, Tensor) and not value.is_cpu else float(value) for value in found]
    for place, number in enumerate(numbers):
        if not math.isfinite(number):
            raise _not_a_number(pairs[place // finals.shape[1]], number)
    return torch.tensor(numbers, dtype=torch.float64).view(finals.shape[:2])


def _pair_of(case: Case) -> Pair:
    """So that a metric can know the two tokens between which a case chooses."""
    tokens = {"token_a": case.answer_a[0], "token_b": case.answer_b[0]} if case.answer_a else {}
    return replace(case.pair, columns={**case.pair.columns, **tokens})


def measure_of(metric: Metric | None, cases: Sequence[Case]) -> Measure:
    def values(model: Engine, readings: Sequence[Reading], finals: Finals) -> Tensor:
        return values_of(metric, model, finals[:, :, 0], [_pair_of(reading.case) for reading in readings])

    if metric is not None:
        return Measure(checked_metric(metric), lambda case: [Reading(case)], values)
    if len({bool(case.answer_a) for case in cases}) > 1:
        raise DialocError("Either all cases have answers, or none has.")
    return MARGIN if all(case.answer_a for case in cases) else DIVERGENCE
