"""Exact patches of the leaders on held-out cases: singly, and as growing sets beside random ones."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from torch import Tensor

from dialoc import files, inference
from dialoc.circuits.cases import Half
from dialoc.models.hooked import HookedModel
from dialoc.patching.forks import fork_path
from dialoc.patching.margins import Rivals, sweep_margins
from dialoc.patching.sites import SiteSet
from dialoc.results.findings import Estimate

Order = Int[np.ndarray, "rank two"]  # a layer and an index for each component, the best first
Units = Sequence[pd.Series]
_TESTED = ["recovered", "low", "high", "random", "lead_p", "orders", "orders_beaten"]
_SHARED = ["size", *_TESTED, "units", *(f"reverse_{name}" for name in _TESTED), "own", "own_p", "left_out"]
_LARGEST_SET = {"head": 32, "neuron": 1024}
# Each way of patching meets 20 random orders. To keep that cheap, each is tried on one block of the cases.
_BLOCKS, _ORDERS_A_BLOCK = 4, 5


def _sizes(component: str, count: int) -> list[int]:
    """A random set of more than half of all components is no control."""
    return [2**power for power in range(min(_LARGEST_SET[component], max(count // 2, 1)).bit_length())]


def _set_of(component: str, members: Order) -> SiteSet:
    return SiteSet(component, tuple(sorted(map(tuple, members.tolist()))))


def _growing(component: str, order: Order) -> list[SiteSet]:
    return [_set_of(component, order[:size]) for size in _sizes(component, len(order))]


class Patcher:
    def __init__(self, model: HookedModel) -> None:
        self._model, self._path = model, fork_path(model)  # a model that fails the forks' check is not tried again

    def moved(
        self, cases: Sequence[Rivals], sets: Sequence[SiteSet], label: str, fixed: Mapping[str, Tensor] | None = None
    ) -> dict[SiteSet, Float[np.ndarray, " case"]]:
        """How far each set's patch moves `m`."""
        distinct = sorted(dict.fromkeys(sets), key=lambda own: own.layer)
        m, _ = sweep_margins(self._model, cases, distinct, label, fixed, self._path)
        return dict(zip(distinct, (m[:, 2:] - m[:, :1]).T, strict=True))

    def lost(
        self, cases: Sequence[Rivals], sets: Sequence[SiteSet], label: str, means: Mapping[str, Tensor]
    ) -> dict[SiteSet, Float[np.ndarray, " case"]]:
        """How much of the shift goes when each set takes its mean on both sides."""
        both_sides = [replace(case, target=side, source=side) for case in cases for side in (case.target, case.source)]
        by_side = self.moved(both_sides, sets, label, means)
        return {members: values[0::2] - values[1::2] for members, values in by_side.items()}


@dataclass(frozen=True)
class Effects:
    """For one kind of component: how far each patch moves each held-out case."""

    blocks: Int[np.ndarray, " case"]
    singles: Float[np.ndarray, "case leader"]
    sets: Float[np.ndarray, "case size"]
    random: Float[np.ndarray, "case order size"]
    others: Float[np.ndarray, "case contrast size"]
    ablated: Float[np.ndarray, "case two size"]  # the shift that is lost with the leaders, and with a random set
    same_start: Bool[np.ndarray, "case ranking order"]  # whether a random order begins as ours, or another's, does

    def __getitem__(self, cases: Bool[np.ndarray, " case"]) -> "Effects":
        return Effects(*(values[cases] for values in astuple(self)))


def patch_leaders(
    patcher: Patcher,
    half: Half,
    orders: Mapping[str, Order],
    others: Mapping[str, Sequence[Order]],
    means: Mapping[str, Tensor] | None,
    top: int,
    seed: int,
    name: str,
) -> dict[str, Effects]:
    """`orders` and `others` are by kind of component. Without `means`, nothing is ablated."""
    blocks = np.unique(half.table["unit"], return_inverse=True)[1] % _BLOCKS
    found: dict[str, list[list[np.ndarray]]] = {component: [] for component in orders}
    for block in np.unique(blocks).tolist():
        cases = [half.rivals[row] for row in np.flatnonzero(blocks == block)]
        singles, curves, same_start = {}, {}, {}
        # The two ways of patching get other orders, and exchanging the columns exchanges those too.
        of_targets = int(files.digest(sorted(case.target for case in cases)), 16)
        for component, order in orders.items():
            generator, in_place = np.random.default_rng([seed, of_targets]), order[np.lexsort(order.T[::-1])]
            random = [generator.permutation(in_place) for _ in range(_ORDERS_A_BLOCK)]
            singles[component] = [_set_of(component, member[None]) for member in order[:top]]
            curves[component] = [_growing(component, own) for own in (order, *random, *others[component])]
            rankings = (order, *others[component])
            same_start[component] = [[np.array_equal(own[0], each[0]) for each in random] for own in rankings]
        sets = [own for component in orders for listed in (singles[component], *curves[component]) for own in listed]
        part = f"{name}, part {block + 1} of {blocks.max() + 1}"
        moved = patcher.moved(cases, sets, f"Patching {part}")

        ablating = [own for component in orders for listed in curves[component][:2] for own in listed]
        if means is None:
            lost = dict.fromkeys(ablating, np.full(len(cases), np.nan))
        else:
            lost = patcher.lost(cases, ablating, f"Ablating {part}", means)
        for component in orders:
            by_curve = np.array([[moved[own] for own in listed] for listed in curves[component]])
            by_ablation = np.array([[lost[own] for own in listed] for listed in curves[component][:2]])
            alone = np.array([moved[own] for own in singles[component]]).reshape(-1, len(cases))
            by_case = [np.moveaxis(values, -1, 0) for values in (alone, by_curve, by_ablation)]
            found[component].append([*by_case, np.array([same_start[component]] * len(cases))])

    in_order, effects = np.argsort(np.argsort(blocks, kind="stable")), {}
    for component, by_block in found.items():
        alone, by_curve, by_ablation, starts = (np.concatenate(own)[in_order] for own in zip(*by_block, strict=True))
        own, random_orders, foreign = np.split(by_curve, [1, 1 + _ORDERS_A_BLOCK], axis=1)
        effects[component] = Effects(blocks, alone, own[:, 0], random_orders, foreign, by_ablation, starts)
    return effects


