"""Figures and tables of replies and drift."""

from collections.abc import Iterator, Mapping

import pandas as pd
from matplotlib.axes import Axes

from dialoc.behaviour.cue_view import draw_by_cue
from dialoc.behaviour.group_view import draw_groups, findings_of_groups
from dialoc.behaviour.reply_claims import reply_findings
from dialoc.results import Estimate, Finding, Run, View, drawing
from dialoc.results.sides import sides_in
from dialoc.results.views import stacked, topics_beside, with_intervals

_HEADINGS = {"none": "share of the second: no cue", "a": "after the first", "b": "after the second"}
_PROMPTS_SHOWN = 3


def draw_shares(axes: Axes, rates: pd.DataFrame, names: tuple[str, str]) -> None:
    a, b = names
    cues = {"none": "no cue", "a": a, "b": b, "a_evened": f"control: {a}, evened", "b_evened": f"control: {b}, evened"}
    labels = {row.cue: f"{cues[row.cue]}\n{row.marks} marks" for row in rates.itertuples()}
    draw_by_cue(axes, rates, labels, f"Marks that are {b}")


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
    model, sides, rates, drift = run.model_name, sides_in(run), run.table("rates"), run.table("drift")
    for axes, contrast, rows in drawing.facets(run, "replies", f"Which variety {model} writes after each cue", rates):
        draw_shares(axes, rows, sides[contrast][:2])
    for axes, contrast, rows in drawing.facets(run, "drift", f"For how long a cue holds in {model}", drift):
        _draw_drift(axes, rows, sides[contrast][:2])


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
    title, by = "Which variety each model writes", ["model", "contrast"]
    for axes, (model, contrast), rows in drawing.facets(out, "comparison", title, table, by):
        draw_shares(axes, rows, sides_in(runs[model])[contrast][:2])


VIEW = View(
    topic=topics_beside(__file__)["replies"],
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    samples=samples,
)
