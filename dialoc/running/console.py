"""The terminal: notices, tables and a run's summary."""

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
