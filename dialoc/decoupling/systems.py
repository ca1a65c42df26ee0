"""The systems of a comparison: each arm at each dose, under the name of its folder. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

from dialoc.decoupling.arms import BASELINE, ONLINE, RANDOM, STATIC, Arm, arm_of, control_of
from dialoc.decoupling.recipe import Recipe
from dialoc.errors import DialocError

Systems = Mapping[str, Recipe]


def systems_of(
    recipe: Recipe,
    arms: Sequence[Arm | str],
    *,
    shares: Sequence[float] = (),
    weights: Sequence[float] = (),
    refreshes: Sequence[int] = (),
) -> dict[str, Recipe]:
    """A sweep adds its values to a system's name. What is not swept is the recipe's."""
    kind, label = ("penalty_share", "share") if shares else ("penalty_weight", "lambda")
    doses = [{kind: value} for value in shares or weights] or [{}]
    recipe = replace(recipe, penalty_weight=None) if shares else recipe
    refreshes = refreshes or [recipe.refresh_every]
    systems: dict[str, Recipe] = {}
    for arm, dose, every in product(arms, doses, refreshes):
        dosed, whole = replace(recipe, arm=arm, refresh_every=every, **dose), arm_of(arm)  # type: ignore[arg-type]
        name = whole.name
        if whole == BASELINE:
            dosed = replace(dosed, penalty_weight=0.0, penalty_share=None)
        elif len(doses) > 1:
            name += f"-{label}{dosed.dose:g}"
        if whole in (ONLINE, RANDOM) and len(refreshes) > 1:
            name += f"-refresh{every}"
        if arm_of(systems.setdefault(name, dosed).arm) != whole:
            raise DialocError(f"Two different arms are called {whole.name}. Give each a name of its own.")
    return systems


def controls_of(systems: Systems, name: str) -> list[str]:
    """The systems that `name` must beat beside the baseline: its arm's control, at the same dose."""
    recipe = systems[name]
    arm = arm_of(recipe.arm)
    return [
        other_name
        for other_name, other in systems.items()
        if arm_of(other.arm) == control_of(arm)
        and other.dose == recipe.dose
        and (arm == STATIC or other.refresh_every == recipe.refresh_every)
    ]


def families_of(systems: Systems) -> list[list[str]]:
    """The systems that are neither the baseline nor a control, grouped so that those of a group differ only in dose."""
    controls = {control for name in systems for control in controls_of(systems, name)}
    families: dict[tuple[str, int], list[str]] = {}
    for name, recipe in systems.items():
        if name != BASELINE.name and name not in controls:
            families.setdefault((arm_of(recipe.arm).name, recipe.refresh_every), []).append(name)
    return list(families.values())


def comparisons(systems: Systems) -> list[tuple[str, str]]:
    """Each (system, control) to test."""
    pairs = [(name, control) for name in ("untuned", *systems) for control in ("copy", "untuned") if name != control]
    for name in systems:
        baseline = [BASELINE.name] if BASELINE.name in systems.keys() - {name} else []
        pairs += [(name, control) for control in (*baseline, *controls_of(systems, name))]
    return pairs
