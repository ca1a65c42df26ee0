"""What an analysis declares. docs/architecture.md has a whole example."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dialoc.running.context import Context
from dialoc.running.settings import ModelSettings

if TYPE_CHECKING:
    from dialoc.contrasts import Contrast, Corpus
    from dialoc.results import Run


@dataclass(frozen=True)
class Experiment:
    """An analysis with its inputs read and checked. Making one must not need torch: the run may be finished."""

    settings: ModelSettings  # with any defaults filled in
    data: Sequence["Contrast | Corpus"]
    analyse: Callable[[Context], None]  # writes the tables
    check: Callable[[Context], None] = lambda context: None  # refuses what it can before the weights load
    inputs: Mapping[str, Any] = field(default_factory=dict)  # by role, the content of all else that it reads
    weight_copies: int = 1  # how many times the model's weights it holds in memory
    afterwards: Callable[["Run"], None] = lambda run: None  # on the finished run, also if it was so before


@dataclass(frozen=True)
class Products:
    """What a run made, for the analyses that a study runs `after` it."""

    models: Sequence[Path]
    contrasts: Sequence["Contrast"]  # pairs that none of the models was trained on


@dataclass(frozen=True, kw_only=True)
class Analysis:
    name: str
    purpose: str  # its line in the menu
    settings: type[ModelSettings]
    prepare: Callable[[Any], Experiment]
    view: str | Callable[[Mapping[str, Any]], str]  # the module that has its `VIEW`; it may depend on the settings
    method_version: int  # raise it whenever the same inputs and settings could give other results
    changed_defaults: tuple[str, ...] = ()  # settings whose default was another under an older method
    trains: bool = False  # it unloads the model, so a study runs it last
    products: Callable[["Run"], Products] | None = None
