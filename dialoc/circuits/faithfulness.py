"""Exact patches of the leaders on held-out cases: singly, and as growing sets beside random ones."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import groupby

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from torch import Tensor

from dialoc import files
from dialoc.causal.cases import Case, Cases
from dialoc.causal.forks import Patcher
from dialoc.causal.metrics import MARGIN
from dialoc.causal.sites import Ablation, Site
from dialoc.inference import Units

Order = Int[np.ndarray, "rank two"]  # a layer and an index for each component, the best first
Members = tuple[Site, ...]  # heads or neurons that are patched together
_TESTED = ["recovered", "low", "high", "random", "lead_p", "orders", "orders_beaten"]
_SHARED = ["size", *_TESTED, "units", *(f"reverse_{name}" for name in _TESTED), "own", "own_p", "left_out"]
_LARGEST_SET = {"head": 32, "neuron": 1024}
# Each way of patching meets 20 random orders. To keep that cheap, each is tried on one block of the cases.
_BLOCKS, _ORDERS_A_BLOCK = 4, 5


def _sizes(component: str, count: int) -> list[int]:
    """A random set of more than half of all components is no control."""
    return [2**power for power in range(min(_LARGEST_SET[component], max(count // 2, 1)).bit_length())]


def _set_of(component: str, members: Order) -> Members:
    in_order = sorted(members.tolist())
    by_layer = groupby(in_order, lambda member: member[0])
    return tuple(Site(layer, component, tuple(index for _, index in same)) for layer, same in by_layer)


def _growing(component: str, order: Order) -> list[Members]:
    return [_set_of(component, order[:size]) for size in _sizes(component, len(order))]


def _moved(patcher: Patcher, cases: Sequence[Case], sets: Sequence[Members], label: str) -> dict[Members, np.ndarray]:
    """How far each set's patch moves `m` in each case."""
    distinct = list(dict.fromkeys(sets))
    m, _ = patcher.values(cases, distinct, MARGIN, label)
    return dict(zip(distinct, (m[:, 2:] - m[:, :1]).T, strict=True))


def _lost(
    patcher: Patcher, cases: Sequence[Case], sets: Sequence[Members], label: str, means: Mapping[str, Tensor]
) -> dict[Members, np.ndarray]:
    """How much of each case's shift goes when each set takes its mean on both sides."""
    both_sides = [replace(case, target=side, source=side) for case in cases for side in (case.target, case.source)]
    at_means = {sites: tuple(Ablation(**vars(site), value=means[site.point]) for site in sites) for sites in sets}
    by_side = _moved(patcher, both_sides, list(at_means.values()), label)
    return {sites: by_side[ablated][0::2] - by_side[ablated][1::2] for sites, ablated in at_means.items()}


@dataclass(frozen=True)
class Moves:
    """For one kind of component: how far each patch moves each held-out case."""

    blocks: Int[np.ndarray, " case"]
    singles: Float[np.ndarray, "case leader"]
    sets: Float[np.ndarray, "case size"]
    random: Float[np.ndarray, "case order size"]
    others: Float[np.ndarray, "case contrast size"]
    ablated: Float[np.ndarray, "case two size"]  # the shift that is lost with the leaders, and with a random set
    same_start: Bool[np.ndarray, "case ranking order"]  # whether a random order begins as ours, or another's, does

    def __getitem__(self, cases: Bool[np.ndarray, " case"]) -> "Moves":
        return Moves(*(values[cases] for values in astuple(self)))


