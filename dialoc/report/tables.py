"""A run's tables as a reader meets them: headings in words, and each interval beside its value."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile

import pandas as pd

from dialoc.report import PROSE
from dialoc.results import Estimate, Run, cells
from dialoc.results.sides import Sides, sides_in, titles_in

_LABELS, _HEADINGS, _CODES = PROSE["labels"], PROSE["headings"], PROSE["codes"]
_TITLED = ["contrast", "direction", "variety", "source", "target", "cue_variety", "choice_variety", "first", "second"]
_TITLED += ["fitted_on", "angle_to"]
_ALSO_NAMING = {"rank", "size", "threshold", "layer.index", "feature", "control", "angle_to", "fitted_on", "pair_id"}
_PERCENT = ", in %"
_MOST_ROWS, _MOST_COLUMNS, _MOST_REPEATED = 200, 8, 5
_UNNAMED = Sides("the first variety", "the second variety", "")
Cell = tuple[str, bool]  # its text, and whether it is a number


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    frame: pd.DataFrame
    naming: int = 1  # how many of the first columns name a row
    file: str = ""  # in the run's folder, with all of its rows and columns

    @property
    def latex(self) -> str:
        """Of the rows that the page shows."""
        return cells.latex(self.frame[:_MOST_ROWS])

    @property
    def note(self) -> str:
        is_cut = len(self.frame) > _MOST_ROWS
        cut = f"These are the first {_MOST_ROWS} of {len(self.frame):,} rows. " * is_cut
        return cut + f"The run's {self.file} has all of it." * bool(self.file)

    @property
    def blocks(self) -> list[list[list[Cell]]]:
        """Each is narrow enough to print, and has a row of headings first. All repeat the columns that name a row."""
        shown, names = self.frame[:_MOST_ROWS], list(map(str, self.frame))
        rows = [names, *cells.text_rows(shown)]
        is_number = cells.numeric_columns(shown)
        repeated = min(self.naming, _MOST_REPEATED)
        others, room = list(range(repeated, len(names))), _MOST_COLUMNS - repeated
        count = max(1, -(-len(others) // room))
        size = max(1, -(-len(others) // count))
        groups = [[*range(repeated), *others[start : start + size]] for start in range(0, max(len(others), 1), size)]
        return [[[(row[place], is_number[place]) for place in group] for row in rows] for group in groups]


def naming_columns(frame: pd.DataFrame) -> int:
    return max(1, len(list(takewhile(lambda name: name in _LABELS or name in _ALSO_NAMING, frame))))


def _bounds(frame: pd.DataFrame, column: str) -> list[str]:
    """Bare `low` and `high` follow the column that they bound."""
    if f"{column}_low" in frame:
        return [f"{column}_low", f"{column}_high"]
    following = list(frame)[list(frame).index(column) + 1 :][:2]
    return following if following == ["low", "high"] else []


def _as_text(frame: pd.DataFrame, column: str, heading: str) -> pd.Series:
    """A column of decimals, with as many in each row."""
    values = frame[[column, *_bounds(frame, column)]].astype(float) * (100 if heading.endswith(_PERCENT) else 1)
    largest = values.abs().max(axis=None)
    spec = ".0f" if heading.endswith(_PERCENT) else ".1f" if largest >= 20 else ".3f" if largest >= 0.02 else ".2g"
    estimates = [Estimate(*row) for row in values.itertuples(index=False)]
    return pd.Series([format(each, spec) if pd.notna(each.value) else "" for each in estimates], frame.index, dtype=str)


def chosen_columns(frame: pd.DataFrame, headings: Mapping[str, str]) -> pd.DataFrame:
    """Those that name a row, and those that have a heading, each with its interval."""
    shown = frame[[column for column in frame if column in _LABELS or column in headings]].copy()
    for column in shown:
        heading = headings.get(column, "")
        if heading and shown[column].dtype.kind == "f" and (_bounds(frame, column) or heading.endswith(_PERCENT)):
            shown[column] = _as_text(frame, column, heading)
    return shown


def in_words(frame: pd.DataFrame, run: Run, headings: Mapping[str, str]) -> pd.DataFrame:
    frame, titles, by_contrast = frame.copy(), titles_in(run) | run.record.get("variety_names", {}), sides_in(run)
    sides = [by_contrast.get(name, _UNNAMED) for name in frame.get("contrast", [""] * len(frame))]
    for column in frame:
        if frame[column].dtype.kind == "b":
            frame[column] = frame[column].map({True: "yes", False: "no"})
        elif column in _CODES:
            codes, rows = _CODES[column], zip(frame[column], sides, strict=True)
            frame[column] = [codes[cell].format(**named._asdict()) if cell in codes else cell for cell, named in rows]
        elif column in _TITLED:
            frame[column] = [titles.get(cell, cell) for cell in frame[column]]
    known = {**_LABELS, **_HEADINGS, **headings}
    return frame.rename(columns=lambda name: known.get(name, name if " " in name else name.replace("_", " ")))
