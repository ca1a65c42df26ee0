"""Figures and tables of the gap."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dialoc.behaviour.gap_claims import gap_findings, rates_by_cue
from dialoc.behaviour.group_view import draw_crossed, draw_groups, findings_of_groups
from dialoc.results import Estimate, Finding, Run, View, drawing
from dialoc.results.model_differences import by_intervals
from dialoc.results.sides import sides_in
from dialoc.results.views import measure_of, stacked, topics_beside, with_intervals

_WORDS_DRAWN, _WORDS_LISTED, _LONGEST_LABEL = 10, 3, 30
_RATES = {
    "none": "picks the second: no cue",
    "a": "after the first",
    "noise": "after typing errors",
    "b": "after the second",
}


def _cue_labels(names: tuple[str, str]) -> dict[str, str]:
    return {"none": "no cue", "a": names[0], "noise": f"control: {names[0]}\nwith typing errors", "b": names[1]}


def _rate_axes(axes: Axes, names: tuple[str, str]) -> None:
    labels = _cue_labels(names)
    axes.set_yticks(range(len(labels)), list(labels.values()))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlabel=f"Choices that go to {names[1]}", ylabel="The cue", xlim=(0, 1), ylim=(len(labels) - 0.5, -0.5))


def draw_rates(axes: Axes, rows: pd.DataFrame, names: tuple[str, str]) -> None:
    by_cue = rates_by_cue(rows)
    for place, cue in enumerate(_cue_labels(names)):
        colour = drawing.PALETTE[0] if cue == "b" else drawing.GREY if cue == "noise" else "black"
        axes.hlines(place, by_cue[cue].low, by_cue[cue].high, color=colour)
        axes.plot(by_cue[cue].value, place, "o", color=colour, clip_on=False)
    _rate_axes(axes, names)


def draw_shifts(axes: Axes, cases: pd.DataFrame, names: tuple[str, str]) -> None:
    real, evened = cases["m_b"] - cases["m_a"], (cases["m_b_evened"] - cases["m_a_evened"]).dropna()
    reach = float(pd.concat([real, evened]).abs().max()) if real.any() else 1.0
    bins = {"bins": 30, "range": (-reach, reach)}
    axes.hist(real, **bins, color=drawing.PALETTE[0], label="the real cues")  # type: ignore[arg-type]
    axes.hist(evened, **bins, histtype="step", color="black", label="the evened cues")  # type: ignore[arg-type]
    axes.axvline(0, color="black", linestyle=":", linewidth=1, label="control: no shift")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel=f"Shift toward {names[1]}, in logits", ylabel="Number of cases")


def draw_bits(axes: Axes, pairs: pd.DataFrame, names: tuple[str, str]) -> None:
    axes.plot(pairs["bits_a"], pairs["bits_b"], ".", color=drawing.PALETTE[0], markersize=4, label="a pair")
    least = pairs["bits_a"].min()
    axes.axline((least, least), slope=1, color="black", linestyle=":", linewidth=1, label="control: equal cost")
    axes.set(xlabel=f"Bits in {names[0]}", ylabel=f"Bits in {names[1]}")


def _both_words(words: pd.DataFrame) -> list[str]:
    return [f"{row.word_a} / {row.word_b}"[:_LONGEST_LABEL] for row in words.itertuples()]


def _draw_words(axes: Axes, words: pd.DataFrame, names: tuple[str, str]) -> None:
    costliest = words[words["extra_bits"] > 0].head(_WORDS_DRAWN)
    axes.barh(range(len(costliest)), costliest["extra_bits"], color=drawing.PALETTE[0])
    axes.set_yticks(range(len(costliest)), _both_words(costliest))
    axes.set(xlabel=f"Extra bits in {names[1]}, over all pairs", ylim=(_WORDS_DRAWN - 0.5, -0.5))


def draw_confusion(axes: Axes, table: pd.DataFrame, names: Mapping[str, str]) -> None:
    order = table["cue_variety"].unique()
    grid = table.pivot(index="cue_variety", columns="choice_variety", values="shift").loc[order, order]
    noise = table.groupby("choice_variety")["noise_shift"].first()[order].to_frame("control: typing errors").T
    draw_crossed(axes, pd.concat([grid.rename(index=names), noise]).rename(columns=names))


def draw(run: Run) -> None:
    draw_groups(run)
    if "confusion" in run.tables:
        title = f"How far a cue in each variety moves the choices of each in {run.model_name}"
        with drawing.panels(run, "confusion", title, 1, height=4) as (axes,):
            draw_confusion(axes, run.table("confusion"), run.record["variety_names"])
    ratios, sides, model = run.table("ratios"), sides_in(run), run.model_name
    figures = {
        "rates": ("rates", f"Which word {model} picks after each cue", draw_rates),
        "cue": ("cues", f"How far a cue moves the choices of {model}", draw_shifts),
        "gap": ("gap", f"What each sentence costs {model}", draw_bits),
        "words": ("words", f"The words that cost {model} most", _draw_words),
    }
    for name, (table_name, title, draw_panel) in figures.items():
        table = run.table(table_name)
        with drawing.panels(run, name, title, len(ratios), height=3.2) as panels:
            for axes, contrast in zip(panels, ratios["contrast"], strict=True):
                draw_panel(axes, table[table["contrast"] == contrast], sides[contrast][:2])
                axes.set_title(contrast)
            if panels[0].get_legend_handles_labels()[0]:
                panels[0].figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)


def summary(run: Run) -> pd.DataFrame:
    ratios, preferences, words = (run.table(name) for name in ("ratios", "preferences", "words"))
    costly = words[words["extra_bits"] > 0]
    table, has_controls = ratios[["contrast", "pairs"]].copy(), "rates" in run.tables  # older runs have none
    for cue, heading in _RATES.items() if has_controls else ():
        table[heading] = [f"{Estimate(rate):.0%}" for rate in run.table("rates").query(f"cue == '{cue}'")["rate"]]
    table["shift, in logits"] = with_intervals(preferences, "gap")
    if has_controls:
        table["without surprise or copying"] = with_intervals(preferences, "evened")
    table["bits, second over first"] = with_intervals(ratios, "bits_ratio", ".3f")
    if has_controls:
        table["as many typing errors"] = [f"{Estimate(ratio):.3f}" for ratio in ratios["typos_ratio"]]
    table["tokens, second over first"] = ratios["tokens_ratio"]
    by_contrast = (costly[costly["contrast"] == name].head(_WORDS_LISTED) for name in ratios["contrast"])
    table["costliest words"] = [", ".join(_both_words(rows)) for rows in by_contrast]
    return table


def findings(run: Run) -> Iterator[Finding]:
    ratios, preferences, rates = map(run.table, ("ratios", "preferences", "rates"))
    yield from gap_findings(ratios, preferences, rates, run.record["passed_over"])
    yield from findings_of_groups(run)


def _dots_by_model(axes: Axes, table: pd.DataFrame, column: str, places: pd.Series, colour: Mapping[str, Any]) -> None:
    """Each value with its interval, the models a little apart around the row's place."""
    for number, (model, tint) in enumerate(colour.items()):
        rows = measure_of(table[table["model"] == model], column)
        y = places[rows.index] + 0.7 * ((number + 0.5) / len(colour) - 0.5)
        axes.hlines(y, rows["low"], rows["high"], color=tint)
        axes.plot(rows["value"], y, drawing.MARKERS.get(tint, "o"), color=tint, markersize=5, clip_on=False)


