"""Figures of a route, and its view."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import regex
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dialoc.circuits.claims import names_of
from dialoc.circuits.route_claims import SPAN_NAMES, crossings, route_findings
from dialoc.circuits.view import halves_used, shifts_of
from dialoc.results import Estimate, Run, View, drawing
from dialoc.results.frames import rows_of
from dialoc.results.views import stacked, topics_beside, with_intervals

_RIGHT_TO_LEFT, _LEFT_TO_RIGHT = (
    regex.compile(r"[\p{Bidi_Class=R}\p{Bidi_Class=AL}]"),
    regex.compile(r"\p{Bidi_Class=L}"),
)
_WIDE = regex.compile(r"[\p{East_Asian_Width=W}\p{East_Asian_Width=F}]")
_SHADES, _ARROW = colormaps["Blues"], drawing.PALETTE[1]
_MOST_ARROWS, _LONGEST_TEXT, _MOST_NUMBERS = 4, 30, 16
_CAPTIONS = {"before": "before", "word": "differs", "rest": "the rest", "start": "what follows", "last": "last token"}
_METHOD_COLOURS = {"mean": drawing.PALETTE[0], "learned": drawing.PALETTE[1], "sae": drawing.PALETTE[2]}
_ASIDE = {"mean": -0.2, "sae": 0.2}  # so that no method hides another


def _shortened(text: str) -> str:
    text = text.replace("\n", "↵").strip()
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT // 2]}…{text[-_LONGEST_TEXT // 2 :]}"


def _columns(example: pd.DataFrame) -> pd.DataFrame:
    """One for each stretch of a span, with its text and its edges."""
    stretches = example.groupby((example["span"] != example["span"].shift()).cumsum())
    columns = stretches.agg({"span": "first", "text": "sum", "text_a": "sum"})
    columns[["text", "text_a"]] = columns[["text", "text_a"]].map(_shortened)
    widths = columns[["text", "text_a"]].map(lambda text: len(text) + len(_WIDE.findall(text))).max(axis=1).clip(6) + 2
    columns["is_widest"] = columns.index.isin(widths.groupby(columns["span"]).idxmax())
    return columns.assign(left=widths.cumsum() - widths, width=widths, middle=widths.cumsum() - widths / 2)


def _draw_arrows(axes: Axes, sources: pd.DataFrame, columns: pd.DataFrame) -> None:
    """A head reads the layer below its own, from the span that gives it most."""
    widest = columns[columns["is_widest"]].set_index("span")
    last, edge = widest.loc["last"], columns["width"].sum()
    leaders = sources[sources["span"].isin(widest.index)].groupby(["layer", "index"], sort=False)["recovered"].idxmax()
    for layer, heads in sources.loc[leaders[:_MOST_ARROWS]].groupby("layer"):
        for origin in (widest.loc[span] for span in heads["span"].unique()):
            tip = last.left + 0.2 * last.width, layer
            tail = tip[0] if origin.name == "last" else origin.middle + 0.3 * origin.width, max(layer - 1, -0.4)
            style = {"arrowstyle": "-|>", "color": _ARROW, "linewidth": 1.8, "shrinkA": 0, "shrinkB": 0}
            axes.annotate("", tip, tail, arrowprops=style)
            axes.plot(*tail, "o", color=_ARROW, markersize=5)
        label = "head" + "s" * (len(heads) > 1) + " " + ", ".join(names_of(heads))
        side = "right" if axes.xaxis_inverted() else "left"
        axes.text(edge + 0.5, layer, label, color=_ARROW, ha=side, va="center", fontweight="bold")


def draw_route(
    axes: Axes, spans: pd.DataFrame, sources: pd.DataFrame, example: pd.DataFrame, about: Mapping[str, Any]
) -> None:
    if spans.empty:
        axes.text(0.5, 0.5, "No clear effect to explain, so no route", ha="center", transform=axes.transAxes)
        return
    columns = _columns(example)
    text = "".join(example["text"][example["span"].isin(["word", "rest"])])  # the other spans may hold a template
    shares = spans.pivot(index="layer", columns="span", values="recovered")
    layers, edge = len(shares), columns["width"].sum()
    is_turned = len(_RIGHT_TO_LEFT.findall(text)) > len(_LEFT_TO_RIGHT.findall(text))
    axes.set(xlim=(0, edge)[:: -1 if is_turned else 1], ylim=(-0.5, layers - 0.5), ylabel="Layer", xticks=[])
    below: dict[str, Any] = {
        "xycoords": axes.get_xaxis_transform(),
        "textcoords": "offset points",
        "ha": "center",
        "va": "baseline",
    }
    captions = _CAPTIONS | ({"start": "next sentence"} if about["at"] == "cue" else {})
    for column in columns.itertuples():
        values = shares[column.span]
        shades = _SHADES(0.85 * values.clip(0, 1))
        axes.barh(shares.index, column.width, 1, column.left, color=shades, edgecolor="white", linewidth=0.8)
        # The stretches of a span are spliced together, so their share stands once.
        for layer, value in values[(values >= 0.05) & column.is_widest][:: 1 + (layers - 1) // _MOST_NUMBERS].items():
            ink = "white" if value > 0.55 else "black"
            axes.text(column.middle, layer, f"{Estimate(value):.0%}", ha="center", va="center", fontsize=7.5, color=ink)
        style: dict[str, Any] = {"fontweight": "bold", "color": drawing.PALETTE[0]} if column.span == "word" else {}
        axes.annotate(column.text, (column.middle, 0), (0, -14), fontsize=10, **below | style)
        axes.annotate(column.text_a, (column.middle, 0), (0, -29), fontsize=10, color=drawing.GREY, **below)
        axes.annotate(captions[column.span], (column.middle, 0), (0, -43), fontsize=7.5, style="italic", **below)
    if len(sources):
        _draw_arrows(axes, sources, columns)
    word_a, word_b = map(_shortened, about["choice"])
    ending: dict[str, Any] = {
        "xycoords": axes.get_xaxis_transform(),
        "textcoords": "offset points",
        "fontsize": 10,
        "va": "baseline",
    }
    ending["ha"] = "right" if is_turned else "left"
    axes.annotate(word_b, (edge + 0.5, 0), (0, -14), fontweight="bold", color=drawing.PALETTE[0], **ending)
    axes.annotate(word_a, (edge + 0.5, 0), (0, -29), color=drawing.GREY, **ending)
    ending["fontsize"] = 7.5
    axes.annotate("the next word?", (edge + 0.5, 0), (0, -43), style="italic", **ending)
    ending["ha"] = "left" if is_turned else "right"
    for name, colour, drop in zip(about["names"], (drawing.GREY, drawing.PALETTE[0]), (-29, -14), strict=True):
        axes.annotate(_shortened(name), (0, 0), (0, drop), color=colour, style="italic", **ending)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    if is_turned:
        axes.yaxis.set(ticks_position="right", label_position="right")
    axes.spines[:].set_visible(False)
    axes.grid(False)
    arrows = "\nArrows: attention heads (layer.number), which fetch it to the last token" * bool(len(sources))
    scale = ScalarMappable(Normalize(0, 1), LinearSegmentedColormap.from_list("", _SHADES(np.linspace(0, 0.85))))
    bar = axes.figure.colorbar(scale, ax=axes, location="top", shrink=0.4, aspect=40, format=PercentFormatter(1))
    bar.set_label("Shade: how much of the effect on the next word that part carries alone, over all pairs" + arrows)


def _draw_spans(axes: Axes, spans: pd.DataFrame, colour: Mapping[str, Any]) -> None:
    for span, rows in spans.groupby("span", sort=False):
        drawing.curve(axes, rows, "layer", "recovered", color=colour[span])
        drawing.curve(axes, rows, "layer", "null", band=False, color=colour[span], linestyle=":")
    axes.set(xlabel="Layer", ylabel="Share of the effect, with 95% interval")


def _draw_directions(axes: Axes, rows: pd.DataFrame) -> None:
    for method, of_method in rows.groupby("method", sort=False):
        style: dict[str, Any] = {"color": _METHOD_COLOURS.get(method, drawing.GREY), "markevery": 1}
        aside = of_method.assign(rank=of_method["rank"] + _ASIDE.get(method, 0))
        drawing.curve(axes, aside, "rank", "recovered", band=False, **style)
        drawing.curve(axes, aside, "rank", "removed", band=False, linestyle="--", marker="x", **style)
        axes.vlines(aside["rank"], aside["low"], aside["high"], color=style["color"])
    axes.set(xticks=rows["rank"].unique(), xlabel="Number of directions", ylabel="Share of the effect, held out")


def _by_span(run: Run, name: str, title: str, spans: pd.DataFrame, by: list[str]) -> None:
    colour = drawing.colours(SPAN_NAMES)
    key = {SPAN_NAMES[span]: tint for span, tint in colour.items()}, {"control: from typing errors": ":"}
    for axes, _, rows in drawing.facets(run, name, title, spans, by, key, height=3.6, sharey=True):
        _draw_spans(axes, rows, colour)


def draw(run: Run) -> None:
    spans, directions = run.table("spans"), run.table("directions")
    title, size = f"From the word to the choice in {run.model_name}", (9, 0.4 + 5.4 * spans["contrast"].nunique())
    for axes, name, rows in drawing.facets(run, "route", title, spans, columns=1, rigid=True, size=size):
        sources, example = (rows_of(run.table(table), name) for table in ("sources", "example"))
        draw_route(axes, rows, sources, example, run.record["routes"][name])
    _by_span(run, "spans", f"Where the effect is in {run.model_name}", spans, ["contrast"])
    title, by = f"How much a few directions carry in {run.model_name}", ["contrast", "span", "layer"]
    colour = {name: tint for name, tint in _METHOD_COLOURS.items() if name in set(directions["method"])}
    key = colour | {"control: random": drawing.GREY}, {"exchanged": "-", "removed": "--"}
    for axes, place, rows in drawing.facets(run, "directions", title, directions, by, key, height=3.2, sharey=True):
        name, span, layer = place
        _draw_directions(axes, rows)
        axes.set_title(f"{name}: \n{SPAN_NAMES[span]}, layer {layer}")


def summary(run: Run) -> pd.DataFrame:
    """Each method at its chosen rank, and at rank 1; or if there are none, the shifts."""
    if (rows := run.table("directions")).empty:
        return shifts_of(run)
    rows = rows[rows["chosen"] | (rows["rank"] == 1)]
    shown = {"exchanging recovers": "recovered", "removing takes away": "removed"}
    table = rows[["contrast", "span", "layer", "method", "rank"]]
    return table.assign(**{heading: with_intervals(rows, column) for heading, column in shown.items()})


def compare(runs: Mapping[str, Run], out: Run) -> None:
    traced = {label: run for label, run in runs.items() if len(run.table("spans"))}
    out.write_table("comparison", spans := stacked(traced or runs, "spans"))
    rows = []
    for (label, contrast), of_contrast in spans.groupby(["model", "contrast"], sort=False):
        layers = [math.nan if layer is None else layer for layer in crossings(of_contrast)]
        rows.append((label, contrast, *layers, *np.divide(layers, max(of_contrast["layer"].max(), 1))))
    names = [
        "model",
        "contrast",
        "left the word by layer",
        "reached the last token by",
        "depth, left",
        "depth, reached",
    ]
    if rows:
        out.write_table("summary", pd.DataFrame(rows, columns=names).astype(dict.fromkeys(names[2:4], "Int64")))
        _by_span(out, "comparison", "Routes across models", spans, ["model", "contrast"])


VIEW = View(
    topic=topics_beside(__file__)["route"],
    findings=lambda run: route_findings(run.table, run.record["routes"]),
    draw=draw,
    summary=summary,
    compare=compare,
    variants={"at": "cue"},
    used=halves_used,
)
