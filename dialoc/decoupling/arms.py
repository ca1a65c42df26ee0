"""An arm is one way to fine-tune: a loss on hook points, added to the language model's. Nothing here imports torch."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from dialoc import files
from dialoc.errors import DialocError, check_choice

if TYPE_CHECKING:
    from torch import Tensor

    from dialoc.decoupling.seen import Seen


class Aim(NamedTuple):
    """What a projection is taken on."""

    subspace: np.ndarray  # a direction, or the columns that span a subspace
    mix: np.ndarray  # the weight of each hook point


def at_the_probe(fitted: Aim, held: Aim | None, random: np.random.Generator) -> Aim:
    return fitted


def at_the_first_probe(fitted: Aim, held: Aim | None, random: np.random.Generator) -> Aim:
    return held or fitted


def at_random(fitted: Aim, held: Aim | None, random: np.random.Generator) -> Aim:
    return fitted._replace(subspace=random.normal(size=fitted.subspace.shape))


@dataclass(frozen=True)
class Arm:
    """A penalty to fine-tune with.

    Args:
        name: Names its folders and its rows in the tables. Letters, digits and underscores.
        loss: Takes the `Seen` activations of one pass, and gives a value for each token or example, never below 0.
        points: The hook points that `loss` reads, beyond the recipe's.
        per: Whether `loss` gives a value for each "token" or each "example". The penalty is their mean over a step.
        aim: Chooses what `seen.projection()` projects on, at each refresh. It is given the new probe's `subspace` and
            `mix`, those held until now (None at first), and a seeded generator.
        control: The arm that this one must beat beside the baseline, at the same dose. By default `random`.
    """

    name: str
    loss: Callable[["Seen"], "Tensor"]
    _: KW_ONLY
    points: Sequence[str] = ()
    per: Literal["token", "example"] = "token"
    aim: Callable[[Aim, Aim | None, np.random.Generator], Aim] = at_the_probe
    control: "Arm | None" = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w+", self.name) or self.name in ("copy", "untuned"):
            raise DialocError(
                f"{self.name!r} cannot name an arm. Use letters, digits and underscores, and not copy or untuned."
            )
        check_choice("value of per", self.per, ("token", "example"))
        object.__setattr__(self, "points", (self.points,) if isinstance(self.points, str) else tuple(self.points))


def projection(seen: "Seen") -> "Tensor":
    return seen.projection()


BASELINE = Arm("baseline", projection)  # its weight is always 0: it logs the penalty that it does not pay
ONLINE = Arm("online", projection)
RANDOM = Arm("random", projection, aim=at_random)
STATIC = Arm("static", projection, aim=at_the_first_probe)
BUILT_IN = {arm.name: arm for arm in (BASELINE, ONLINE, RANDOM, STATIC)}


def arm_of(arm: Arm | str) -> Arm:
    if isinstance(arm, str):
        check_choice("arm", arm, BUILT_IN)
        return BUILT_IN[arm]
    if BUILT_IN.get(arm.name, arm) != arm:
        raise DialocError(f"{arm.name} is one of dialoc's own arms. Give yours another name.")
    return arm


def control_of(arm: Arm) -> Arm | None:
    return None if arm in (BASELINE, RANDOM) else arm_of(arm.control or RANDOM)


def fingerprint(arm: Arm) -> str:
    """It changes with the arm's code, so that a run is never resumed under another loss."""
    if arm.name in BUILT_IN:
        return arm.name
    from datasets.fingerprint import Hasher  # slow to import

    # The hasher takes a script's functions with all that they use, but an imported function by its name alone.
    modules = [inspect.getmodule(getattr(function, "func", function)) for function in (arm.loss, arm.aim)]
    imported = [module for module in modules if module and module.__name__ not in ("__main__", __name__)]
    code = [inspect.getsource(module) for module in imported]
    return f"{arm.name} {files.digest([Hasher.hash([arm.loss, arm.aim]), code, arm.points, arm.per])[:16]}"