def _curve(ranking: int, effects: Effects, shifts: np.ndarray, units: Units, seed: int) -> pd.DataFrame:
    """What a ranking's sets recover, and their two tests: over the units, and among the random orders.

    Ranking 0 is this contrast's own, and the others' follow.
    """
    moved = effects.others[:, ranking - 1] if ranking else effects.sets
    sign, random = np.sign(shifts.sum()), effects.random.mean(axis=1)
    table = pd.DataFrame(
        [inference.ratio(own, shifts, *units) for own in moved.T], columns=["recovered", "low", "high"]
    )
    table.insert(0, "size", 2 ** np.arange(len(table)))
    table["random"] = random.sum(axis=0) / shifts.sum()
    table["lead_p"] = inference.lead_p(sign * (moved - random), *units, seed=seed)
    # An order is judged by all of its sets together, on its block. Each case counts by its own shift, so that a block
    # whose shifts happen to cancel still tells the orders apart.
    by_case = shifts[:, None] * (moved[:, None] - effects.random).sum(axis=2)
    leads = pd.DataFrame(by_case).groupby(effects.blocks).sum().to_numpy()
    # Among few heads, some order begins with the leader by chance. That is the same circuit, and no control.
    is_control = ~pd.DataFrame(effects.same_start[:, ranking]).groupby(effects.blocks).any().to_numpy()
    beaten = (leads[is_control] > 0).sum()
    return table.assign(orders=is_control.sum(), orders_beaten=beaten, units=inference.count_units(*units))


def _both_ways(
    ranking: int, effects: Effects, reverse: Effects, shifts: np.ndarray, units: Units, seed: int
) -> pd.DataFrame:
    forward, backward = (_curve(ranking, way, shifts, units, seed) for way in (effects, reverse))
    return forward.join(backward[_TESTED].add_prefix("reverse_"))


def faithfulness_table(effects: Effects, reverse: Effects, shifts: np.ndarray, units: Units, seed: int) -> pd.DataFrame:
    table = _both_ways(0, effects, reverse, shifts, units, seed)
    by_block = [effects.random[effects.blocks == block].mean(axis=0) for block in np.unique(effects.blocks)]
    by_order = np.concatenate(by_block) / shifts.mean()
    table["random_low"], table["random_high"] = by_order.min(axis=0), by_order.max(axis=0)
    leaders, random = effects.ablated.transpose(1, 2, 0)
    lost = [Estimate(*inference.ratio(own, shifts, *units)).columns("ablated") for own in leaders]
    return table.join(pd.DataFrame(lost)).assign(ablated_random=random.sum(axis=1) / shifts.sum())


def shared_table(
    effects: Effects,
    reverse: Effects,
    other: int,
    is_new: Bool[np.ndarray, " case"],
    shifts: np.ndarray,
    units: Units,
    seed: int,
) -> pd.DataFrame:
    """What another contrast's sets recover here, on the cases whose words had no part in choosing them."""
    if not is_new.any():
        sizes = 2 ** np.arange(effects.sets.shape[1])
        return pd.DataFrame({"size": sizes, "left_out": len(is_new), "units": 0}).reindex(columns=_SHARED)
    effects, shifts, units = effects[is_new], shifts[is_new], [own[is_new] for own in units]
    moved = effects.others[:, other]
    table = _both_ways(1 + other, effects, reverse[is_new], shifts, units, seed)
    table["own"] = effects.sets.sum(axis=0) / shifts.sum()
    table["own_p"] = inference.lead_p(np.sign(shifts.sum()) * (effects.sets - moved), *units, seed=seed)
    return table.assign(left_out=(~is_new).sum())[_SHARED]
