"""What an analysis declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dialoc.running.context import Context
from dialoc.running.settings import ModelSettings


@dataclass(frozen=True)
class Experiment:
    """A command with its inputs read and checked, before any weights are loaded."""

    name: str
    settings: ModelSettings
    data: Mapping[str, Mapping[str, Any]]  # by name: `sha256`, `rows` and `provenance`
    analyse: Callable[[Context], None]
    check: Callable[[Context], None] = field(default=lambda context: None)


@dataclass(frozen=True)
class Analysis:
    name: str
    purpose: str  # a line of the menu
    settings: type[ModelSettings]
    prepare: Callable[[Any], Experiment]
