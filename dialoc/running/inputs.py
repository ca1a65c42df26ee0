"""Reading and checking a command's data."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from dialoc.contrasts import Contrast, Corpus, audit, load_contrast
from dialoc.errors import DialocError

_AUDITED_ROWS = 1000


def read_contrasts(names: Sequence[str], limit: int | None) -> list[Contrast]:
    contrasts = [load_contrast(name)[:limit] for name in names]
    for name, count in Counter(contrast.name for contrast in contrasts).items():
        if count > 1:
            raise DialocError(f"{count} contrasts are named {name!r}. Rename a file: its stem is the name.")
    for contrast in contrasts:
        if all(pair.defect for pair in contrast):
            reasons = " or ".join(sorted({str(pair.defect) for pair in contrast}))
            raise DialocError(f"{contrast.name} has no usable pair: all {len(contrast)} are {reasons}.")
    return contrasts


def check_enough(contrasts: Sequence[Contrast], fewest: int, purpose: str) -> None:
    for contrast in contrasts:
        if (usable := sum(not pair.defect for pair in contrast)) < fewest:
            raise DialocError(f"{purpose} needs at least {fewest} pairs, and {contrast.name} has {usable}.")


def described(*datasets: Contrast | Corpus) -> dict[str, dict[str, Any]]:
    """What a run records of its data: its hash and provenance, and the audit of its first rows."""
    found = {}
    for data in datasets:
        found[data.name] = {"sha256": data.digest(), "rows": len(data), "provenance": dict(data.provenance)}
        if isinstance(data, Contrast):
            found[data.name]["languages"], contrasts = [data[0].lang_a, data[0].lang_b], [data]
        else:
            contrasts = [data.contrast(data.dominant, name) for name in data.columns if name != data.dominant]
        found[data.name]["audit"] = [line for each in contrasts for line in audit(each[:_AUDITED_ROWS]).findings()]
    return found
