"""The figure and the tables of remedies."""

from collections.abc import Iterator, Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dialoc.results import Estimate, Finding, Run, View, drawing
from dialoc.results.frames import rows_of
from dialoc.results.sides import sides_in
from dialoc.results.views import stacked, topics_beside, with_intervals
from dialoc.steering.remedy_claims import MOST_BITS, UNCHANGED, marks_of, name_of, outcome, remedy_findings
from dialoc.steering.wishes import KINDS

_WIDEST_COST = 0.25
_COLOURS = drawing.colours([*KINDS[:-1], "all", "circuit", "other"])
_RESULTS = {True: "works", False: "not shown", None: "untested"}
_PROMPTS_SHOWN = 2


def draw_gains(axes: Axes, ladders: pd.DataFrame, tests: pd.DataFrame, variety: str) -> None:
    """Each remedy is a path from the unchanged model through its strengths."""
    unchanged = tests["rate"].iloc[0]
    for (kind, layers), rows in ladders.groupby(["remedy", "layers"], sort=False):
        colour, costs = _COLOURS[layers if kind == "lora" else kind], rows["bits_ratio"] - 1
        style, name = {"color": colour, "marker": drawing.MARKERS[colour]}, name_of(rows.iloc[0])
        axes.plot([0, *costs], [unchanged, *rows["rate"]], **style, markersize=3, linewidth=0.9, label=name)
        for row in rows[rows["chosen"].astype(bool)].itertuples():
            axes.vlines(row.bits_ratio - 1, row.low, row.high, color=colour, linewidth=1.6)
            axes.plot(row.bits_ratio - 1, row.rate, **style, markersize=9, zorder=3)
            axes.plot(row.bits_ratio - 1, row.control_rate, **style, markersize=7, fillstyle="none")
    axes.plot(0, unchanged, "k+", markersize=12, zorder=4, label="the model as it is")
    axes.plot([], [], "o", color=drawing.GREY, fillstyle="none", label="hollow: a remedy's control")
    left, right = axes.get_xlim()
    right = min(max(right, 1.5 * (MOST_BITS - 1)), _WIDEST_COST)
    axes.axvspan(MOST_BITS - 1, right, color="black", alpha=0.06, linewidth=0, label="too costly")
    axes.set(xlim=(left, right), ylim=(-0.03, 1.03), xlabel="Cost: the change in bits on text that both sides share")
    axes.set_ylabel(f"New words chosen in {variety}")
    axes.xaxis.set_major_locator(MaxNLocator(steps=[1, 2, 5, 10]))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))


def _draw_panels(out: Run, name: str, title: str, panels: Mapping[str, tuple[Run, str]]) -> None:
    with drawing.panels(out, name, title, len(panels), height=4.2) as every:
        for axes, (heading, (run, contrast)) in zip(every, panels.items(), strict=True):
            ladders, tests = (rows_of(rows, contrast) for rows in map(run.table, ("remedies", "tests")))
            draw_gains(axes, ladders, tests, sides_in(run)[contrast].b)
            axes.set_title(heading)
        entries = {label: line for axes in every for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        every[0].figure.legend(entries.values(), entries, loc="outside lower center", ncols=3)


def draw(run: Run) -> None:
    title = f"What each remedy gains and costs in {run.model_name}"
    _draw_panels(run, "remedies", title, {contrast: (run, contrast) for contrast in run.datasets})


def _result(row: pd.Series) -> str:
    if row.remedy == UNCHANGED:
        return ""
    return "left out" if row.left_out else "recommended" if row.recommended else _RESULTS[outcome(row)[0]]


def summary(run: Run) -> pd.DataFrame:
    tests = run.table("tests")
    table = tests[["contrast", "remedy", "layers", "strength"]].copy()
    table["at new words"] = with_intervals(tests, "rate", ".0%")
    for heading, column in {"control": "control", "after the first": "after_a"}.items():
        table[heading] = [f"{Estimate(rate):.0%}" if pd.notna(rate) else "" for rate in tests[f"{column}_rate"]]
    for heading, name in {"marks in replies": "reply", "new ones": "new_reply"}.items():
        table[heading] = [marks_of(row, name) if row.reply_marks > 0 else "" for _, row in tests.iterrows()]
    table["bits"] = tests["bits_ratio"]
    table.loc[tests["rate"].isna(), "at new words"] = ""
    table.loc[tests["remedy"] == UNCHANGED, ["strength", "control"]] = float("nan"), ""
    return table.assign(result=[_result(row) for _, row in tests.iterrows()])


def findings(run: Run) -> Iterator[Finding]:
    return remedy_findings(run.table, sides_in(run))


def samples(run: Run) -> pd.DataFrame:
    """The first ones, whether or not they hold a mark."""
    first = run.table("replies").groupby(["contrast", "remedy", "layers"]).head(_PROMPTS_SHOWN)
    return first[["contrast", "remedy", "layers", "prompt", "reply"]]


def compare(runs: Mapping[str, Run], out: Run) -> None:
    out.write_table("comparison", stacked(runs, "tests"))
    panels = {f"{model}: {contrast}": (run, contrast) for model, run in runs.items() for contrast in run.datasets}
    _draw_panels(out, "comparison", "What each remedy gains and costs in each model", panels)


VIEW = View(
    topic=topics_beside(__file__)["remedies"],
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    samples=samples,
)
