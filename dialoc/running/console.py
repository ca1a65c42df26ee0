"""The terminal: flags in; notices, tables and one-line errors out."""

from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from dialoc import ranks

if TYPE_CHECKING:
    import pandas as pd

# Without markup, a user's `[b]` or `:cat:` is printed as it is.
_PLAIN: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False, "quiet": ranks.own() > 0}
out = Console(**_PLAIN, soft_wrap=True)
notices = Console(**_PLAIN, soft_wrap=True, stderr=True)


def show_table(frame: "pd.DataFrame") -> None:
    from dialoc.results.cells import numeric_columns, text_rows

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name, numeric in zip(frame, numeric_columns(frame), strict=True):
        table.add_column(str(name), justify="right" if numeric else "left")
    for row in text_rows(frame):
        table.add_row(*row)
    # As wide as it needs: squeezing would cut digits off.
    width = out.measure(table, options=out.options.update_width(1000)).maximum
    Console(**_PLAIN, width=width).print(table)
