"""Reading and checking a command's data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dialoc import contrasts
from dialoc.contrasts import Contrast
from dialoc.contrasts.pairs import drawn
from dialoc.contrasts.reading import STARTERS
from dialoc.errors import DialocError
from dialoc.models.naming import remembered_digest
from dialoc.pins import pinned
from dialoc.running.settings import ContrastSettings, CorpusSettings, First, Usable

if TYPE_CHECKING:
    from dialoc.contrasts import Corpus

_AUDITED_ROWS, WHOLE_FILE_ROWS = 1000, 5000
_EXAMPLES, _SHORT_TEXT = 10, 110  # characters
TAKEN = "taken"  # in the provenance of what a command has read: which of the rows it took, in words


def contrast_name(name_or_file: str) -> str:
    return name_or_file.lower() if name_or_file.lower() in STARTERS else Path(name_or_file).stem


def read_contrast(name: str) -> Contrast:
    return pinned(contrasts.load_contrast, name)


def read_corpus(settings: CorpusSettings) -> "Corpus":
    return pinned(contrasts.load_corpus, settings.corpus, settings.varieties, path=settings.corpus_path)


def rows_to_take(
    ids: Sequence[str], usable: Sequence[bool], limit: int | None, sample: int | None, seed: int
) -> tuple[list[int], str]:
    """The rows, and in words how they were chosen. No words stand for all rows."""
    is_default, total = isinstance(limit, Usable), f"{len(ids):,} pairs"
    pool = range(len(ids)) if is_default else range(len(ids))[:limit]
    candidates = [row for row in pool if usable[row]]
    count = sample or (limit if is_default else None)
    among = total if len(pool) == len(ids) else f"the first {len(pool):,} of {total}"
    if count and count < len(candidates) and (sample or not isinstance(limit, First)):
        rows = sorted(candidates[place] for place in drawn([ids[row] for row in candidates], count, seed))
        source = f" from the {len(candidates):,} usable" * (len(candidates) < len(pool))
        return rows, f"{count:,} of {among}, drawn at random{source}"
    if count and count < len(candidates):
        return list(pool[: candidates[count - 1] + 1]), f"the first {count:,} usable of {total}"
    if sample and 0 < len(candidates) < len(pool):  # if none is usable, the caller says why
        return candidates, f"the {len(candidates):,} usable of {among}"
    return list(pool), "" if len(pool) == len(ids) else among


def _taken(whole: Contrast, limit: int | None, sample: int | None, seed: int, longest: int | None) -> Contrast:
    short = [not longest or max(len(pair.text_a), len(pair.text_b)) <= longest for pair in whole]
    usable = [is_short and not pair.defect for is_short, pair in zip(short, whole, strict=True)]
    rows, how = rows_to_take([pair.id for pair in whole], usable, limit, sample, seed)
    if not any(short[row] for row in rows):
        raise DialocError(f"{whole.name} has no pair of at most {longest} characters. Raise --longest.")
    pairs = [whole[row] for row in rows if short[row]]
    if not all(short):
        how = how or f"{len(pairs):,} of {len(whole):,} pairs"
        how += f", passing over those with a sentence of more than {longest} characters"
    return replace(whole, pairs=pairs, provenance={**whole.provenance, TAKEN: how})


def rows_of(whole: "Corpus", settings: ContrastSettings) -> "Corpus":
    """The same rows for every two varieties."""
    rows, longest = list(zip(*whole.columns.values(), strict=True)), settings.longest
    fitting = [all(map(str.strip, row)) and (not longest or max(map(len, row)) <= longest) for row in rows]
    usable = [fits and len(set(row)) > 1 for fits, row in zip(fitting, rows, strict=True)]
    taken, how = rows_to_take(whole.ids, usable, settings.rows, settings.sample, settings.seed)
    if not (taken := [row for row in taken if usable[row]]):
        raise DialocError(f"{whole.name} has no row that is filled in every variety, and short enough.")
    if len(taken) < len(rows):
        how = how or f"the {len(taken):,} usable of {len(rows):,} pairs"
        how += f", passing over those with a sentence of more than {longest} characters" * bool(longest)
    return replace(whole.take(taken), provenance={**whole.provenance, TAKEN: how})


def contrasts_for(settings: ContrastSettings, names: Sequence[str] | None = None) -> list[Contrast]:
    return read_contrasts(names or settings.contrast, settings.rows, settings.sample, settings.seed, settings.longest)


def read_contrasts(
    names: Sequence[str], limit: int | None, sample: int | None = None, seed: int = 0, longest: int | None = None
) -> list[Contrast]:
    taken = [_taken(read_contrast(name), limit, sample, seed, longest) for name in names]
    for name, count in Counter(contrast.name for contrast in taken).items():
        if count > 1:
            raise DialocError(f"{count} contrasts are named {name!r}. Rename a file: its stem is the name.")
    for contrast in taken:
        if all(pair.defect for pair in contrast):
            reasons = " or ".join(sorted({str(pair.defect) for pair in contrast}))
            raise DialocError(f"{contrast.name} has no usable pair: all {len(contrast)} are {reasons}.")
    return taken


def sae_content(name: str) -> Any:
    """What stands for an SAE in a run's identity. One on the hub has to be fetched for that."""
    if Path(name).is_dir():
        parts = [path for path in Path(name).iterdir() if path.suffix in (".json", ".safetensors")]
        return {path.name: remembered_digest(path) for path in parts}
    from dialoc.activations.store import fingerprint
    from dialoc.sae import load

    return [name, fingerprint(load(name).state_dict()).hex()]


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
    about[TAKEN] = about["provenance"].pop(TAKEN, "")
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
