"""The look that all figures share, and saving them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import cycle
from typing import Any

import matplotlib
import pandas as pd
from matplotlib import rcsetup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, LogLocator, MaxNLocator, NullFormatter

from dialoc import files
from dialoc.results import fonts, narrow
from dialoc.results.runs import Run
from dialoc.results.sides import retitled, titles_in

# Mostly Okabe and Ito's colours, which colour-blind readers can tell apart.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#8C510A", "#999999")
MARKERS = dict(zip(PALETTE, "os^DvPX*", strict=True))  # so that the colours can be told apart in grey
DASHES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (9, 3)))
GREY = "#666666"
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a `$` in a user's name is a dollar sign
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.prop_cycle": rcsetup.cycler(color=PALETTE),
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#E8E8E8",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.linewidth": 1.6,
    "pdf.fonttype": 42,
    "savefig.dpi": 170,
}


_titles: ContextVar[Mapping[str, str]] = ContextVar("titles")  # of the figure that is being drawn


def retitle(axes: Axes, titles: Mapping[str, str]) -> None:
    """Puts the varieties' names where a contrast's own name stands: in the title, the legend and the rows' labels."""
    legend = axes.get_legend()
    for text in [axes.title, *(legend.get_texts() if legend else [])]:
        text.set_text(retitled(text.get_text(), titles))
    for artist in axes.get_legend_handles_labels()[0]:
        artist.set_label(retitled(str(artist.get_label()), titles))
    if isinstance(axes.yaxis.get_major_locator(), FixedLocator):
        rows = [label.get_text() for label in axes.get_yticklabels()]
        if any(row in titles and " → " in row for row in rows):
            axes.set_yticklabels([retitled(row, titles).replace(" → ", "\n→ ") for row in rows])


def colours(names: Iterable[Any]) -> dict[Any, Any]:
    distinct = list(dict.fromkeys(names))
    if len(distinct) > len(PALETTE):
        shades = matplotlib.colormaps["turbo"].resampled(len(distinct))
        return {name: shades(index) for index, name in enumerate(distinct)}
    return dict(zip(distinct, PALETTE, strict=False))


def dashes(names: Iterable[Any]) -> dict[Any, Any]:
    return dict(zip(dict.fromkeys(names), cycle(DASHES), strict=False))


@contextmanager
def figure(
    run: Run, name: str, title: str, rows: int = 1, columns: int = 1, *, rigid: bool = False, **options: Any
) -> Iterator[Any]:
    """Yields a [row, column] grid of axes, and saves it in the run folder as PNG and PDF.

    A `rigid` figure needs its width, and so has no version for a phone.
    """
    is_narrow = isinstance(run, narrow.Sketch)
    with matplotlib.rc_context(STYLE):
        size = options.pop("size", (max(6.0, 3.7 * columns), 2.9 * rows + 0.9))
        canvas = Figure(figsize=size, layout="constrained")
        heading = canvas.suptitle(title, fontweight="bold", wrap=True)
        _titles.set(titles_in(run))
        if is_narrow:
            grid = narrow.stacked_axes(canvas, rows, columns, **options)
        else:
            grid = canvas.subplots(rows, columns, squeeze=False, **options)
        yield grid
        if is_narrow and rigid:
            return
        for axes in canvas.axes:
            retitle(axes, _titles.get())
        if is_narrow:
            narrow.fit(canvas, grid, heading)
        fonts.cover(canvas)
        for suffix in ["png"] if is_narrow else ["png", "pdf"]:
            with files.atomic(run.claim(f"{name}.{suffix}")) as temporary:
                canvas.savefig(temporary, format=suffix)
            canvas.set_layout_engine("none")  # the second format keeps the layout of the first


