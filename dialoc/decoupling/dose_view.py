"""The figure of a sweep: each dose against what it does on validation data."""

import pandas as pd
from matplotlib.axes import Axes

from dialoc.decoupling.claims import THRESHOLD
from dialoc.results import Run, drawing
from dialoc.results.frames import having

_RATIOS = {"penalty_ratio": ("all penalised tokens", "o"), "sentences_ratio": ("the sentences' own tokens", "s")}
_MARKERS = "osD^v<>p"


def _tick(dose: float, rows: pd.DataFrame) -> str:
    states = {"chosen": rows["chosen"].any(), "diverged": (rows["diverged"] != "").any()}
    return "\n".join([f"{dose:g}", *(state for state, holds in states.items() if holds)])


def _curves(axes: Axes, swept: pd.DataFrame, column: str, label: str | None = None, **style: object) -> None:
    for dash, (_, rows) in zip(
        drawing.dashes(swept["family"]).values(), swept.groupby("family", sort=False), strict=True
    ):
        rows = rows.drop_duplicates("place").sort_values("place")
        axes.plot(rows["place"], rows[column], linestyle=dash, label=label, **style)  # type: ignore[arg-type]
        label = None


def _control(axes: Axes, values: pd.Series, colour: object = drawing.GREY) -> None:
    for value in values.dropna().unique():
        axes.axhline(value, color=colour, linestyle=":", linewidth=1.2)


def _legend_above(axes: Axes) -> None:
    low, high = axes.get_ylim()
    entries = len(axes.get_legend_handles_labels()[1])
    axes.set_ylim(low, high + 0.1 * entries * (high - low))
    if entries:
        axes.legend(loc="upper left")


def draw(run: Run) -> None:
    doses, names = having(run.table("doses"), _RATIOS), run.record["names"]
    doses = doses[doses["doses"].notna()]  # a control is listed only if it diverged
    doses["family"] = doses["system"].str.replace(r"-(share|lambda)[\d.]+(e[-+]\d+)?", "", regex=True)
    is_share = doses["penalty_share"].notna().any()
    doses["dose"] = doses["penalty_share" if is_share else "penalty_weight"]
    baseline, swept = doses[doses["arm"] == "baseline"], doses[doses["arm"] != "baseline"]
    swept = swept.assign(place=swept["dose"].rank(method="dense"))
    with drawing.panels(run, "doses", "What each dose does, on validation pairs and the first seed", 3) as panels:
        penalty, chrf, loss = panels
        for colour, (column, (label, marker)) in zip(drawing.PALETTE[2:], _RATIOS.items(), strict=False):
            _curves(penalty, swept, column, label, color=colour, marker=marker)
        _control(penalty, pd.Series([1.0]))
        penalty.axhspan(0, THRESHOLD, color=drawing.GREY, alpha=0.08, linewidth=0, label="low enough to act")
        penalty.set(ylabel="Projection, as a share of the baseline's", ylim=(0, None))
        _legend_above(penalty)
        routes = doses[doses["source"] != ""].groupby(["source", "target"], sort=False)
        for number, ((source, target), colour) in enumerate(drawing.colours(key for key, _ in routes).items()):
            in_route = (doses["source"] == source) & (doses["target"] == target)
            label, marker = f"{names[source]} → {names[target]}", _MARKERS[number % len(_MARKERS)]
            rows = swept[in_route[swept.index]]
            rows = rows.assign(place=rows["place"] + 0.2 * ((number + 0.5) / len(routes) - 0.5))  # side by side
            _curves(chrf, rows, "chrf", label, color=colour, marker=marker)
            chrf.vlines(rows["place"], rows["low"], rows["high"], color=colour, alpha=0.45)
            _control(chrf, baseline["chrf"][in_route], colour)
        chrf.set(ylabel="Translation quality (chrF++), 95% interval")
        if len(routes) <= len(_MARKERS):
            _legend_above(chrf)
        _curves(loss, swept, "validation_loss", color="black", marker="o")
        _control(loss, baseline["validation_loss"])
        loss.set(ylabel="Language-model loss (nats a token)")
        ticks = {place: _tick(rows["dose"].iloc[0], rows) for place, rows in swept.groupby("place")}
        for axes in panels:
            axes.set_xticks(list(ticks), list(ticks.values()))
            axes.set(xlabel="Penalty's share of the gradient" if is_share else "Lambda", xlim=(0.6, len(ticks) + 0.4))
        drawing.legend(loss, {}, drawing.dashes(swept["family"]) | {"baseline": ":"})
