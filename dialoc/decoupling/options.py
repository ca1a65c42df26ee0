"""What a `Recipe` and `dialoc decoupling` both take. Each field's docstring is its flag's help."""

from dataclasses import dataclass
from typing import Annotated, Literal

from tyro.conf import FlagCreatePairsOff


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    penalty_tokens: Literal["all", "not-first", "target"] = "all"
    """The tokens to penalise."""
    subspace: Literal["direction", "span"] = "direction"
    """The probe's one direction, or the whole span of its weights, as in the paper's table 9."""
    points: tuple[str, ...] = ()
    """The hook points to mix; by default the first block's input and every block's output."""
    learning_rate: float = 5e-5
    """For AdamW. It falls linearly to 0."""
    batch_size: int = 1
    """Examples in one pass on one device."""
    accumulate: int = 4
    """Passes in one optimizer step."""
    epochs: int = 10
    """The most epochs."""
    max_steps: int | None = None
    """The most optimizer steps, in place of --epochs."""
    patience: int = 3
    """Stop after this many epochs in which the validation loss fell by less than --threshold."""
    threshold: float = 0.01
    lora_rank: int | None = None
    """Train a LoRA adapter of this rank on every linear layer, instead of all weights."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Mixed precision. auto is bfloat16 on a GPU or CPU that multiplies in it, and else float32."""
    gradient_checkpointing: Annotated[bool, FlagCreatePairsOff] = False
    """Trade time for memory."""
    save_every: int = 200
    """Optimizer steps between the checkpoints that a killed run resumes from."""
    probe_sentences: int = 1000
    """The most training sentences of each class for the probe."""
    track_sentences: int = 100
    """Sentences of each variety for tracking codelength, angles and projections at each refresh. 0 turns it off."""
