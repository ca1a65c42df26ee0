"""Keeps the answers that an unfinished build has paid for."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from dialoc import files, work
from dialoc.errors import DialocError

log = logging.getLogger(__name__)


def answered(
    label: str,
    identity: object,
    batches: Sequence[Sequence[str]],
    ask: Callable[[Sequence[str]], Sequence[Any]],
) -> list[Any]:
    """An answer for each text. The same call after a failure asks only for what is still missing."""
    path = files.cache_folder("builds") / f"{files.digest([identity, batches])[:32]}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    kept: dict[int, Sequence[Any]] = {}
    with path.open("a+", encoding="utf-8") as journal:
        journal.seek(0)
        for line in journal:
            with suppress(ValueError):  # a kill can cut the last line short
                number, answers = json.loads(line)
                kept[number] = answers
        if kept:
            log.info("Resuming: %d answers are kept from an earlier try.", sum(map(len, kept.values())))
        for number in work.track(label, [number for number in range(len(batches)) if number not in kept]):
            try:
                kept[number] = ask(batches[number])
            except DialocError as error:
                if not kept:
                    raise
                done = sum(map(len, kept.values()))
                raise DialocError(f"{error} ({done} answers are kept; the same command resumes.)") from None
            journal.write("\n" + json.dumps([number, kept[number]]))
            journal.flush()
    path.unlink(missing_ok=True)
    return [answer for number in range(len(batches)) for answer in kept[number]]
