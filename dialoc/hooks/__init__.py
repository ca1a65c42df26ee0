"""Composable edits. Each is a TransformerLens hook, `(hook point, function)`, that knows the token layout."""

from dialoc.hooks.edits import ablate_head, patch
from dialoc.hooks.selection import layout_aware, select
from dialoc.models.layout import Layout

__all__ = ["Layout", "ablate_head", "layout_aware", "patch", "select"]
