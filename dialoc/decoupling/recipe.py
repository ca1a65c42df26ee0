"""The settings of one fine-tuning run. But for the dose, the defaults are those of When Alignment Hurts, table 9."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin

from dialoc.decoupling.arms import BASELINE, Arm, arm_of, fingerprint
from dialoc.decoupling.options import TrainingOptions
from dialoc.errors import DialocError, check_choice, check_positive
from dialoc.protocols import protocol_of

PAPERS_WEIGHT = 1e-4
BOTH_DOSES = "Give --penalty-share or --penalty-weight, not both: a share sets the weight."


@dataclass(frozen=True, kw_only=True)
class Recipe(TrainingOptions):
    """Each field means what the flag of that name means in `dialoc decoupling --help`.

    `arm` is "baseline", "online", "random", "static", or an `Arm` of your own.
    """

    arm: Arm | str = "online"
    seed: int = 0
    penalty_weight: float | None = None
    penalty_share: float | None = None
    refresh_every: int = 500
    protocol: Literal["controlled", "paper"] = "controlled"

    def __post_init__(self) -> None:
        arm_of(self.arm)
        for field in fields(self):
            if get_origin(field.type) is Literal:
                check_choice(field.name, getattr(self, field.name), get_args(field.type))
        sizes = ("learning_rate", "batch_size", "accumulate", "epochs", "max_steps", "patience", "lora_rank")
        check_positive(
            **{name: getattr(self, name) for name in (*sizes, "save_every", "refresh_every", "penalty_share")}
        )
        if not (self.weight >= 0 and self.seed >= 0):
            raise DialocError("The penalty weight and the seeds cannot be negative.")
        if math.inf in (self.penalty_weight, self.penalty_share):
            raise DialocError("The penalty's weight and share must be finite.")
        if self.penalty_share and self.weight != PAPERS_WEIGHT:
            raise DialocError(BOTH_DOSES)
        if self.probe_sentences < 4 or (self.track_sentences and self.track_sentences < 4):
            raise DialocError("--probe-sentences and --track-sentences must be at least 4.")

    @property
    def share(self) -> float | None:
        """The share that sets lambda, if one does."""
        is_default = self.penalty_weight is None and arm_of(self.arm) != BASELINE
        return self.penalty_share or (protocol_of(self.protocol).penalty_share if is_default else None)

    @property
    def weight(self) -> float:
        """Lambda, where no share sets it."""
        return PAPERS_WEIGHT if self.penalty_weight is None else self.penalty_weight

    @property
    def dose(self) -> float:
        """The share if there is one, or else lambda. The baseline's is 0."""
        return 0.0 if arm_of(self.arm) == BASELINE else self.share or self.weight

    def recorded(self) -> dict[str, Any]:
        """A share that was not given is left out, so that a run from before there were shares keeps its key."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values |= {"penalty_weight": self.weight, "penalty_share": self.share}
        if self.share is None:
            del values["penalty_share"]
        return values | {"arm": fingerprint(arm_of(self.arm))}
