"""One table for a paper: varieties down, and models across."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from dialoc.report.parts import Part
from dialoc.report.tables import Table
from dialoc.results import Estimate, cells, compare

NAME = "main-results"
LEGEND = (
    "Each value has its 95% interval in parentheses, and its control in brackets. *: found. †: untested. Results share "
    "a row only if they have the same pairs and settings."
)
_MARKS = {"found": "*", "not found": "", "untested": "†"}
_ROW = ["varieties", "measure"]
_VALUES = ["value", "low", "high", "control", "outcome", "note"]


def _records(part: Part) -> Iterator[tuple[Any, ...]]:
    for claim, told in part.results:
        if measure := claim.measure_in(told):
            finding, data = told.finding, part.run.datasets
            digests = [data[name]["sha256"] for name in ([finding.contrast] if finding.contrast in data else data)]
            model = part.run.model_name, part.run.record["model"]["id"], part.run.path.name
            row = (
                told.sides.title,
                ", ".join([measure.name, *part.manner]),
                repr([compare.conditions(part.run), digests]),
            )
            yield *model, *row, *told.estimate, finding.control_value, finding.outcome, measure.note, measure.spec


def tidy(parts: Sequence[Part]) -> pd.DataFrame:
    """Results share a row only if nothing but the model differs. Any others are numbered as set-ups."""
    records = [record for part in parts for record in _records(part)]
    table = pd.DataFrame(records, columns=["model", "id", "folder", *_ROW, "conditions", *_VALUES, "spec"])
    is_ambiguous = table.groupby("model")["id"].transform("nunique") > 1
    table["model"] = table["model"].mask(is_ambiguous, table["id"])
    table = table.drop_duplicates(table.columns.drop("folder"))
    repeat = table.groupby(["model", *_ROW, "conditions"]).cumcount().astype(str)
    setups = (table["conditions"] + repeat).groupby([table[column] for column in _ROW])
    number = setups.transform(lambda ways: pd.factorize(ways)[0] + 1).astype(str)
    is_numbered = setups.transform("nunique") > 1
    table["measure"] = table["measure"].mask(is_numbered, table["measure"] + ", set-up " + number)
    table["note"] = table["note"].mask(is_numbered, (table["note"] + "; run " + table["folder"]).str.removeprefix("; "))
    order = {title: place for place, title in enumerate(table["varieties"].unique())}
    return table.sort_values("varieties", key=lambda titles: titles.map(order), kind="stable")


def _cell(row: Any) -> str:
    estimate, spec = Estimate(row.value, row.low, row.high), row.spec
    if pd.isna(row.value):
        return _MARKS[row.outcome] or "none found"
    control = f" [{Estimate(row.control):{spec}}]" if pd.notna(row.control) else ""
    return f"{estimate:{spec}}{_MARKS[row.outcome]}{control}" + f"; {row.note}" * bool(row.note)


def _across(table: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    wide = table[_ROW].drop_duplicates()
    for model, rows in table.groupby("model", sort=False):
        names = {column: f"{model}{'' if column == columns[0] else f', {column}'}" for column in columns}
        wide = wide.merge(rows[[*_ROW, *columns]].rename(columns=names), how="left", on=_ROW)
    return wide


def as_table(results: pd.DataFrame) -> Table:
    texts = results.assign(cell=[_cell(row) for row in results.itertuples()])
    return Table(NAME, "The main results", _across(texts, ["cell"]), len(_ROW))


def as_latex(results: pd.DataFrame) -> str:
    """A whole `table`, whose columns share the text's width. It needs the packages booktabs and tabularx."""
    frame = as_table(results).frame
    frame["varieties"] = frame["varieties"].mask(frame["varieties"].duplicated(), "")
    wrapping = r">{\raggedright\arraybackslash}X" * len(frame.columns)
    body = cells.latex(frame, rf"\begin{{tabularx}}{{\linewidth}}{{{wrapping}}}", r"\end{tabularx}")
    caption = rf"\caption{{Main results. {cells.as_latex(LEGEND)}}}"
    return f"\\begin{{table*}}\n\\small\n{body}{caption}\n\\end{{table*}}\n"


def as_csv(results: pd.DataFrame) -> str:
    """With each number in a column of its own."""
    return cells.as_csv(_across(results, _VALUES))
