"""Makes a cue's two sides equally surprising, by typing errors in the one that costs fewer bits.

An odd sentence makes a model less sure of itself, and that favours any rare form. After two sides that are equally
odd, the shift that remains is particular to the variety.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from dialoc.contrasts import Pair
from dialoc.contrasts.typos import ever_more_typos
from dialoc.cues.choices import CuedChoice, choices_after
from dialoc.models import scoring
from dialoc.models.engine import Engine

_USUAL_BITS = 12.0  # of one error. It only says which dose to try first


def _text_bits(model: Engine, texts: Iterable[str], label: str) -> dict[str, float]:
    # In an order that does not depend on the columns, so that neither does the rounding.
    return {text: float(bits.sum()) for text, bits in scoring.token_bits(model, sorted(texts), label).items()}


@dataclass
class _Search:
    """For a dose of errors that costs `wanted` bits or more, where one error fewer does not."""

    doses: list[str]
    wanted: float
    bits: dict[int, float]  # of the doses that were tried

    @property
    def enough(self) -> int | None:
        return min((dose for dose, bits in self.bits.items() if bits >= self.wanted), default=None)

    def next_dose(self) -> int | None:
        """By interpolation, since far varieties take dozens of errors. None when the search is over."""
        high = len(self.doses) if self.enough is None else self.enough
        low = max((dose for dose in self.bits if dose < high), default=high)
        if high - low <= 1:
            return None
        if high in self.bits:
            slope = (self.bits[high] - self.bits[low]) / (high - low)
        else:
            slope = max((self.bits[low] - self.bits[0]) / low, 1.0) if low else _USUAL_BITS
        steps = int((self.wanted - self.bits[low]) / slope)
        return min(low + max(steps, 1), high - 1)

    def record(self, dose: int, bits: float | None) -> None:
        if bits is None:  # it outgrew the model's context
            del self.doses[dose:]
        else:
            self.bits[dose] = bits


def _evened_sides(
    model: Engine, pairs: Sequence[Pair], bits: Mapping[str, float], seed: int, label: str
) -> dict[str, list[str]]:
    """By the pair's id. One that no dose evens is left out."""
    searches = {}
    for pair in pairs:
        if pair.text_a in bits and pair.text_b in bits:
            cheap, costly = sorted([pair.text_a, pair.text_b], key=bits.__getitem__)
            searches[pair.id] = _Search(ever_more_typos(cheap, costly, seed), bits[costly], {0: bits[cheap]})
    while trying := [(search, dose) for search in searches.values() if (dose := search.next_dose())]:
        costs = _text_bits(model, (search.doses[dose] for search, dose in trying), label)
        for search, dose in trying:
            search.record(dose, costs.get(search.doses[dose]))
    found = {}
    for pair in pairs:
        if (done := searches.get(pair.id)) and done.enough is not None:
            mistyped = {done.doses[0]: done.doses[done.enough]}
            found[pair.id] = [mistyped.get(side, side) for side in (pair.text_a, pair.text_b)]
    return found


def _after(model: Engine, case: CuedChoice, sides: Sequence[str]) -> CuedChoice | None:
    found = choices_after(model.encoder, sides, case.words.pair)
    if not found or found[0].tokens != case.after_a.tokens:
        return None
    fits = model.can_hold(*(choice.context for choice in found))
    return replace(case, after_a=found[0], after_b=found[1]) if fits else None


def evened(
    model: Engine, cases: Sequence[CuedChoice], seed: int, name: str, bits: Mapping[str, float] | None = None
) -> list[CuedChoice | None]:
    cues, label = list({case.cue.pair.id: case.cue.pair for case in cases}.values()), f"Evening the cues of {name}"
    if bits is None:
        bits = _text_bits(model, (side for pair in cues for side in (pair.text_a, pair.text_b)), label)
    sides = _evened_sides(model, cues, bits, seed, label)
    return [_after(model, case, sides[case.cue.pair.id]) if case.cue.pair.id in sides else None for case in cases]
