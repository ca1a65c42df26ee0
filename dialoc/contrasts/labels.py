"""From a row's label to its right choice. The label is that choice's text, or its index."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from dialoc.contrasts.cells import cell, fields_of, no_column, plain, with_fields
from dialoc.contrasts.matching import as_number
from dialoc.contrasts.pairs import Contrast, Pair
from dialoc.contrasts.templates import filled_choice
from dialoc.errors import DialocError

BothAnswers = dict[str, tuple[str, str]]  # by pair id: side a's answer, and side b's
Reading = Literal["text", 0, 1]  # or else the number of the first choice


def in_columns(contrast: Contrast, first: str, second: str) -> BothAnswers:
    found = {pair.id: (plain(cell(pair, first)), plain(cell(pair, second))) for pair in contrast}
    return {pair_id: both for pair_id, both in found.items() if all(both)}


def labels_in(contrast: Contrast, column: str) -> BothAnswers:
    """From `column`, or else from `column_a` and `column_b`. A pair with an empty cell has none."""
    found = in_columns(contrast, f"{column}_a", f"{column}_b") | in_columns(contrast, column, column)
    if not found:
        raise no_column(contrast, f"answers in a column {column!r}")
    return {pair.id: found[pair.id] for pair in contrast if pair.id in found and not pair.defect}


def answer_column(contrast: Contrast) -> str | None:
    """The column that holds right answers, going by its name."""
    for name in ("answer", "label"):
        if in_columns(contrast, name, name) or in_columns(contrast, f"{name}_a", f"{name}_b"):
            return name
    return None


def options_of(choices: Sequence[str], fields: Mapping[str, str]) -> dict[str, str]:
    """By each choice as it was typed, its text in a row. A row may leave some empty."""
    return {choice: text for choice in choices if (text := filled_choice(choice, fields)).strip()}


def _meanings(label: str, choices: Sequence[str], options: Mapping[str, str]) -> dict[Reading, str]:
    number, found = as_number(label), dict[Reading, str]()
    same = [choice for choice, text in options.items() if plain(text) == label]
    alike = [
        choice
        for choice, text in options.items()
        if plain(text).casefold() == label.casefold() or (number and as_number(text) == number)
    ]
    if same or len(alike) == 1:
        found["text"] = (same or alike)[0]
    for base in (0, 1):
        by_index = {str(index): choice for index, choice in enumerate(choices, base)}
        if by_index.get(str(number)) in options:
            found[base] = by_index[str(number)]
    return found


def _each_label(
    contrast: Contrast, column: str, choices: Sequence[str]
) -> Iterator[tuple[Pair, str, dict[Reading, str]]]:
    labels = labels_in(contrast, column)
    for pair in with_fields(contrast, choices):
        for side, label in zip("ab", labels.get(pair.id, ()), strict=False):
            yield pair, label, _meanings(label, choices, options_of(choices, fields_of(pair, side)))


def best_readings(contrast: Contrast, column: str, choices: Sequence[str]) -> list[Reading]:
    """Those that fit most labels. If their text does, it is the only one; if it fits just some, it stays in doubt."""
    fits = Counter(reading for *_, meanings in _each_label(contrast, column, choices) for reading in meanings)
    most = max(fits.values(), default=0)
    if fits["text"] == most:
        return ["text"]
    return [reading for reading in fits if fits[reading] == most or reading == "text"]


def right_choices(contrast: Contrast, column: str, choices: Sequence[str], base: Reading | None) -> BothAnswers:
    """As they were typed."""
    reading, *others = best_readings(contrast, column, choices) if base is None else [base]
    if others:
        doubt = "are not all among the choices, and may be their numbers" if "text" in (reading, *others) else ""
        raise DialocError(
            f"In {contrast.name}, the labels in {column} {doubt or 'are the numbers of the choices'}. "
            "Say with --label-base whether those count from 0 or from 1."
        )
    found: dict[str, list[str]] = {}
    for pair, label, meanings in _each_label(contrast, column, choices):
        if reading not in meanings:
            counted = "" if reading == "text" else f", counted from {reading}"
            raise DialocError(
                f"In {contrast.name}, pair {pair.id} has the answer {label!r}, which is not one of the choices "
                f"{list(choices)}{counted}."
            )
        found.setdefault(pair.id, []).append(meanings[reading])
    return {pair_id: (a, b) for pair_id, (a, b) in found.items()}