def patch_leaders(
    patcher: Patcher,
    half: Cases,
    orders: Mapping[str, Order],
    others: Mapping[str, Sequence[Order]],
    means: Mapping[str, Tensor] | None,
    top: int,
    seed: int,
    name: str,
) -> dict[str, Moves]:
    """`orders` and `others` are by kind of component. Without `means`, nothing is ablated."""
    blocks = np.unique(half.table["unit"], return_inverse=True)[1] % _BLOCKS
    found: dict[str, list[list[np.ndarray]]] = {component: [] for component in orders}
    for block in np.unique(blocks).tolist():
        cases = half.take(np.flatnonzero(blocks == block)).rows
        singles, curves, same_start = {}, {}, {}
        # The two ways of patching get other orders, and exchanging the columns exchanges those too.
        of_targets = int(files.digest(sorted(case.target for case in cases)), 16)
        for component, order in orders.items():
            generator, in_place = np.random.default_rng([seed, of_targets]), order[np.lexsort(order.T[::-1])]
            random = [generator.permutation(in_place) for _ in range(_ORDERS_A_BLOCK)]
            singles[component] = [_set_of(component, member[None]) for member in order[:top]]
            curves[component] = [_growing(component, each) for each in (order, *random, *others[component])]
            rankings = (order, *others[component])
            same_start[component] = [[np.array_equal(ranked[0], each[0]) for each in random] for ranked in rankings]
        patched = [sites for kind in orders for listed in (singles[kind], *curves[kind]) for sites in listed]
        ablated = [sites for kind in orders for listed in curves[kind][:2] for sites in listed]
        part = f"{name}, part {block + 1} of {blocks.max() + 1}"
        moved = _moved(patcher, cases, patched, f"Patching {part}")
        unmeasured = dict.fromkeys(ablated, np.full(len(cases), np.nan))
        lost = unmeasured if means is None else _lost(patcher, cases, ablated, f"Ablating {part}", means)
        for component in orders:
            by_curve = np.array([[moved[sites] for sites in listed] for listed in curves[component]])
            by_ablation = np.array([[lost[sites] for sites in listed] for listed in curves[component][:2]])
            alone = np.array([moved[sites] for sites in singles[component]]).reshape(-1, len(cases))
            by_case = [np.moveaxis(values, -1, 0) for values in (alone, by_curve, by_ablation)]
            found[component].append([*by_case, np.array([same_start[component]] * len(cases))])

    in_order, moves = np.argsort(np.argsort(blocks, kind="stable")), {}
    for component, by_block in found.items():
        alone, by_curve, by_ablation, starts = (np.concatenate(part)[in_order] for part in zip(*by_block, strict=True))
        leading, random_orders, foreign = np.split(by_curve, [1, 1 + _ORDERS_A_BLOCK], axis=1)
        moves[component] = Moves(blocks, alone, leading[:, 0], random_orders, foreign, by_ablation, starts)
    return moves


def _curve(ranking: int, moves: Moves, shifts: np.ndarray, units: Units) -> pd.DataFrame:
    """What a ranking's sets recover, and their two tests: over the units, and among the random orders.

    Ranking 0 is this contrast's own, and the others' follow.
    """
    moved = moves.others[:, ranking - 1] if ranking else moves.sets
    sign, random = np.sign(shifts.sum()), moves.random.mean(axis=1)
    table = pd.DataFrame([units.ratio(by_set, shifts) for by_set in moved.T], columns=["recovered", "low", "high"])
    table.insert(0, "size", 2 ** np.arange(len(table)))
    table["random"] = random.sum(axis=0) / shifts.sum()
    table["lead_p"] = units.lead_p(sign * (moved - random))
    # An order is judged by all of its sets together, on its block. Each case counts by its own shift, so that a block
    # whose shifts happen to cancel still tells the orders apart.
    by_case = shifts[:, None] * (moved[:, None] - moves.random).sum(axis=2)
    leads = pd.DataFrame(by_case).groupby(moves.blocks).sum().to_numpy()
    # Among few heads, some order begins with the leader by chance. That is the same circuit, and no control.
    is_control = ~pd.DataFrame(moves.same_start[:, ranking]).groupby(moves.blocks).any().to_numpy()
    beaten = (leads[is_control] > 0).sum()
    return table.assign(orders=is_control.sum(), orders_beaten=beaten, units=units.count)


def _both_ways(ranking: int, moves: Moves, reverse: Moves, shifts: np.ndarray, units: Units) -> pd.DataFrame:
    forward, backward = (_curve(ranking, way, shifts, units) for way in (moves, reverse))
    return forward.join(backward[_TESTED].add_prefix("reverse_"))


def faithfulness_table(moves: Moves, reverse: Moves, shifts: np.ndarray, units: Units) -> pd.DataFrame:
    table = _both_ways(0, moves, reverse, shifts, units)
    by_block = [moves.random[moves.blocks == block].mean(axis=0) for block in np.unique(moves.blocks)]
    by_order = np.concatenate(by_block) / shifts.mean()
    table["random_low"], table["random_high"] = by_order.min(axis=0), by_order.max(axis=0)
    leaders, random = moves.ablated.transpose(1, 2, 0)
    lost = [units.ratio(by_set, shifts).columns("ablated") for by_set in leaders]
    return table.join(pd.DataFrame(lost)).assign(ablated_random=random.sum(axis=1) / shifts.sum())


def shared_table(
    moves: Moves, reverse: Moves, other: int, is_new: Bool[np.ndarray, " case"], shifts: np.ndarray, units: Units
) -> pd.DataFrame:
    """What another contrast's sets recover here, on the cases whose words had no part in choosing them."""
    if not is_new.any():
        sizes = 2 ** np.arange(moves.sets.shape[1])
        return pd.DataFrame({"size": sizes, "left_out": len(is_new), "units": 0}).reindex(columns=_SHARED)
    moves, shifts, units = moves[is_new], shifts[is_new], units[is_new]
    moved = moves.others[:, other]
    table = _both_ways(1 + other, moves, reverse[is_new], shifts, units)
    table["own"] = moves.sets.sum(axis=0) / shifts.sum()
    table["own_p"] = units.lead_p(np.sign(shifts.sum()) * (moves.sets - moved))
    return table.assign(left_out=(~is_new).sum())[_SHARED]
