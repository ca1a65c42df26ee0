"""What the commands that take --by share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dialoc.contrasts import Contrast
from dialoc.contrasts.cells import groups_of
from dialoc.running.settings import ContrastSettings


@dataclass(frozen=True, kw_only=True)
class GroupSettings(ContrastSettings):
    by: str | None = None
    """A column that puts each pair in a group, such as its feature. The groups' figures are compared."""

    def group_inputs(self, contrasts: Sequence[Contrast]) -> dict[str, Any]:
        return {"groups": [groups_of(contrast, self.by) for contrast in contrasts]} if self.by else {}
