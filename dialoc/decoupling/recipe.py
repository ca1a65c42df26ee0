"""The settings of one fine-tuning run. The defaults are those of When Alignment Hurts, table 9."""

from dataclasses import dataclass, fields
from typing import Literal, get_args, get_origin

from dialoc.errors import DialocError, check_choice, check_positive


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Each field means what the flag of that name means in `dialoc decoupling --help`."""

    arm: Literal["baseline", "online", "random", "static"] = "online"
    seed: int = 0
    penalty_weight: float = 1e-4
    refresh_every: int = 500
    penalty_tokens: Literal["all", "not-first", "target"] = "all"
    subspace: Literal["direction", "span"] = "direction"
    points: tuple[str, ...] = ()
    learning_rate: float = 5e-5
    batch_size: int = 1
    accumulate: int = 4
    epochs: int = 10
    max_steps: int | None = None
    patience: int = 3
    threshold: float = 0.01
    lora_rank: int | None = None
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    gradient_checkpointing: bool = False
    save_every: int = 200
    probe_sentences: int = 1000
    track_sentences: int = 100
    protocol: Literal["controlled", "paper"] = "controlled"

    def __post_init__(self) -> None:
        for field in fields(self):
            if get_origin(field.type) is Literal:
                check_choice(field.name, getattr(self, field.name), get_args(field.type))
        sizes = ("learning_rate", "batch_size", "accumulate", "epochs", "max_steps", "patience", "lora_rank")
        check_positive(**{name: getattr(self, name) for name in (*sizes, "save_every", "refresh_every")})
        if not (self.penalty_weight >= 0 and self.seed >= 0):
            raise DialocError("The penalty weight and the seeds cannot be negative.")
        if self.probe_sentences < 4 or (self.track_sentences and self.track_sentences < 4):
            raise DialocError("--probe-sentences and --track-sentences must be at least 4.")