def curve(axes: Axes, rows: pd.DataFrame, x: str, y: str, *, band: bool = True, **style: Any) -> Any:
    """A line, with the interval in `low` and `high` shaded where the table has one. Returns its colour."""
    (line,) = axes.plot(rows[x], rows[y], **style)
    if "marker" not in style and (marker := MARKERS.get(str(line.get_color()))):
        is_control = line.get_linestyle() == ":" or line.get_linewidth() < 1
        line.set(marker=marker, markersize=4, fillstyle="none" if is_control else "full", markeredgewidth=0.7)
        line.set_markevery(style.get("markevery", max(1, len(rows) // 6)))
    if band and "low" in rows:
        axes.fill_between(rows[x], rows["low"], rows["high"], color=line.get_color(), alpha=0.14, linewidth=0)
    if pd.api.types.is_integer_dtype(rows[x]):
        axes.xaxis.set_major_locator(MaxNLocator(nbins=7, integer=True))
    return line.get_color()


def layer_and_depth_axes(axes: Axes, n_layers: int) -> None:
    """Layers below and relative depth above, so that panels of models of unlike depth line up."""
    last = max(n_layers - 1, 1)
    axes.set_xlim(0, last)
    depth = axes.secondary_xaxis("top", functions=(lambda layer: layer / last, lambda share: share * last))  # type: ignore[operator]
    depth.set_xticks([0, 0.25, 0.5, 0.75, 1], ["0", "25%", "50% deep", "75%", "100%"])


def plain_log_ticks(axis: Axis) -> None:
    """Matplotlib writes a log axis's labels as maths, which these figures do not parse."""
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def legend(axes: Axes, colour_of: dict[Any, Any], dash_of: dict[Any, Any] | None = None) -> None:
    """One legend under the whole figure: what each colour means, and each dash pattern."""
    handles = [
        Line2D([], [], color=colour, marker=MARKERS.get(colour, ""), markersize=4) for colour in colour_of.values()
    ]
    handles += [Line2D([], [], color=GREY, linestyle=dash) for dash in (dash_of or {}).values()]
    labels = [retitled(str(name), _titles.get()) for name in [*colour_of, *(dash_of or {})]]
    canvas: Any = axes.figure
    fitting = max(1, int(canvas.get_figwidth() / (0.6 + 0.062 * max(map(len, labels)))))
    canvas.legend(handles, labels, loc="outside lower center", ncols=min(len(labels), fitting))


@contextmanager
def panels(
    run: Run, name: str, title: str, count: int, *, height: float = 2.9, columns: int = 0, **options: Any
) -> Iterator[list[Axes]]:
    """`figure` with `count` panels. By default there are three to a row, or four in a square."""
    columns = 1 if isinstance(run, narrow.Sketch) else columns or (2 if count == 4 else min(count, 3))
    rows = math.ceil(count / columns)
    options.setdefault("size", (max(6.0, 3.8 * columns), height * rows + 0.9))
    with figure(run, name, title, rows, columns, **options) as grid:
        for spare in grid.flat[count:]:
            spare.set_visible(False)
        yield list(grid.flat[:count])


def facets(
    run: Run, name: str, title: str, table: pd.DataFrame, by: Any = "contrast", key: Sequence[Any] = (), **options: Any
) -> Iterator[tuple[Axes, Any, pd.DataFrame]]:
    """`panels` for a loop: each group of rows with its labels, which are its panel's title. No rows give no figure.

    `key` has the colours and dashes of a `legend`.
    """
    groups = table.groupby(by, sort=False)
    if not groups.ngroups:
        return
    with panels(run, name, title, groups.ngroups, **options) as every:
        for axes, (labels, rows) in zip(every, groups, strict=True):
            axes.set_title(labels if isinstance(labels, str) else ": ".join(map(str, labels)))
            yield axes, labels, rows
        if key:
            legend(every[0], *key)


def no_effect(axes: Axes, at: float = 0, label: str | None = None) -> None:
    """A dotted upright line, at the value that means no effect."""
    axes.axvline(at, color="black", linestyle=":", linewidth=1, label=label)


def dots(axes: Axes, rows: pd.DataFrame, column: str, places: Any, marker: str = "o", **style: Any) -> None:
    """Values with their intervals, each at its height."""
    prefix = f"{column}_" if f"{column}_low" in rows else ""
    (drawn,) = axes.plot(rows[column], places, linestyle="", marker=marker, **style)
    axes.hlines(places, rows[f"{prefix}low"], rows[f"{prefix}high"], color=drawn.get_color())


def heat_map(axes: Axes, rows: pd.DataFrame, x: str, y: str, value: str, label: str) -> None:
    """Whole-number `x` and `y`, on a scale that is white at 0."""
    grid = rows.pivot(index=y, columns=x, values=value)
    grid = grid.reindex(range(grid.index.min(), grid.index.max() + 1))
    reach = float(grid.abs().max(axis=None)) or 1.0
    image = axes.pcolormesh(grid.columns, grid.index, grid, cmap="RdBu", vmin=-reach, vmax=reach)
    axes.figure.colorbar(image, ax=axes, label=label)
    axes.set(xlabel=x.capitalize(), ylabel=y.capitalize())
    axes.grid(False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))


def by_layer_and_depth(
    out: Run,
    table: pd.DataFrame,
    value: str,
    title: str,
    label: str,
    finish: Callable[[Axes], None] | None = None,
    control: str = "",
) -> None:
    """The figure of a comparison: a colour for each model, and a dash pattern for each contrast.

    The column `control` is drawn in thin lines, where the table has it.
    """
    colour, dash = colours(table["model"]), dashes(table["contrast"])
    title += f"\nThin lines: the {control} control" if control in table else ""
    with figure(out, "comparison", title, 1, 2, sharey=True, size=(9, 4)) as (both,):
        for axes, x, name in zip(both, ("layer", "depth"), ("Layer", "Relative depth"), strict=True):
            for (model, contrast), rows in table.groupby(["model", "contrast"], sort=False):
                style = {"color": colour[model], "linestyle": dash[contrast]}
                curve(axes, rows, x, value, **style)
                if control in rows:
                    curve(axes, rows, x, control, band=False, linewidth=0.6, **style)
            axes.set_xlabel(name)
            if finish:
                finish(axes)
        both[0].set_ylabel(label)
        if colour:
            legend(both[0], colour, dash)