def _compare_rates(runs: Mapping[str, Run], out: Run) -> None:
    out.write_table("rates", rates := stacked(runs, "rates"))
    contrasts, colour = rates.groupby("contrast", sort=False), drawing.colours(runs)
    title = "Which word each model picks after each cue"
    with drawing.panels(out, "rates_by_model", title, contrasts.ngroups, height=3.2) as panels:
        for axes, (contrast, rows) in zip(panels, contrasts, strict=True):
            names = sides_in(out)[str(contrast)][:2]
            _dots_by_model(axes, rows, "rate", rows["cue"].map(list(_cue_labels(names)).index), colour)
            _rate_axes(axes, names)
            axes.set_title(contrast)
        drawing.legend(panels[0], colour)


def compare(runs: Mapping[str, Run], out: Run) -> None:
    if all("rates" in run.tables for run in runs.values()):  # older runs have none
        _compare_rates(runs, out)
    cued = stacked(runs, "preferences").drop(columns="words").set_index(["model", "contrast"]).add_prefix("cue_")
    cued = cued.rename(columns={"cue_low": "cue_share_low", "cue_high": "cue_share_high"})
    table = stacked(runs, "ratios").join(cued, on=["model", "contrast"])
    out.write_table("comparison", table)
    shown = {"bits_ratio": ("Bits, second variety over first", 1), "cue_gap": ("Shift after the cue, in logits", 0)}
    if "cue_evened" in table:  # older runs have none
        shown["cue_evened"] = ("Shift without surprise or copying", 0)
    colour, contrasts = drawing.colours(runs), list(table["contrast"].unique())
    title, height = "The gap across models, with 95% intervals", max(1.8, 0.8 + 0.25 * len(table))
    with drawing.panels(out, "comparison", title, len(shown), height=height, sharey=True) as panels:
        for axes, (column, (label, control)) in zip(panels, shown.items(), strict=True):
            values = table[["model", column, f"{column}_low", f"{column}_high"]]
            _dots_by_model(axes, values, column, table["contrast"].map(contrasts.index), colour)
            axes.axvline(control, color=drawing.GREY, linestyle=":")
            axes.set(xlabel=label, ylim=(len(contrasts) - 0.5, -0.5))
        names = [sides_in(out)[contrast].title.replace(" vs ", "\nvs ") for contrast in contrasts]
        panels[0].set_yticks(range(len(contrasts)), names)
        drawing.legend(panels[0], colour, {"no difference": ":"})


_COMPARED = {"costs more": "the ratio of bits", "follows cue": "the shift after an evened cue"}
VIEW = View(
    topic=topics_beside(__file__)["gap"],
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    differences=partial(by_intervals, measures=_COMPARED),
)
