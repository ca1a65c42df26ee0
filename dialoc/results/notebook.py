"""What every analysis's result can do: plot itself, give its findings, and show both in a notebook."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterable

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from dialoc.results import cells, drawing, fonts
from dialoc.results.findings import Finding, findings_table
from dialoc.results.frames import labelled
from dialoc.results.sides import Sides


class Result(ABC):
    def __init_subclass__(cls) -> None:
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]  # or `dataclass` would write one with every table

    def __repr__(self) -> str:
        name = getattr(self, "contrast", getattr(self, "data", ""))
        name = getattr(name, "name", name)
        return f"<{type(self).__name__}{f' {name!r}' if name else ''}: see to_frame(), findings() and plot()>"

    def by_contrast(self, name: str) -> pd.DataFrame:
        """The table of that attribute or method, as a run folder has it: with the column `contrast` first."""
        table = getattr(self, name)
        return labelled(table() if callable(table) else table, contrast=self.contrast)  # type: ignore[attr-defined]

    def to_frame(self) -> pd.DataFrame:
        """The result as one tidy table."""
        return self.by_contrast("table")

    @abstractmethod
    def _draw(self, axes: Axes) -> None: ...

    @abstractmethod
    def _findings(self) -> Iterable[Finding]: ...

    def _titles(self) -> dict[str, str]:
        """The varieties' names, for a result that has a `contrast` and its `languages`."""
        contrast = getattr(self, "contrast", "")
        name = getattr(contrast, "name", contrast)
        return {name: Sides.of(name, getattr(self, "languages", ())).title}

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws the result's main figure, and returns the axes. `ax.figure.savefig(path)` saves it.

        Args:
            ax: The axes to draw on. By default those of a new pyplot figure.
        """
        with matplotlib.rc_context(drawing.STYLE):
            if ax is None:
                from matplotlib import pyplot  # only now: it picks a backend

                ax = pyplot.subplots(layout="constrained")[1]
            self._draw(ax)
            drawing.retitle(ax, self._titles())
            if ax.get_legend_handles_labels()[0]:
                ax.legend()
        for text in ax.findobj(Text):  # ticks are made late, outside the style
            text.set_parse_math(False)
        fonts.cover(ax)
        return ax

    def findings(self) -> pd.DataFrame:
        """A row for each claim: its outcome, value, interval and control, and the sentence that says so."""
        return findings_table(self._findings())

    def _repr_html_(self) -> str:
        figure, png = Figure(figsize=(6, 3.8), layout="constrained"), io.BytesIO()
        with matplotlib.rc_context(drawing.STYLE):
            self.plot(figure.subplots())
            figure.savefig(png, format="png", dpi=100)
        return cells.notebook_html(self.findings()["sentence"], [png.getvalue()], self.to_frame())
