"""Reading and checking a command's data."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dialoc import contrasts
from dialoc.contrasts import Contrast
from dialoc.contrasts.reading import STARTERS
from dialoc.errors import DialocError
from dialoc.running.settings import Usable

if TYPE_CHECKING:
    from dialoc.contrasts import Corpus

_AUDITED_ROWS, WHOLE_FILE_ROWS = 1000, 5000
_EXAMPLES, _SHORT_TEXT = 10, 110  # characters


def contrast_name(name_or_file: str) -> str:
    return name_or_file.lower() if name_or_file.lower() in STARTERS else Path(name_or_file).stem


def rows_to_take(limit: int | None, usable: Iterable[bool]) -> int | None:
    """A default limit reaches as far as that many usable rows. Any other counts all rows."""
    if not isinstance(limit, Usable):
        return limit
    ends = list(islice((row + 1 for row, is_usable in enumerate(usable) if is_usable), limit))
    return ends[-1] if len(ends) == limit else None


def _taken(contrast: Contrast, limit: int | None, sample: int | None, seed: int) -> Contrast:
    if sample is None:
        return contrast[: rows_to_take(limit, (not pair.defect for pair in contrast))]
    pool = contrast if isinstance(limit, Usable) else contrast[:limit]
    return pool.sample(sample, seed=seed) or pool  # if none is usable, the caller says why


def _short(contrast: Contrast, longest: int) -> Contrast:
    kept = [pair for pair in contrast if max(len(pair.text_a), len(pair.text_b)) <= longest]
    if not kept:
        raise DialocError(f"{contrast.name} has no pair of at most {longest} characters. Raise --longest.")
    return contrast.with_pairs(kept)


def read_contrasts(
    names: Sequence[str], limit: int | None, sample: int | None = None, seed: int = 0, longest: int | None = None
) -> list[Contrast]:
    loaded = [contrasts.load_contrast(name) for name in names]
    if longest:  # a limit that was asked for counts the file's own rows
        loaded = [_short(own if isinstance(limit, Usable) else own[:limit], longest) for own in loaded]
    taken = [_taken(own, limit, sample, seed) for own in loaded]
    for name, count in Counter(contrast.name for contrast in taken).items():
        if count > 1:
            raise DialocError(f"{count} contrasts are named {name!r}. Rename a file: its stem is the name.")
    for contrast in taken:
        if all(pair.defect for pair in contrast):
            reasons = " or ".join(sorted({str(pair.defect) for pair in contrast}))
            raise DialocError(f"{contrast.name} has no usable pair: all {len(contrast)} are {reasons}.")
    return taken


def check_enough(parts: Sequence[Contrast], fewest: int, purpose: str) -> None:
    for contrast in parts:
        if (usable := sum(not pair.defect for pair in contrast)) < fewest:
            raise DialocError(f"{purpose} needs at least {fewest} pairs, and {contrast.name} has {usable}.")


def _examples(contrast: Contrast) -> list[list[str]]:
    """Short pairs from all over the file. They are not picked by any result."""
    usable = [[pair.text_a, pair.text_b] for pair in contrast if not pair.defect]
    short = [texts for texts in usable if max(map(len, texts)) <= _SHORT_TEXT]
    pool = short if len(short) >= _EXAMPLES else sorted(usable, key=lambda texts: max(map(len, texts)))[:_EXAMPLES]
    return pool[:: max(1, len(pool) // _EXAMPLES)][:_EXAMPLES]


def described(data: "Contrast | Corpus", rows: int = _AUDITED_ROWS) -> dict[str, Any]:
    """What a run records of a data set: its hash and provenance, a few pairs, and the audit of its first rows."""
    about: dict[str, Any] = {"sha256": data.digest(), "rows": len(data), "provenance": dict(data.provenance)}
    if isinstance(data, Contrast):
        about["languages"] = [data[0].lang_a, data[0].lang_b]
        audited = [data[:rows]]
    else:
        audited = [data.contrast(data.dominant, name)[:rows] for name in data.columns if name != data.dominant]
        about["varieties"] = {column: data.variety(column).name for column in data.columns}
        about["example_languages"] = [audited[0][0].lang_a, audited[0][0].lang_b]
    from dialoc.contrasts.auditing import in_words  # it needs scipy, which is slow to import

    audits = [contrasts.audit(each) for each in audited]
    about |= {"audit": [line for audit in audits for line in audit.findings()], "examples": _examples(audited[0])}
    if len(audits) == 1:
        (audit,) = audits
        about["checks"] = {
            "rows": len(audited[0]),
            "usable": sum(not pair.defect for pair in audited[0]),
            "problems": Counter(in_words(problem, audit.names) for problem in audit.problems["problem"]),
            "overlap": audit.sizes["overlap"],
            "typography": bool(audit.typography["gives_away"].any()),
            "finds_misaligned": audit.finds_misaligned,
        }
    return about
