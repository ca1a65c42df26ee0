"""The record of one fine-tuning run. Nothing here imports torch."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from dialoc import files
from dialoc.decoupling.arms import Aim
from dialoc.errors import DialocError

FORMAT_VERSION = 2
STATE_FILE = "decoupling.json"  # written last, so it also marks a checkpoint as whole


@dataclass
class Progress:
    """All that a run needs to resume, beyond the Trainer's own checkpoint; and, at the end, its record."""

    steps: list[dict[str, Any]] = field(default_factory=list)
    refreshes: list[dict[str, Any]] = field(default_factory=list)
    tracking: list[dict[str, Any]] = field(default_factory=list)
    validation: list[dict[str, Any]] = field(default_factory=list)
    directions: list[list[float]] = field(default_factory=list)  # the probe's, at each refresh
    subspace: list[Any] = field(default_factory=list)  # the penalised one
    mix: list[float] = field(default_factory=list)
    sentences: list[str] = field(default_factory=list)  # keys of those trained on, so that none is tested on
    # Format 1 has none of the following.
    aims: list[dict[str, Any]] = field(default_factory=list)  # the step, subspace and mix of each refresh
    penalty_weight: float | None = None
    precision: str | None = None
    packed: bool | None = None  # False: one padded example a row
    chat: bool | None = None
    diverged: str | None = None  # why the run was given up
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, folder: Path) -> Self:
        saved = files.read_json(folder / STATE_FILE)
        files.check_format(folder / STATE_FILE, saved.pop("format_version", None), FORMAT_VERSION)
        return cls(**saved)

    @property
    def aim(self) -> Aim | None:
        return Aim(np.array(self.subspace), np.array(self.mix)) if self.subspace else None

    @property
    def kept(self) -> dict[str, Any]:
        """The validation of the weights that were kept."""
        return min(self.validation, key=lambda row: row["validation_loss"])

    def kept_aim(self, refresh_every: int) -> Aim | None:
        """The last aim that the kept weights were trained with for at least half a refresh interval, or the first."""
        held = [aim for aim in self.aims if aim["step"] <= max(0, self.kept["step"] - refresh_every / 2)]
        return Aim(np.array(held[-1]["subspace"]), np.array(held[-1]["mix"])) if held else None

    def stalled_epochs(self, threshold: float) -> int:
        best, stalled = math.inf, 0
        for row in self.validation:
            stalled = 0 if row["validation_loss"] < best - threshold else stalled + 1
            best = min(best, row["validation_loss"])
        return stalled


class Unaimed(DialocError):
    def __init__(self, arm: str, reason: str) -> None:
        super().__init__(f"The {arm} arm is not trained: {reason}. Use more training pairs, or another model.")
        self.reason = reason


class Diverged(DialocError):
    def __init__(self, progress: Progress, reason: str) -> None:
        super().__init__(
            f"Training diverged: {reason}. The last good checkpoint is kept. Lower --learning-rate or the dose "
            "(--penalty-share or --penalty-weight), or use --precision float32."
        )
        self.progress, self.reason = progress, reason
