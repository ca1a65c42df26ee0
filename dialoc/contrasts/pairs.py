"""Sentence pairs, and the contrast file that holds them."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, overload

from dialoc import files
from dialoc.contrasts.provenance import extended, save_with_record
from dialoc.contrasts.readers.names import column_key
from dialoc.errors import DialocError, check_positive

_ENCODE = json.JSONEncoder(ensure_ascii=False, default=str).encode
SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|ERROR)!)")
_FIELDS = ("id", "lang_a", "lang_b", "text_a", "text_b", "source", "document")


@dataclass(frozen=True, slots=True)
class Pair:
    text_a: str
    text_b: str
    id: str = ""
    lang_a: str = ""
    lang_b: str = ""
    source: str = ""
    document: str = ""  # pairs of one document stay on one side of a split
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False)  # its file's other filled cells

    @property
    def defect(self) -> str | None:
        """Why no analysis can use this pair."""
        a, b = (unicodedata.normalize("NFC", text.strip()) for text in (self.text_a, self.text_b))
        if not (a and b):
            return "empty on a side"
        if SPREADSHEET_ERROR.fullmatch(a) or SPREADSHEET_ERROR.fullmatch(b):
            return "with a spreadsheet's error on a side"
        return "identical on both sides" if a == b else None

    def swapped(self) -> "Pair":
        """Columns that come in twos, such as answer_a and answer_b, follow their side."""
        columns = dict(self.columns)
        for stem in {name.removesuffix("_a") for name in columns if name.endswith("_a")}:
            if f"{stem}_b" in columns:
                columns[f"{stem}_a"], columns[f"{stem}_b"] = columns[f"{stem}_b"], columns[f"{stem}_a"]
        return Pair(self.text_b, self.text_a, self.id, self.lang_b, self.lang_a, self.source, self.document, columns)


def as_pair(texts: Any) -> Pair:
    if isinstance(texts, Pair):
        return texts
    sides = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str | Mapping | Set) else []
    if len(sides) != 2 or not all(isinstance(side, str) for side in sides):
        raise DialocError(f"A pair is two strings, such as ('Jeg vet', 'Eg veit'), and not {texts!r:.60}.")
    return Pair(*sides)


def _json_line(pair: Pair) -> str:
    line = _ENCODE({name: value for name in _FIELDS if (value := getattr(pair, name)) or name.startswith("text")})
    if not pair.columns:
        return line
    # Half of a cut emoji cannot be written as UTF-8. In a text that is an error, but other columns may escape it.
    others = _ENCODE(dict(pair.columns)).encode(errors="backslashreplace").decode()
    return f"{line[:-1]}, {others[1:]}"


def drawn(ids: Sequence[str], count: int, seed: int) -> list[int]:
    """The places of that many ids. A seeded hash picks them, so that their order does not matter."""
    return sorted(range(len(ids)), key=lambda place: files.digest([seed, ids[place]]))[:count]


def check_output(path: Path) -> None:
    if path.suffix.lower() != ".jsonl":
        raise DialocError(f"{path}: a contrast is saved as JSON Lines, so its name must end in .jsonl.")


@dataclass(frozen=True, repr=False)
class Contrast(Sequence[Pair]):
    """Named pairs of sentences that differ along one dimension. A slice is a `Contrast` too.

    Pairs without an id are numbered from 0.
    """

    name: str
    pairs: Sequence[Pair]
    provenance: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.pairs, str | Path):
            raise DialocError(f"Expected pairs, and got the name {str(self.pairs)!r}. Open it with load_contrast.")
        given = map(as_pair, self.pairs)
        pairs = tuple(pair if pair.id else replace(pair, id=str(number)) for number, pair in enumerate(given))
        object.__setattr__(self, "pairs", pairs)
        for pair_id, count in Counter(pair.id for pair in pairs).most_common(1):
            if count > 1:
                raise DialocError(f"{self.name}: the id {pair_id!r} stands {count} times. Ids must be unique.")

    @overload
    def __getitem__(self, index: int) -> Pair: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Pair | Self:
        return self.with_pairs(self.pairs[index]) if isinstance(index, slice) else self.pairs[index]

    def __iter__(self) -> Iterator[Pair]:
        return iter(self.pairs)

    def __len__(self) -> int:
        return len(self.pairs)

    def __repr__(self) -> str:
        return f"<Contrast {self.name!r}: {len(self)} pairs>"

    @property
    def texts_a(self) -> list[str]:
        return [pair.text_a for pair in self]

    @property
    def texts_b(self) -> list[str]:
        return [pair.text_b for pair in self]

    def with_pairs(self, pairs: Iterable[Pair]) -> Self:
        return replace(self, pairs=tuple(pairs))

    def swapped(self) -> Self:
        """The same pairs with sides `a` and `b` exchanged."""
        return self.with_pairs(pair.swapped() for pair in self)

    def named(self, a: str, b: str) -> Self:
        """The same pairs, with these names for the two sides."""
        if not (a.strip() and b.strip()):
            raise DialocError("A side's name cannot be empty.")
        return self.with_pairs(replace(pair, lang_a=a, lang_b=b) for pair in self)

    def sample(self, count: int, *, seed: int = 0) -> Self:
        """That many usable pairs at random, or all if there are fewer, in their order.

        They are drawn by id, so contrasts with the same ids keep the same ones.
        """
        check_positive(sample=count)
        usable = [pair.id for pair in self if not pair.defect]
        kept = {usable[place] for place in drawn(usable, count, seed)}
        step = {"sample": count, "seed": seed}
        return replace(self, pairs=[p for p in self if p.id in kept], provenance=extended(self.provenance, step))

    def split(self, held_out: float = 0.25, *, seed: int = 0) -> tuple["Contrast", "Contrast"]:
        """Training pairs, and about this share of held-out ones. They share no sentence or document."""
        from dialoc.contrasts.holdout import hold_out  # it needs scipy, which is slow to import

        return hold_out([self], held_out, seed)[0]

    def digest(self) -> str:
        return files.digest([[pair.id, pair.text_a, pair.text_b, pair.document] for pair in self])

    def save(self, path: str | Path) -> None:
        """Writes JSON Lines, and the provenance beside it as `NAME.jsonl.meta.json`."""
        path = Path(path)
        check_output(path)
        others = {name for pair in self for name in pair.columns}
        if taken := [name for name in others if column_key(name) in map(column_key, _FIELDS)]:
            raise DialocError(f"{self.name}: the column {taken[0]!r} has the name of one of a pair's own fields.")
        save_with_record(path, map(_json_line, self), self.provenance)
