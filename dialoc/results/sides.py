"""What a reader is told that a contrast and its two sides are called."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dialoc.contrasts.pairs import Contrast
from dialoc.contrasts.varieties import variety
from dialoc.results.runs import Run

# Marks that would turn the text around them, and not only their own.
_NO_OVERRIDES = str.maketrans(dict.fromkeys("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069", ""))


def without_overrides(text: str) -> str:
    return text.translate(_NO_OVERRIDES)


class Sides(NamedTuple):
    a: str
    b: str
    title: str
    are_named: bool = True  # whether `a` and `b` alone say which contrast is meant

    @classmethod
    def of(cls, name: str, languages: Sequence[str] = ()) -> "Sides":
        if len(languages) != 2 or not all(languages):
            return cls("the first wording", "the second wording", without_overrides(name), are_named=False)
        a, b = (without_overrides(variety(code).name) for code in languages)
        if a == b:
            return cls(a, f"reworded {a}", f"{a} vs its rewording")
        return cls(a, b, f"{a} vs {b}")


def sides_by_name(languages: Mapping[str, Sequence[str]]) -> dict[str, Sides]:
    """Contrasts of the same two varieties are told apart by their own names."""
    found = {name: Sides.of(name, codes) for name, codes in languages.items()}
    uses = Counter(sides.title for sides in found.values())
    for name, sides in found.items():
        if uses[sides.title] > 1:
            found[name] = sides._replace(title=f"{sides.title} ({without_overrides(name)})", are_named=False)
    return found


def languages_of(data: object) -> tuple[str, ...]:
    """Of a contrast. A corpus has no two sides."""
    return (data[0].lang_a, data[0].lang_b) if isinstance(data, Contrast) and data else ()


def languages_in(run: Run) -> dict[str, Sequence[str]]:
    """By contrast. A comparison has no data of its own, and records those of its runs."""
    of_data = {name: about["languages"] for name, about in run.record.get("data", {}).items() if "languages" in about}
    return run.record.get("languages", of_data)


def sides_in(run: Run) -> dict[str, Sides]:
    return sides_by_name(languages_in(run))


def varieties_in(run: Run) -> dict[str, str]:
    """Of a run on a corpus: each column's variety."""
    described = [about.get("varieties", {}) for about in run.record.get("data", {}).values()]
    return run.record.get("varieties", {column: name for names in described for column, name in names.items()})


def titles_in(run: Run) -> dict[str, str]:
    """What stands in a figure or a sentence for each contrast's name, a corpus's columns, and a direction."""
    names = varieties_in(run) or (run.record["names"] if "dominant" in run.record else {})
    titles = {column: without_overrides(name) for column, name in names.items()}
    titles |= {f"{x} → {y}": f"{titles[x]} → {titles[y]}" for x in names for y in names}
    return titles | {name: sides.title for name, sides in sides_in(run).items()}


def retitled(text: str, titles: Mapping[str, str]) -> str:
    """A label that is a name, or begins or ends with one, with the title in its place."""
    if text in titles:
        return titles[text]
    for name in sorted(titles, key=len, reverse=True):
        if text.startswith((f"{name}: ", f"{name}, ", f"{name} (null")):
            return titles[name] + text[len(name) :]
        if text.endswith((f": {name}", f" of {name}")):
            return text[: -len(name)] + titles[name]
    return text
