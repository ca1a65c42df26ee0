"""Figures and tables of replies and drift."""

from collections.abc import Iterator, Mapping
from functools import partial

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from dialoc.behaviour.group_view import draw_groups, findings_of_groups
from dialoc.behaviour.reply_claims import reply_findings
from dialoc.results import Estimate, Finding, Run, View, drawing
from dialoc.results.model_differences import by_intervals
from dialoc.results.sides import sides_in
from dialoc.results.views import stacked, topics_beside, with_intervals

_HEADINGS = {"none": "share of the second: no cue", "a": "after the first", "b": "after the second"}
_PROMPTS_SHOWN = 3


def draw_shares(axes: Axes, rates: pd.DataFrame, names: tuple[str, str]) -> None:
    a, b = names
    labels = {
        "none": "no cue",
        "a": a,
        "b": b,
        "a_evened": f"control: {a}, evened",
        "b_evened": f"control: {b}, evened",
    }
    for place, row in enumerate(rates.itertuples()):
        colour = drawing.PALETTE[0] if row.cue == "b" else drawing.GREY if "evened" in row.cue else "black"
        axes.hlines(place, row.low, row.high, color=colour)
        axes.plot(row.rate, place, "o", color=colour, clip_on=False)
    axes.set_yticks(range(len(rates)), [f"{labels[row.cue]}\n{row.marks} marks" for row in rates.itertuples()])
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlabel=f"Marks that are {b}", ylabel="The cue", xlim=(0, 1), ylim=(len(rates) - 0.5, -0.5))


def _draw_drift(axes: Axes, drift: pd.DataFrame, names: tuple[str, str]) -> None:
    real = drift.assign(place=range(len(drift)))
    evened = real.assign(shift=real["evened"], low=real["evened_low"], high=real["evened_high"])
    drawing.curve(axes, real, "place", "shift", color=drawing.PALETTE[0], label="the real cues")
    drawing.curve(axes, evened, "place", "shift", color=drawing.GREY, linestyle="--", label="control: the evened cues")
    axes.axhline(0, color="black", linestyle=":", linewidth=1)
    axes.set_xticks(real["place"], [f"{tokens:.0f}" for tokens in real["filler_tokens"]])
    axes.set(xlabel="Tokens between the cue and the choice", ylabel=f"Shift toward {names[1]}, in logits")
    axes.legend()


def draw(run: Run) -> None:
    draw_groups(run)
    figures = {
        "replies": (run.table("rates"), f"Which variety {run.model_name} writes after each cue", draw_shares),
        "drift": (run.table("drift"), f"For how long a cue holds in {run.model_name}", _draw_drift),
    }
    for name, (table, title, draw_panel) in figures.items():
        if table.empty:
            continue
        contrasts = table.groupby("contrast", sort=False)
        with drawing.panels(run, name, title, contrasts.ngroups) as panels:
            for axes, (contrast, rows) in zip(panels, contrasts, strict=True):
                draw_panel(axes, rows, sides_in(run)[str(contrast)][:2])
                axes.set_title(contrast)


def summary(run: Run) -> pd.DataFrame:
    test, rates, drift = map(run.table, ("test", "rates", "drift"))
    table = test[["contrast"]].copy()
    for cue, heading in _HEADINGS.items():
        table[heading] = [f"{Estimate(rate):.0%}" for rate in rates["rate"][rates["cue"] == cue]]
    table["marks"] = table["contrast"].map(rates[rates["cue"].isin(["a", "b"])].groupby("contrast")["marks"].sum())
    table["rise with evened cues"] = with_intervals(test, "evened")
    table["counter passes"] = ["yes" if sees else "no" for sees in test["counter_sees"]]
    held = drift[drift["holds"].astype(bool)].groupby("contrast")["filler_tokens"].max().map("{:.0f}".format)
    otherwise = dict.fromkeys(table["contrast"], "left out") | dict.fromkeys(drift["contrast"], "not shown")
    table["holds for, in tokens"] = [held.get(contrast, otherwise[contrast]) for contrast in table["contrast"]]
    return table


def findings(run: Run) -> Iterator[Finding]:
    yield from reply_findings(run.table, sides_in(run))
    yield from findings_of_groups(run)


def samples(run: Run) -> pd.DataFrame:
    """The first ones, whether or not they hold a mark."""
    first = run.table("replies").query(f"prompt_id < {_PROMPTS_SHOWN} and cue in ['a', 'b']")
    return first[["contrast", "cue", "prompt", "reply", "words_a", "words_b"]]


def compare(runs: Mapping[str, Run], out: Run) -> None:
    table = stacked(runs, "rates")
    out.write_table("comparison", table)
    both = table.groupby(["model", "contrast"], sort=False)
    with drawing.panels(out, "comparison", "Which variety each model writes", both.ngroups) as panels:
        for axes, ((model, contrast), rows) in zip(panels, both, strict=True):
            draw_shares(axes, rows, sides_in(runs[model])[contrast][:2])
            axes.set_title(f"{model}: {contrast}")


VIEW = View(
    topic=topics_beside(__file__)["replies"],
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    differences=partial(by_intervals, measures={"replies follow": "the rise after an evened cue"}),
    samples=samples,
)
