"""Tables as text, for the terminal, the report and LaTeX."""

import pandas as pd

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
        return f"{value:z.3g}" if abs(value) < 999 else f"{value:,.0f}"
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
