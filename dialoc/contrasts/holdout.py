"""Holding pairs out, by sentence, across contrasts that may share sentences."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from dialoc.contrasts.sharing import linked_groups
from dialoc.contrasts.units import differences, is_spread
from dialoc.errors import DialocError
from dialoc.inference import Units
from dialoc.stats import FEWEST_UNITS

Contrast = TypeVar("Contrast", bound=Any)  # not imported: a contrast splits itself through this module


def hold_out(
    contrasts: Sequence[Contrast], share: float, seed: int = 0, *, by_words: bool = False
) -> list[tuple[Contrast, Contrast]]:
    """Each contrast's kept and held-out pairs. A sentence or document is on one side in all of them.

    With `by_words`, so are pairs that differ in the same words, where enough groups remain.
    """
    if not 0 < share < 1:
        raise DialocError(f"The held-out share must lie between 0 and 1, not {share}.")
    pairs = [pair for contrast in contrasts for pair in contrast]
    rows, documents = [(pair.text_a, pair.text_b) for pair in pairs], [pair.document for pair in pairs]
    linked = linked_groups(rows, documents)
    if by_words:
        coarser = linked_groups(rows, documents, differences(pairs))
        ends = pairwise(accumulate(map(len, contrasts), initial=0))
        linked = coarser if all(is_spread(coarser[start:end], FEWEST_UNITS) for start, end in ends) else linked
    groups = iter(linked)
    random, held = np.random.default_rng(seed), dict[int, bool]()
    parts = []
    for contrast in contrasts:
        of_pairs = [next(groups) for _ in contrast]
        missing = round(share * len(contrast)) - sum(held.get(group, False) for group in of_pairs)
        undecided = Units([group for group in of_pairs if group not in held])
        for group, members in undecided.shuffled(random.permutation).items():
            held[group] = len(members) < 2 * missing
            missing -= len(members) * held[group]
        kept, out = ([p for p, g in zip(contrast, of_pairs, strict=True) if held[g] == side] for side in (False, True))
        parts.append((contrast.with_pairs(kept), contrast.with_pairs(out)))
    return parts
