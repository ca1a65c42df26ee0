"""The settings of one fine-tuning run. The defaults are those of When Alignment Hurts, table 9."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Recipe:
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
