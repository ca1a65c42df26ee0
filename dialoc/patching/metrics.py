"""A user's own measure of a prediction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real

import torch
from jaxtyping import Float
from torch import Tensor

from dialoc.contrasts import Pair
from dialoc.errors import DialocError
from dialoc.patching.forks import Measure

Metric = Callable[[Float[Tensor, " vocab"], Pair], Tensor | float]
_FORM = "A metric is metric(logits, pair): from one position's logits, [vocab], and the Pair, to one number."


def checked_metric(metric: Metric) -> str:
    """Its name, for sentences."""
    if not callable(metric):
        raise DialocError(f"{_FORM} {metric!r} is not a function.")
    name = getattr(metric, "__name__", "")
    return f"the metric {name}" if name.isidentifier() else "the metric"


def values_of(metric: Metric, logits: Float[Tensor, "row vocab"], pair: Pair) -> Float[Tensor, " row"]:
    values = []
    for row in logits.detach():
        try:
            value = metric(row.clone(), pair)  # it may edit in place, and rows are read more than once
        except Exception as error:
            error.add_note(f"Raised by the metric, on pair {pair.id}. {_FORM}")
            raise
        is_one_number = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
        if not (is_one_number and math.isfinite(value)):
            raise DialocError(f"On pair {pair.id} the metric gave {value!r:.60}, which is not one finite number.")
        values.append(float(value))
    return torch.tensor(values, dtype=torch.float64)


def as_measure(metric: Metric, pairs: Sequence[Pair]) -> Measure:
    """`pairs` has each case's pair."""
    return lambda case, logits, _: values_of(metric, logits, pairs[case])


def with_tokens(pair: Pair, token_a: int, token_b: int) -> Pair:
    """So that a metric can know the two tokens between which a case chooses."""
    return replace(pair, columns={**pair.columns, "token_a": token_a, "token_b": token_b})
