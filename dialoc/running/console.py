"""The terminal: notices, tables and a run's summary."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from dialoc import ranks

if TYPE_CHECKING:
    import pandas as pd

    from dialoc.report.answers import Answer
    from dialoc.results import Run

# Without markup, a user's `[b]` or `:cat:` is printed as it is.
_PLAIN: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False, "quiet": ranks.own() > 0}
out = Console(**_PLAIN, soft_wrap=True)
notices = Console(**_PLAIN, soft_wrap=True, stderr=True)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], are_numbers: Sequence[bool]) -> tuple[Table, int]:
    """Also the width that it needs: squeezing would cut digits off."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading, is_number in zip(headings, are_numbers, strict=True):
        table.add_column(heading, justify="right" if is_number else "left")
    for row in rows:
        table.add_row(*row)
    return table, out.measure(table, options=out.options.update_width(1000)).maximum


def show_table(frame: "pd.DataFrame") -> None:
    """One that a terminal would wrap is turned on its side, if it then fits."""
    from dialoc.results.cells import numeric_columns, text_rows

    headings, rows = list(map(str, frame)), text_rows(frame)
    table, width = _table(headings, rows, numeric_columns(frame))
    if out.is_terminal and width > out.width:
        first, *others = zip(headings, *rows, strict=True)
        turned, its_width = _table(first, others, [False] * len(first))
        table, width = (turned, its_width) if its_width <= out.width else (table, width)
    Console(**_PLAIN, width=width).print(table)


def show_answer(answer: "Answer", style: str = "") -> None:
    mark = f"[{answer.outcome}] " if answer.claim and answer.outcome else ""
    out.print(f"{mark}{answer.short} {answer.evidence}".strip(), style=style)


def show_answers(run: "Run") -> None:
    """In brief, as a study shows each of its runs."""
    from dialoc.report.answers import answers, leading

    out.print(f"\n{run.experiment}: {run.model_name}", style="bold")
    for answer in leading(run, answers(run)):
        show_answer(answer)


def show_run(run: "Run") -> None:
    """Each finding once. The leading ones come last, so that they stay on the screen."""
    from dialoc.report.answers import answers, besides, leading
    from dialoc.running.advice import next_command

    out.print(f"\n{run.experiment}: {run.model_name}", style="bold")
    show_table(run.headline)
    every = answers(run)
    shown = leading(run, every)
    if checks := besides(every, shown):
        out.print("Checks and details:", style="dim")
        for answer in checks:
            show_answer(answer, "dim")
        out.print()
    for answer in shown:
        show_answer(answer)
    out.print(f"\nTables and figures: {run.path}\nNext: {next_command(run)}")


def say_finished(run: "Run", current_key: str, command: str) -> None:
    from dialoc.results.runs import how_to_recompute

    if run.record["key"] == current_key:
        notices.print(f"{run.path} is already finished.")
    else:
        older = f"{run.path} was made with an older version of the method, and is shown as it is."
        notices.print(f"{older} {how_to_recompute(run.path, command)}", style="yellow")
