"""The terminal: flags in; notices, tables and one-line errors out."""

import logging
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tyro
from rich import box
from rich.console import Console
from rich.table import Table

from dialoc import ranks
from dialoc.errors import DialocError

if TYPE_CHECKING:
    import pandas as pd

    from dialoc.experiments.driver import Experiment

# Without markup, a user's `[b]` or `:cat:` is printed as it is.
_PLAIN: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False, "quiet": ranks.own() > 0}
out = Console(**_PLAIN, soft_wrap=True)
notices = Console(**_PLAIN, soft_wrap=True, stderr=True)

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        notices.print(f"{'warning: ' * warning}{record.getMessage()}", style="yellow" if warning else None)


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


def explain(error: BaseException) -> str | None:
    """One message for a failure that is not dialoc's own bug."""
    if isinstance(error, DialocError):
        return str(error)
    if isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _OUT_OF_MEMORY):
        return "Out of memory. Lower --batch-tokens, or use a smaller model."
    return str(error) if isinstance(error, OSError) and error.errno else None


def execute(name: str, settings_type: Any, run: Callable[[Any], object], arguments: list[str] | None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", str(int(not notices.is_terminal)))
    logger, handler = logging.getLogger("dialoc"), _Notices()
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        run(tyro.cli(settings_type, args=arguments, prog=f"dialoc {name}"))
    except KeyboardInterrupt:
        notices.print("Interrupted. The same command resumes.")
        sys.exit(130)
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        notices.quiet = False  # any process may be the one that fails
        notices.print(f"error: {message}", style="red")
        sys.exit(1)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def execute_experiment(
    name: str, settings_type: Any, prepare: Callable[[Any], "Experiment"], arguments: list[str] | None
) -> None:
    def run(settings: Any) -> None:
        from dialoc.experiments.driver import run_experiment

        run_experiment(prepare(settings))

    execute(name, settings_type, run, arguments)
