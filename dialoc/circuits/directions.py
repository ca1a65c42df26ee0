"""Does one direction carry the shift? Features are fitted on one half, and exchanged and removed on the other."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from dialoc import work
from dialoc.causal.cases import Cases
from dialoc.circuits import features
from dialoc.circuits.features import RANKS, Features, random_columns, subspace
from dialoc.circuits.span_runs import A, B, SpanRuns, span_positions
from dialoc.inference import Units
from dialoc.models import HookedModel

DIRECTIONS = ["layer", "span", "method", "rank", "recovered", "low", "high", "removed", "removed_low", "removed_high"]
DIRECTIONS += ["on_training", "removed_on_training", "chosen", "lead_p", "removed_p", "draws", "draws_beaten", "units"]
DIRECTIONS += ["whole_span", "left_out"]  # what splicing all of it recovers; and the held-out cases that lack it
_BLOCKS, _DRAWS_A_BLOCK = 4, 5  # 20 random subspaces. To keep that cheap, each is tried on one block of the cases
_NEARLY_ALL = 0.9  # of what a method's best rank recovers


class Moves(NamedTuple):
    """In each held-out case."""

    exchanged: Float[np.ndarray, "... case"]  # how far `m` moves
    removed: Float[np.ndarray, "... case"]  # how much of the shift goes


def with_span(cases: Cases, span: str) -> Cases:
    """Those that have it on both sides."""
    return cases.take(number for number, case in enumerate(cases.rows) if all(span_positions(case, span)))


class DirectionTrial:
    """One span at one layer. Both halves must have cases."""

    def __init__(self, model: HookedModel, choosing: Cases, held_out: Cases, layer: int, span: str, seed: int) -> None:
        self._width, self._seed, self.units = model.d_model, seed, Units.of(held_out.table, seed)
        self.fitting, self.testing = (SpanRuns(model, half.rows, layer, span) for half in (choosing, held_out))
        self._every = range(self.testing.count)
        self._m_a = self.testing.margins(self._every, A).double().numpy()
        self.shifts = self.testing.margins(self._every, B).double().numpy() - self._m_a
        self._blocks = np.unique(held_out.table["unit"], return_inverse=True)[1] % _BLOCKS

    def moves(self, by_block: Sequence[Features]) -> Moves:
        exchanges = [each.exchange(self.testing) for each in by_block]
        removals = [each.removal(self.fitting) for each in by_block]

        def margins(side: int, changes: Sequence[Any]) -> np.ndarray:
            m = self.testing.margins(self._every, side, lambda n, x: changes[self._blocks[n] % len(changes)](n, x))
            return m.double().numpy()

        left = margins(B, removals) - margins(A, removals)
        return Moves(margins(A, exchanges) - self._m_a, self.shifts - left)

    def random_moves(self, rank: int, draws: int) -> Moves:
        """[draw, case]. Each draw has another subspace for each block."""
        seeds = [[(self._seed, draw, block) for block in range(_BLOCKS)] for draw in range(draws)]
        by_draw = [self.moves([subspace(random_columns(self._width, rank, *seed)) for seed in row]) for row in seeds]
        return Moves(*map(np.array, zip(*by_draw, strict=True)))

    def row(self, moves: Moves) -> dict[str, Any]:
        recovered, low, high = self.units.ratio(moves.exchanged, self.shifts)
        removed = self.units.ratio(moves.removed, self.shifts).columns("removed")
        return {"recovered": recovered, "low": low, "high": high, "units": self.units.count} | removed

    def tested(self, moves: Moves, random: Moves) -> dict[str, Any]:
        """Over the units; and among the random subspaces, since any one of those has a steady effect of its own."""
        leads = np.stack(moves)[:, None] - np.stack(random)  # [way, draw, case]
        # Each case counts by its own shift, so that a block whose shifts happen to cancel still tells them apart.
        by_block = [(self.shifts * leads)[..., self._blocks == block].sum(axis=-1) for block in set(self._blocks)]
        is_beaten = (np.array(by_block) > 0).all(axis=1)
        lead_p, removed_p = (self.units.lead_p(np.sign(self.shifts.sum()) * way.mean(axis=0)) for way in leads)
        return {"lead_p": lead_p, "removed_p": removed_p, "draws": is_beaten.size, "draws_beaten": int(is_beaten.sum())}

    def _candidates(self, m_b: Tensor, sae: Any, learns: bool) -> dict[tuple[str, int], Features]:
        found = {("mean", 1): subspace(features.differences(self.fitting).mean(dim=0)[:, None])}
        if learns:
            columns = features.learned_columns(self.fitting, m_b, self._seed)
            found |= {("learned", rank): subspace(columns[:, :rank]) for rank in RANKS}
        if sae is not None:
            found |= {("sae", rank): each for rank, each in features.leading_sae_features(sae, self.fitting).items()}
        return {key: each for key, each in found.items() if 2 * key[1] <= self._width}  # or random ones are no control

    def run(self, sae: Any, learns: bool) -> tuple[pd.DataFrame, dict[str, Tensor]]:
        """A row for each method and rank; and by method, its vector of rank 1, as long as the sides' gap along it."""
        fitted_on = range(self.fitting.count)
        m_a, m_b = (self.fitting.margins(fitted_on, side) for side in (A, B))
        candidates = self._candidates(m_b, sae, learns)
        table = pd.DataFrame(list(candidates), columns=["method", "rank"])
        moved = [self.fitting.margins(fitted_on, A, each.exchange(self.fitting)) - m_a for each in candidates.values()]
        table["on_training"] = [float(each.sum() / (m_b - m_a).sum()) for each in moved]
        for number in table.index[table["rank"] == 1]:
            removal = candidates[table["method"][number], 1].removal(self.fitting)
            left = self.fitting.margins(fitted_on, B, removal) - self.fitting.margins(fitted_on, A, removal)
            table.loc[number, "removed_on_training"] = 1 - float(left.sum() / (m_b - m_a).sum())
        best = table.groupby("method")["on_training"].transform("max")
        enough = table[table["on_training"] >= np.minimum(best, _NEARLY_ALL * best)]
        table["chosen"] = table.index.isin(enough.drop_duplicates("method").index)
        tested_ranks, rows = {1, *table["rank"][table["chosen"]]}, []
        ranks = work.track("Trying random subspaces", table["rank"].unique().tolist())
        random = {rank: self.random_moves(rank, _DRAWS_A_BLOCK if rank in tested_ranks else 1) for rank in ranks}
        for (_, rank), each in work.track("Exchanging and removing", list(candidates.items())):
            moves = self.moves([each])
            rows.append(self.row(moves) | (self.tested(moves, random[rank]) if rank in tested_ranks else {}))
        controls = [
            {"method": "random", "rank": rank, "chosen": False} | self.row(Moves(*np.mean(moves, axis=1)))
            for rank, moves in random.items()
        ]
        gap = features.differences(self.fitting).mean(dim=0)
        units = {name: torch.nn.functional.normalize(each.first, dim=0) for (name, _), each in candidates.items()}
        vectors = {name: unit * (gap @ unit) for name, unit in units.items()}
        return pd.concat([table.join(pd.DataFrame(rows)), pd.DataFrame(controls)], ignore_index=True), vectors
