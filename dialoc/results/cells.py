"""Tables as text, for the terminal, notebooks, the report and LaTeX."""

import base64
import html
from collections.abc import Iterable

import pandas as pd

from dialoc.stats import formatted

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


def latex(frame: pd.DataFrame) -> str:
    """A `tabular` for the booktabs package."""
    head, *body = (
        " & ".join(str(cell).translate(_LATEX) for cell in row) + r" \\" for row in [list(frame), *text_rows(frame)]
    )
    columns = "".join("r" if numeric else "l" for numeric in numeric_columns(frame))
    return "\n".join(
        [
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            head,
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}",
            "",
        ]
    )


def notebook_html(sentences: Iterable[str], figures: Iterable[bytes], table: pd.DataFrame) -> str:
    """The classes keep a notebook from setting the text between two dollar signs as maths."""
    parts = [f"<p>{html.escape(sentence)}</p>" for sentence in sentences]
    parts += [f'<img src="data:image/png;base64,{base64.b64encode(png).decode()}">' for png in figures]
    parts.append(table.to_html(index=False, max_rows=10, show_dimensions="truncate"))
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
