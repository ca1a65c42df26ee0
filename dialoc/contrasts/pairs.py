"""Sentence pairs, and the contrast file that holds them."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, overload

from dialoc import files
from dialoc.contrasts.provenance import save_with_record
from dialoc.errors import DialocError


@dataclass(frozen=True, slots=True)
class Pair:
    text_a: str
    text_b: str
    id: str = ""
    lang_a: str = ""
    lang_b: str = ""
    source: str = ""
    document: str = ""  # pairs of one document stay on one side of a split

    @property
    def defect(self) -> str | None:
        """Why no analysis can use this pair."""
        if not (self.text_a.strip() and self.text_b.strip()):
            return "empty on a side"
        return "identical on both sides" if self.text_a.strip() == self.text_b.strip() else None


def as_pair(texts: Any) -> Pair:
    if isinstance(texts, Pair):
        return texts
    sides = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str | Mapping | Set) else []
    if len(sides) != 2 or not all(isinstance(side, str) for side in sides):
        raise DialocError(f"A pair is two strings, such as ('Jeg vet', 'Eg veit'), and not {texts!r:.60}.")
    return Pair(*sides)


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
        return self.with_pairs(
            replace(pair, text_a=pair.text_b, text_b=pair.text_a, lang_a=pair.lang_b, lang_b=pair.lang_a)
            for pair in self
        )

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
        encode = json.JSONEncoder(ensure_ascii=False).encode
        keys = ("id", "lang_a", "lang_b", "text_a", "text_b", "source", "document")
        rows = ({key: value for key in keys if (value := getattr(p, key)) or key.startswith("text")} for p in self)
        save_with_record(path, [encode(row) for row in rows], self.provenance)
