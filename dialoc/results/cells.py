"""Tables as text, for the terminal, notebooks, the report, CSV and LaTeX."""

import base64
import csv
import html
import re
from collections.abc import Iterable

import pandas as pd

from dialoc.stats import formatted

# A spreadsheet would run such a cell as a formula. One more apostrophe keeps it text, and can be undone.
FORMULA = r"'*[=+\-@\t\r]"
_AS_FORMULA = re.compile(f"^(?={FORMULA})")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}"}
    | {
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
        "\n": " ",
        "→": r"$\rightarrow$",
        "←": r"$\leftarrow$",
        "†": r"\dag{}",
    }
)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return formatted(value, "z.3g" if abs(value) < 999 else ",.0f")
    return str(value)


def text_rows(frame: pd.DataFrame) -> list[list[str]]:
    return [list(map(_cell, row)) for row in frame.astype(object).where(frame.notna(), "").itertuples(index=False)]


def numeric_columns(frame: pd.DataFrame) -> list[bool]:
    return [kind.kind in "iuf" for kind in frame.dtypes]


def as_csv(frame: pd.DataFrame) -> str:
    """In which a spreadsheet takes every text for text."""
    frame = frame.rename(columns=lambda name: _AS_FORMULA.sub("'", name))
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        frame[column] = frame[column].fillna("").astype(str).str.replace(_AS_FORMULA, "'", regex=True)
    content = frame.to_csv(index=False, lineterminator="\n")
    if "\r" in content:  # left without quotes, it would end the row in a spreadsheet
        content = frame.to_csv(index=False, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    return content


def as_latex(text: object) -> str:
    return str(text).translate(_LATEX)


def latex(frame: pd.DataFrame, begin: str = "", end: str = r"\end{tabular}") -> str:
    """For the booktabs package. By default a `tabular`."""
    head, *body = (" & ".join(map(as_latex, row)) + r" \\" for row in [list(frame), *text_rows(frame)])
    columns = "".join("r" if numeric else "l" for numeric in numeric_columns(frame))
    begin = begin or rf"\begin{{tabular}}{{{columns}}}"
    return "\n".join([begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", end, ""])


def notebook_html(sentences: Iterable[str], figures: Iterable[bytes], table: pd.DataFrame) -> str:
    """The classes keep a notebook from setting the text between two dollar signs as maths."""
    parts = [f"<p>{html.escape(sentence)}</p>" for sentence in sentences]
    parts += [f'<img src="data:image/png;base64,{base64.b64encode(png).decode()}">' for png in figures]
    parts.append(table.to_html(index=False, max_rows=10, show_dimensions="truncate"))
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
