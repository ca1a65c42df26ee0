"""A figure for a phone: the same panels, one above the other."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator

from dialoc.results.runs import Follower, Run

WIDTH = 4.0  # inches. In 343 pixels, 9 points are then 11 pixels high
_MARGIN, _LINE = 0.9, 0.17  # inches: for the title, and for one more line of text
_TITLE, _LABEL, _TICK = 38, 40, 18  # characters a line


class Sketch(Follower):
    """A finished run, whose figures are drawn again, narrow and into another folder."""

    def __init__(self, run: Run, folder: Path) -> None:
        super().__init__(run.path, dict(run.record))
        self._folder = folder

    def claim(self, name: str) -> Path:
        return self._folder / name


def stacked_axes(canvas: Figure, rows: int, columns: int, **options: Any) -> np.ndarray:
    """Indexed like the [row, column] grid that it stands for. Each column's panels stay together."""
    panel_height = (canvas.get_figheight() - _MARGIN) / rows
    canvas.set_size_inches(WIDTH, _MARGIN + panel_height * rows * columns)
    return canvas.subplots(rows * columns, 1, squeeze=False, **options).reshape(columns, rows).T


def _wrapped(text: str, width: int) -> str:
    return "\n".join(textwrap.fill(line, width, break_long_words=False) for line in text.splitlines())


def _wrap(text: Text, width: int) -> int:
    """Returns how many lines that added."""
    before = text.get_text()
    text.set(text=_wrapped(before, width), wrap=False)
    return text.get_text().count("\n") - before.count("\n")


def _entries(legend: Legend) -> tuple[list[Any], list[str]]:
    legend.remove()
    return legend.legend_handles, [_wrapped(text.get_text(), _LABEL) for text in legend.get_texts()]


def _lines(labels: list[str]) -> int:
    return sum(label.count("\n") + 1 for label in labels)


def _label_alone(grid: np.ndarray) -> None:
    """A panel that shared its neighbour's axis needs its own numbers and label."""
    for (row, column), axes in np.ndenumerate(grid):
        axes.tick_params(labelleft=True, labelbottom=True)
        if axes.get_shared_y_axes().joined(axes, grid[0, 0]):
            axes.set_ylabel(axes.get_ylabel() or grid[0, 0].get_ylabel())
        axes.set_ylabel(axes.get_ylabel() or grid[row, 0].get_ylabel())
        axes.set_xlabel(axes.get_xlabel() or grid[-1, column].get_xlabel() * (grid.shape[1] > 1))


def _fit_panel(axes: Axes) -> int:
    has_named_rows = isinstance(axes.yaxis.get_major_locator(), FixedLocator)
    if has_named_rows:
        axes.set_yticks(axes.get_yticks(), [_wrapped(label.get_text(), _TICK) for label in axes.get_yticklabels()])
    width = _TITLE - _TICK // 2 * has_named_rows
    lines = _wrap(axes.title, width - 4) + _wrap(axes.xaxis.label, width)
    _wrap(axes.yaxis.label, _LABEL)
    legend = axes.get_legend()
    if legend and legend.get_bbox_to_anchor() is not axes.bbox:  # it stands outside
        handles, labels = _entries(legend)
        axes.legend(handles, labels, loc="upper right", bbox_to_anchor=(1, -0.25))
        lines += _lines(labels)
    return lines


def fit(canvas: Figure, grid: np.ndarray, title: Text) -> None:
    """Breaks long lines, gives each legend one column, and makes room for both."""
    _label_alone(grid)
    lines = _wrap(title, _TITLE) + sum(_fit_panel(axes) for axes in grid.flat)
    for handles, labels in list(map(_entries, list(canvas.legends))):
        canvas.legend(handles, labels, loc="outside lower center")
        lines += _lines(labels)
    canvas.set_figheight(canvas.get_figheight() + _LINE * lines)
