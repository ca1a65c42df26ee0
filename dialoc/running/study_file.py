"""Reads and checks a study file. Its tables are the commands' own settings."""

import logging
import shlex
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_origin

from pydantic import TypeAdapter, ValidationError

from dialoc import files, upgrades
from dialoc.errors import DialocError, check_choice
from dialoc.registry import analyses
from dialoc.report.page import StudyFile
from dialoc.results.views import every_claim
from dialoc.running.builds import BUILDERS, Import

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
FILE = "study.toml"  # in the folder of a study that had no file
_OWN_KEYS = ("format_version", "title", "out", "build")
_SET_BY_THE_STUDY = ("out", "overwrite")


@dataclass(frozen=True)
class Entry:
    label: str
    experiment: str
    settings: Any
    after: str | None = None  # the label of the entry whose models it runs on
    names_contrast: bool = False  # or else, after another, it takes that one's held-out pairs
    needs: str | None = None  # a claim: it runs on the contrasts for which an earlier entry found it...
    unless: str | None = None  # ...or on those for which none did


@dataclass(frozen=True)
class Study:
    title: str
    out: Path
    builds: list[Any]  # the settings of `dialoc contrasts` commands
    entries: list[Entry]
    file: StudyFile | None = None
    # The rest is known only of a study without a file.
    audited: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # its whole contrasts, described
    efforts: Mapping[str, float] = field(default_factory=dict)  # by analysis, its relative time


def _normalised(table: Mapping[str, Any]) -> dict[str, Any]:
    """A key may be spelt as its flag is."""
    return {key.replace("-", "_"): value for key, value in table.items()}


def _tables(value: Any, place: str) -> list[dict[str, Any]]:
    tables = value if isinstance(value, list) else [value]
    if not all(isinstance(table, dict) for table in tables):
        raise DialocError(f"{place} must be a table: write [{place}] or [[{place}]] on a line of its own.")
    return [_normalised(table) for table in tables]


def _settings(kind: Any, table: Mapping[str, Any], place: str, barred: tuple[str, ...] = ()) -> Any:
    known = {setting.name: setting.type for setting in fields(kind) if setting.name not in barred}
    for key in table:
        check_choice(f"key in [{place}]", key, known)
    listed = {
        key: [value] if get_origin(known[key]) is tuple and not isinstance(value, list | tuple) else value
        for key, value in table.items()
    }
    try:
        return TypeAdapter(kind).validate_python(listed)
    except ValidationError as error:
        first = error.errors()[0]
        given = "" if first["type"] == "missing" else f", not {first['input']!r}"
        raise DialocError(f"[{place}] {first['loc'][0]}: {first['msg']}{given}.") from None
    except DialocError as error:
        raise DialocError(f"[{place}]: {error}") from None


def parse_study(data: dict[str, Any], path: Path, overrides: Mapping[str, Any]) -> Study:
    kinds = {name: analysis.settings for name, analysis in analyses().items()}
    keys = {name: {setting.name for setting in fields(kind)} - set(_SET_BY_THE_STUDY) for name, kind in kinds.items()}
    for key in data:
        check_choice("key", key, [*_OWN_KEYS, *kinds, *sorted(set().union(*keys.values()))])
    shared = {key: value for key, value in data.items() if key not in (*_OWN_KEYS, *kinds)}
    entries: list[Entry] = []
    taken = set[str]()
    for name in [key for key in data if key in kinds]:
        tables = _tables(data[name], name)
        for number, table in enumerate(tables, 1):
            label = name if len(tables) == 1 else f"{name} {number}"
            after = table.pop("after", None)
            trainers = [entry.label for entry in entries if analyses()[entry.experiment].products]
            if after is not None and after not in trainers:
                choices = f"such as {trainers[0]!r}" if trainers else "and there is none"
                raise DialocError(f"[{label}] after = {after!r} must name a [decoupling] table above it, {choices}.")
            if after and "model" in table:
                raise DialocError(f"[{label}] takes its models from {after}. Leave out `model`, or `after`.")
            conditions = {key: str(table.pop(key)) for key in ("needs", "unless") if key in table}
            for claim in conditions.values():
                check_choice(f"claim in [{label}]", claim, every_claim())
            if len(conditions) > 1 or (conditions and (after or "contrast" not in keys[name])):
                raise DialocError(f"[{label}] takes one of `after`, `needs` and `unless`; the last two with contrasts.")
            if conditions and not entries:
                raise DialocError(f"[{label}] depends on a claim, so a table that tests it must stand above it.")
            if after and "contrast" not in keys[name] and "corpus" not in shared | table:
                raise DialocError(f"[{label}] takes only its models from {after}. Give it a `corpus`.")
            below, above = (
                {key: value for key, value in each.items() if key in keys[name]} for each in (shared, overrides)
            )
            if "contrast" in keys[name]:  # it takes a corpus only from its own table, and then no contrast
                passed_over = ["corpus", "varieties", "corpus_path", *["contrast"] * ("corpus" in table)]
                below = {key: value for key, value in below.items() if key not in passed_over}
            taken |= below.keys()
            settings = _settings(kinds[name], below | table | above, label, _SET_BY_THE_STUDY)
            entries.append(Entry(label, name, settings, after, "contrast" in table | above, **conditions))
    if not entries:
        raise DialocError(
            f"There is nothing to run. Add a table such as [patching]; the others are {', '.join(list(kinds)[1:])}."
        )
    if unused := [key for key in shared if key not in taken]:
        raise DialocError(f"No analysis in this study takes the key {unused[0]!r}.")
    builders, builds = {**BUILDERS, "import": Import}, []
    for name, value in _tables(data.get("build", {}), "build")[0].items():
        check_choice("kind of build", name, builders)
        builds += [
            _settings(builders[name], table, f"build.{name}", ("overwrite",))
            for table in _tables(value, f"build.{name}")
        ]
    return Study(
        str(data.get("title", path.stem)), Path(str(data.get("out", Path("runs", path.stem)))), builds, entries
    )


def read_study(path: Path, overrides: Mapping[str, Any]) -> Study:
    """Top-level keys are defaults for every analysis that has them; `overrides` come above the file."""
    try:
        data = _normalised(tomllib.loads(files.read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise DialocError(f"{path} is not valid TOML: {error}.") from None
    files.check_format(path, data.get("format_version", 1), FORMAT_VERSION)
    try:
        return parse_study(upgrades.study(data, path), path, overrides)
    except DialocError as error:
        raise DialocError(f"{path}: {error}") from None


def as_run(path: Path, *flags: str) -> StudyFile:
    return StudyFile(path, files.read_text(path), shlex.join(["dialoc", "study", str(path), *flags]))


def study_in(folder: Path) -> StudyFile | None:
    return as_run(folder / FILE) if (folder / FILE).is_file() else None
