"""The varieties that dialoc knows by name, and their groups."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from dialoc import files
from dialoc.errors import DialocError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Variety:
    code: str
    name: str
    codes: Mapping[str, str] = field(default_factory=dict)  # by source
    place: str = ""

    @property
    def in_prompts(self) -> str:
        return self.place or self.name


@dataclass(frozen=True)
class Group:
    dominant: str
    others: list[str]
    source: str
    pivot: str | None = None
    prompt: str = "translate"


def _tables() -> tuple[dict[str, Variety], dict[str, Group]]:
    return _read(os.environ.get("DIALOC_VARIETIES"))


@cache
def _read(extra: str | None) -> tuple[dict[str, Variety], dict[str, Group]]:
    varieties: dict[str, Variety] = {}
    groups: dict[str, Group] = {}
    for path in [Path(__file__).with_suffix(".toml"), *([Path(extra)] if extra else [])]:
        try:
            data: dict[str, Any] = tomllib.loads(files.read_text(path))
            files.check_format(path, data.get("format_version", 1), FORMAT_VERSION)
            for code, entry in data.get("varieties", {}).items():
                name, place = entry.pop("name"), entry.pop("place", "")
                varieties[code] = Variety(code, name, entry, place)
            groups |= {name: Group(**entry) for name, entry in data.get("groups", {}).items()}
        except (tomllib.TOMLDecodeError, KeyError, TypeError, AttributeError) as error:
            raise DialocError(
                f"{path}: {error!r}. A variety needs `name`; a group needs `dominant`, `others` and `source`."
            ) from None
    return varieties, groups


def groups() -> dict[str, Group]:
    """The variety groups by name, with those of the file in `DIALOC_VARIETIES`."""
    return _tables()[1]


def known_codes(source: str) -> list[str]:
    return [variety.codes[source] for variety in _tables()[0].values() if source in variety.codes]


def variety(code: str, source: str | None = None) -> Variety:
    """By its code in `source`, its own code, its name or place, or a code elsewhere. An unknown one is its own name.

    The source comes first because sources disagree: `por` is European Portuguese in NTREX alone.
    """
    known = _tables()[0].values()
    matches = [each for each in known if source and each.codes.get(source) == code]
    matches += [each for each in known if code.casefold() in map(str.casefold, (each.code, each.name, each.in_prompts))]
    matches += [each for each in known if source is None and code in each.codes.values()]
    return matches[0] if matches else Variety(code, code)


def source_code(code: str, source: str) -> str:
    return variety(code, source).codes.get(source, code)


def members(group: Group, source: str) -> list[str]:
    """The group's varieties that `source` has, the dominant one first and any pivot last."""
    codes = [group.dominant, *group.others, *([group.pivot] if group.pivot else [])]
    return [code for code in codes if source in variety(code).codes or not variety(code).codes]


def side_names(lang_a: str, lang_b: str) -> tuple[str, str]:
    """What a sentence calls a contrast's sides: their varieties' names, if those tell them apart."""
    if not (lang_a and lang_b) or variety(lang_a).name == variety(lang_b).name:
        return "side a", "side b"
    return variety(lang_a).name, variety(lang_b).name
