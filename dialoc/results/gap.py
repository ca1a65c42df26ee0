"""Figures and findings of the gap."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import pandas as pd
from matplotlib.axes import Axes

from dialoc.results import cues, drawing
from dialoc.results.explanations import TOPICS
from dialoc.results.findings import SIGNIFICANT, Estimate, Finding, finding, p_text, too_few
from dialoc.results.model_differences import by_intervals
from dialoc.results.runs import Run
from dialoc.results.sides import sides_in
from dialoc.results.views import View, stacked, with_intervals

_WORDS_DRAWN, _WORDS_LISTED, _LONGEST_LABEL = 10, 3, 30
_SWAPPED = ("sides swapped at random", 1.0)
_RATES = {"none": "picks the second: no cue", "a": "after the first", "noise": "with errors", "b": "after the second"}
_ADVICE = (
    "So `patching --at cue` and `steering` are worth running.",
    "So the later analyses would not be about the variety. Try more pairs or a larger model first.",
)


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


def draw(run: Run) -> None:
    ratios, sides, model = run.table("ratios"), sides_in(run), run.model_name
    figures = {
        "rates": ("rates", f"Which word {model} picks after each cue", cues.draw_rates),
        "cue": ("cues", f"How far a cue moves the choices of {model}", cues.draw_shifts),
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
        table["with evened cues"] = with_intervals(preferences, "evened")
    table["bits, second over first"] = with_intervals(ratios, "bits_ratio", ".3f")
    if has_controls:
        table["as many typing errors"] = [f"{Estimate(ratio):.3f}" for ratio in ratios["typos_ratio"]]
    table["tokens"] = ratios["tokens_ratio"]
    by_contrast = (costly[costly["contrast"] == name].head(_WORDS_LISTED) for name in ratios["contrast"])
    table["costliest words"] = [", ".join(_both_words(rows)) for rows in by_contrast]
    return table


def _costs(row: pd.Series) -> Iterator[Finding]:
    ratio, paraphrases = Estimate.of(row, "bits_ratio"), Estimate.of(row, "yardstick_ratio")
    measured = (
        "It takes {estimate:.3f} times the bits and {tokens:.3f} times the tokens, and costs more in a share of "
        "{share:.2f} of {row[pairs]} pairs"
    )
    has_yardstick = not math.isnan(paraphrases.low)
    above_a = row.p < SIGNIFICANT and row.tested_excess > 0 and ratio.low > 1
    below_a = row.p < SIGNIFICANT and row.tested_excess < 0 and ratio.high < 1
    found: bool | None = above_a and (not has_yardstick or ratio.exceeds(paraphrases))
    if math.isnan(row.p):
        found, wording = None, "whether {b} costs more than {a} is untested: {too_few}."
    elif found:
        wording = "{b} costs the model more than {a} ({p})."
    elif above_a:
        wording = "{b} does not clearly cost the model more than a rewording does, though more than {a} ({p})."
    elif below_a:
        wording = "{b} does not cost the model more than {a}."
    else:
        wording = "{b} does not clearly cost the model more than {a} ({p})."
    if pd.notna(row.typos_ratio):
        measured += ". As many typing errors as there are edits between the sides take {typos:.3f} times the bits"
    if row.only_length:
        measured += ". In {row[only_length]} pairs the sides differ only in length, and the test leaves those out"
    wording += f" {measured}."
    if has_yardstick:
        wording += " The paraphrases of {row[yardstick]} take {paraphrases:.3f} times the bits."
    elif row.yardstick:
        wording += " {row[yardstick]} has too few pairs to serve as a yardstick."
    control = ("paraphrases", paraphrases.value) if has_yardstick else _SWAPPED
    details = {"a": row.name_a, "b": row.name_b, "row": row, "p": p_text(row.p), "paraphrases": paraphrases}
    details |= {"tokens": Estimate.of(row, "tokens_ratio"), "share": Estimate.of(row, "share")}
    details |= {"too_few": too_few(row.units), "typos": Estimate.of(row, "typos_ratio")}
    yield finding(row.contrast, "costs more", wording, ratio, found=found, control=control, **details)
    if below_a:
        wording = f"{{b}} costs the model less than {{a}} ({{p}}). {measured}."
        yield finding(row.contrast, "costs less", wording, ratio, found=True, control=_SWAPPED, **details)


def gap_findings(
    ratios: pd.DataFrame, preferences: pd.DataFrame, rates: pd.DataFrame, passed_over: Mapping[str, Mapping[str, int]]
) -> Iterator[Finding]:
    for (_, costs), (_, cued) in zip(ratios.iterrows(), preferences.iterrows(), strict=True):
        by_cue = cues.rates_by_cue(rates[rates["contrast"] == costs.contrast])
        yield from _costs(costs)
        yield cues.follows_cue(cued, (costs.name_a, costs.name_b), passed_over[costs.contrast], _ADVICE, by_cue)


def findings(run: Run) -> Iterator[Finding]:
    return gap_findings(run.table("ratios"), run.table("preferences"), run.table("rates"), run.record["passed_over"])


def compare(runs: Mapping[str, Run], out: Run) -> None:
    cued = stacked(runs, "preferences").drop(columns="words").set_index(["model", "contrast"]).add_prefix("cue_")
    cued = cued.rename(columns={"cue_low": "cue_share_low", "cue_high": "cue_share_high"})
    table = stacked(runs, "ratios").join(cued, on=["model", "contrast"])
    out.write_table("comparison", table)
    shown = {"bits_ratio": ("Bits, second variety over first", 1), "cue_gap": ("Shift after the cue, in logits", 0)}
    if "cue_evened" in table:  # older runs have none
        shown["cue_evened"] = ("Shift after the evened cue", 0)
    colour, place = drawing.colours(table["contrast"]), {label: number for number, label in enumerate(runs)}
    title = "The gap across models, with 95% intervals"
    with drawing.panels(out, "comparison", title, len(shown), sharey=True) as panels:
        for axes, (column, (label, control)) in zip(panels, shown.items(), strict=True):
            for number, (contrast, rows) in enumerate(table.groupby("contrast", sort=False)):
                y = rows["model"].map(place) + 0.6 * ((number + 0.5) / len(colour) - 0.5)
                axes.hlines(y, rows[f"{column}_low"], rows[f"{column}_high"], color=colour[contrast])
                axes.plot(
                    rows[column], y, drawing.MARKERS.get(colour[contrast], "o"), color=colour[contrast], markersize=4
                )
            axes.axvline(control, color=drawing.GREY, linestyle=":")
            axes.set(xlabel=label, ylim=(len(place) - 0.5, -0.5))
        panels[0].set_yticks(list(place.values()), list(place))
        drawing.legend(panels[0], colour, {"sides swapped at random": ":"})


_COMPARED = {"costs more": "the ratio of bits", "follows cue": "the shift after an evened cue"}
VIEW = View(
    topic=TOPICS["gap"],
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    differences=partial(by_intervals, measures=_COMPARED),
)
