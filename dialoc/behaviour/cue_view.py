"""The figure of a rate after each kind of cue."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from dialoc.results import drawing


def cue_axes(axes: Axes, labels: Mapping[str, str], counted: str) -> None:
    axes.set_yticks(range(len(labels)), list(labels.values()))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlabel=counted, ylabel="The cue", xlim=(0, 1), ylim=(len(labels) - 0.5, -0.5))


def draw_by_cue(axes: Axes, rates: pd.DataFrame, labels: Mapping[str, str], counted: str) -> None:
    """`labels` has each cue's, from the top down."""
    for place, cue in enumerate(labels):
        colour = {"none": "black", "a": "black", "b": drawing.PALETTE[0]}.get(cue, drawing.GREY)
        drawing.dots(axes, rates[rates["cue"] == cue], "rate", [place], color=colour, clip_on=False)
    cue_axes(axes, labels, counted)
