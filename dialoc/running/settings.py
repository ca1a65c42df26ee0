"""The settings that commands share. Each field's docstring is its flag's help."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from tyro.conf import FlagCreatePairsOff

from dialoc.errors import DialocError, check_positive
from dialoc.protocols import ProtocolName, protocol_of

Switch = Annotated[bool, FlagCreatePairsOff]  # a flag without a --no- twin


class Usable(int):
    """A default limit: that many usable pairs, drawn from the whole file. One that is given takes the first rows."""


class First(Usable):
    """A default limit that takes the first usable pairs, as the papers do."""


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    # No part of a run's identity: settings that cannot change a result, and those that only name an input,
    # which counts by its content.
    cost_only: ClassVar[frozenset[str]] = frozenset(
        {"out", "overwrite", "backend", "device", "device_map", "batch_tokens", "trust_remote_code", "no_store"}
    )
    by_content: ClassVar[frozenset[str]] = frozenset(
        {"model", "dtype", "limit", "sample", "longest", "contrast", "corpus", "varieties", "corpus_path"}
    )
    # Part of it only when given, so that a run from before the setting existed is still the same run.
    when_given: ClassVar[frozenset[str]] = frozenset({"chat", "system", "reply", "by"})
    __pydantic_config__: ClassVar = {"coerce_numbers_to_str": True}  # for a study's `choices = [1, 2, 3]`

    model: tuple[str, ...] = ("qwen2.5-1.5b",)
    """Aliases, hub ids or folders. Several run one after the other, and are then compared."""
    out: Path | None = None
    """The run folder. By default runs/MODEL/EXPERIMENT-HASH."""
    overwrite: Switch = False
    """Replace the run that the folder holds."""
    limit: int | None = None
    """Use only the first N pairs."""
    protocol: ProtocolName = "controlled"
    """The paper's choices, or the same analysis with its weaknesses mended."""
    seed: int = 0
    """Seeds every random choice, resampling included."""
    backend: Literal["lens", "nnsight"] = "lens"
    """TransformerLens's bridge, or nnsight."""
    device: str = "auto"
    """cpu, cuda, cuda:N or mps."""
    device_map: Literal["auto", "balanced", "sequential"] | None = None
    """Spread a large model over the GPUs, then RAM and disk. It uses nnsight."""
    remote: Switch = False
    """Run the model on NDIF, through nnsight. The key comes from NDIF_API_KEY."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """auto computes in float32 at any size. float32 also copies the weights to it. The 16-bit types are not exact."""
    max_tokens: int = 512
    """Longer sentences are skipped and counted, never truncated."""
    batch_tokens: int | None = None
    """Tokens in one pass; by default 2048 on a CPU, and what fits on a GPU. Lower it to save memory."""
    trust_remote_code: Switch = False
    """Allow a model to run code of its own."""

    def __post_init__(self) -> None:
        check_positive(limit=self.limit, max_tokens=self.max_tokens, batch_tokens=self.batch_tokens)
        if not 0 <= self.seed < 2**32:
            raise DialocError(f"--seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        for field in fields(self):
            if getattr(self, field.name) == () and field.default != ():
                raise DialocError(f"--{field.name.replace('_', '-')} needs at least one value.")

    @property
    def rows(self) -> int | None:
        """The limit, as the protocol understands it."""
        if isinstance(self.limit, Usable) and not protocol_of(self.protocol).draws_pairs:
            return First(self.limit)
        return self.limit

    def unused(self) -> set[str]:
        """The settings that have no effect, given the others."""
        return set()

    def pick(self, *names: str, **more: Any) -> dict[str, Any]:
        """Some settings and `more`, as the keyword arguments of a library call."""
        return {name: getattr(self, name) for name in names} | more


@dataclass(frozen=True, kw_only=True)
class ChatSettings(ModelSettings):
    chat: Switch = False
    """Put each text in as the user's turn of the model's own chat template."""
    system: str | None = None
    """With --chat: a system prompt, in place of the template's default."""
    reply: str | None = None
    """With --chat: the first words of the model's reply, such as "The answer is"."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.chat and (self.system or self.reply):
            raise DialocError("--system and --reply need --chat.")


@dataclass(frozen=True, kw_only=True)
class ContrastSettings(ChatSettings):
    contrast: tuple[str, ...] = ("d1", "d2", "d3")
    """Starter sets or files (JSONL, JSON, CSV, TSV, xlsx). A file's contrast is named by its stem."""
    sample: int | None = None
    """Use N usable pairs of each contrast, drawn by --seed: from all, or from the first --limit."""
    longest: int | None = None
    """Pass over pairs with more than N characters on a side. Short sentences are much faster."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(sample=self.sample, longest=self.longest)


@dataclass(frozen=True, kw_only=True)
class CorpusSettings(ModelSettings):
    corpus: str = "d1"
    """A variety group (such as german), a published corpus (such as flores), a starter set, or a file."""
    varieties: tuple[str, ...] = ()
    """Codes, a group's name, or a file's columns. For a contrast, the names of its two sides."""
    corpus_path: Path | None = None
    """Your own copy of a published corpus, in place of a download."""
