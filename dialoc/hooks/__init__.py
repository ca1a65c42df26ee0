"""Composable edits. Each is a TransformerLens hook, `(hook point, function)`, that knows the token layout."""

from dialoc.hooks.edits import ablate_head, patch
from dialoc.hooks.recording import record
from dialoc.hooks.selection import layout_aware, select
from dialoc.hooks.subspaces import erase, fit_eraser, interchange, project_out, steer
from dialoc.models.layout import Layout

__all__ = [
    "Layout",
    "ablate_head",
    "erase",
    "fit_eraser",
    "interchange",
    "layout_aware",
    "patch",
    "project_out",
    "record",
    "select",
    "steer",
]
