"""From flags to a call, and from a failure to one message."""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any

import tyro

from dialoc.errors import DialocError, is_out_of_memory
from dialoc.running.analysis import Analysis
from dialoc.running.console import notices


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        notices.print(f"{'warning: ' * warning}{record.getMessage()}", style="yellow" if warning else None)


def explain(error: BaseException) -> str | None:
    """One message for a failure that is not dialoc's own bug."""
    if isinstance(error, DialocError):
        return str(error)
    if is_out_of_memory(error):
        return "Out of memory. Lower --batch-tokens, or use a smaller model."
    return str(error) if isinstance(error, OSError) and error.errno else None


def execute(name: str, settings_type: Any, run: Callable[[Any], object], arguments: list[str] | None = None) -> None:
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


def run_analysis(analysis: Analysis, arguments: list[str] | None = None) -> None:
    def run(settings: Any) -> None:
        from dialoc.running.driver import run_experiment

        run_experiment(analysis.prepare(settings))

    execute(analysis.name, analysis.settings, run, arguments)
