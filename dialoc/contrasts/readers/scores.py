"""A user's table with a score for each variety."""

import logging
import math
from pathlib import Path

from dialoc.contrasts.corpus import Corpus
from dialoc.contrasts.readers.tables import read_table
from dialoc.errors import DialocError

log = logging.getLogger(__name__)


def read_scores(path: Path, corpus: Corpus, anchor: str) -> dict[str, float]:
    """Scores by the corpus's own column names. The anchor has no distance to set a score against."""
    table = read_table(path, ["variety"])
    names, values = (
        table.labels(
            next((name for name in options if table.find(name) is not None), None)
            or table.names[table.index(options[0])]
        )
        for options in (("variety", "target"), ("score", "chrf", "chrf++"))
    )
    systems = table.labels("system")
    scores: dict[str, float] = {}
    for row, (name, text) in enumerate(zip(names, values, strict=True)):
        if systems[row] == "copy":
            continue
        try:
            column = corpus.column(name)
        except DialocError as error:
            log.warning("%s is left out. %s", table.where(row), error)
            continue
        if column == anchor:
            continue
        if column in scores:
            raise DialocError(f"{table.where(row)}: a second score for {name}. Keep one row for each variety.")
        try:
            scores[column] = float(text.replace(",", "."))
        except ValueError:
            scores[column] = math.nan
        if not math.isfinite(scores[column]):
            raise DialocError(f"{table.where(row)}: the score {text!r} is not a number.")
    return scores
