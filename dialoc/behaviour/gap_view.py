"""Figures and tables of the gap."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from dialoc.behaviour.cue_view import cue_axes, draw_by_cue
from dialoc.behaviour.gap_claims import gap_findings
from dialoc.behaviour.group_view import draw_crossed, draw_groups, findings_of_groups
from dialoc.results import Estimate, Finding, Run, View, drawing
from dialoc.results.frames import rows_of
from dialoc.results.sides import sides_in
from dialoc.results.views import stacked, topics_beside, with_intervals

_WORDS_DRAWN, _WORDS_LISTED, _LONGEST_LABEL = 10, 3, 30
_RATES = {
    "none": "picks the second: no cue",
    "a": "after the first",
    "noise": "after typing errors",
    "b": "after the second",
}


def _cue_labels(names: tuple[str, str]) -> dict[str, str]:
    return {"none": "no cue", "a": names[0], "noise": f"control: {names[0]}\nwith typing errors", "b": names[1]}


def draw_rates(axes: Axes, rows: pd.DataFrame, names: tuple[str, str]) -> None:
    draw_by_cue(axes, rows, _cue_labels(names), f"Choices that go to {names[1]}")


def draw_shifts(axes: Axes, cases: pd.DataFrame, names: tuple[str, str]) -> None:
    real, evened = cases["m_b"] - cases["m_a"], (cases["m_b_evened"] - cases["m_a_evened"]).dropna()
    reach = float(pd.concat([real, evened]).abs().max()) if real.any() else 1.0
    bins = {"bins": 30, "range": (-reach, reach)}
    axes.hist(real, **bins, color=drawing.PALETTE[0], label="the real cues")  # type: ignore[arg-type]
    axes.hist(evened, **bins, histtype="step", color="black", label="the evened cues")  # type: ignore[arg-type]
    drawing.no_effect(axes, label="control: no shift")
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
                draw_panel(axes, rows_of(table, contrast), sides[contrast][:2])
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
    by_contrast = (rows_of(costly, name).head(_WORDS_LISTED) for name in ratios["contrast"])
    table["costliest words"] = [", ".join(_both_words(rows)) for rows in by_contrast]
    return table


def findings(run: Run) -> Iterator[Finding]:
    ratios, preferences, rates = map(run.table, ("ratios", "preferences", "rates"))
    yield from gap_findings(ratios, preferences, rates, run.record["passed_over"])
    yield from findings_of_groups(run)


def _dots_by_model(axes: Axes, table: pd.DataFrame, column: str, places: pd.Series, colour: Mapping[str, Any]) -> None:
    """Each value with its interval, the models a little apart around the row's place."""
    for number, (model, tint) in enumerate(colour.items()):
        rows = table[table["model"] == model]
        y = places[rows.index] + 0.7 * ((number + 0.5) / len(colour) - 0.5)
        drawing.dots(axes, rows, column, y, drawing.MARKERS.get(tint, "o"), color=tint, markersize=5, clip_on=False)


def _compare_rates(runs: Mapping[str, Run], out: Run) -> None:
    out.write_table("rates", rates := stacked(runs, "rates"))
    title, colour = "Which word each model picks after each cue", drawing.colours(runs)
    for axes, contrast, rows in drawing.facets(out, "rates_by_model", title, rates, key=[colour], height=3.2):
        names = sides_in(out)[contrast][:2]
        _dots_by_model(axes, rows, "rate", rows["cue"].map(list(_cue_labels(names)).index), colour)
        cue_axes(axes, _cue_labels(names), f"Choices that go to {names[1]}")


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
            _dots_by_model(axes, table, column, table["contrast"].map(contrasts.index), colour)
            axes.axvline(control, color=drawing.GREY, linestyle=":")
            axes.set(xlabel=label, ylim=(len(contrasts) - 0.5, -0.5))
        names = [sides_in(out)[contrast].title.replace(" vs ", "\nvs ") for contrast in contrasts]
        panels[0].set_yticks(range(len(contrasts)), names)
        drawing.legend(panels[0], colour, {"no difference": ":"})


VIEW = View(
    topic=topics_beside(__file__)["gap"],
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
)
