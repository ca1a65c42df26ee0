"""Figures and findings of steering and erasure."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import pandas as pd
from matplotlib.axes import Axes

from dialoc.results import drawing
from dialoc.results.cues import follows_cue
from dialoc.results.explanations import TOPICS
from dialoc.results.findings import Estimate, Finding, finding, is_clear, p_text, too_few
from dialoc.results.model_differences import by_intervals
from dialoc.results.runs import Run
from dialoc.results.sides import sides_in
from dialoc.results.views import View, measure_of, stacked, with_intervals

_DASHES = {"variety": "-", "random": ":"}
_ADVICE = ("So a direction between the sides may be the variety's.", "So a direction may only steer toward odd words.")
_LEAST_SEEN = 0.5  # by how much more of b's real sentences than of a's must count for b, if a miss is to mean anything
_MEASURES = {
    "choice_shift": "Shift of choices toward\n{b} (logits)",
    "target_rate": "Share of texts that show\n{b}",
    "perplexity_ratio": "Perplexity, over that\nof the unsteered model",
}


def _main_measure(table: pd.DataFrame) -> str:
    """Runs of older methods, which can be compared too, have no choices."""
    return "choice_shift" if "choices" in table and table["choices"].notna().all() else "preference_shift"


def draw_strengths(axes: Axes, rows: pd.DataFrame, b: str, measure: str = "choice_shift") -> None:
    """One contrast: a line for each layer, and dotted its random direction."""
    colour, unsteered = drawing.colours(rows["layer"].dropna()), rows[rows["direction"] == "none"]
    for (kind, layer), own in rows[rows["direction"].isin(_DASHES)].groupby(["direction", "layer"]):
        line = measure_of(pd.concat([unsteered, own]).sort_values("strength"), measure)
        label = f"layer {layer}" if kind == "variety" else f"layer {layer}, random"
        style = {"color": colour[layer], "linestyle": _DASHES[kind], "markevery": 1, "label": label}
        drawing.curve(axes, line, "strength", "value", **style)
    axes.set(xlabel="Strength of the steering", ylabel=_MEASURES[measure].format(b=b))


def draw(run: Run) -> None:
    table, sides = run.table("steering"), sides_in(run)
    contrasts = table.groupby("contrast", sort=False)
    title, size = f"Steering {run.model_name}, on held-out pairs", (max(6, 3.7 * contrasts.ngroups), 7.6)
    with drawing.figure(run, "steering", title, len(_MEASURES), contrasts.ngroups, size=size, sharex=True) as grid:
        for panels, (contrast, rows) in zip(grid.T, contrasts, strict=True):
            for axes, measure in zip(panels, _MEASURES, strict=True):
                draw_strengths(axes, rows, sides[str(contrast)].b, measure)
                axes.set_xlabel(axes.get_xlabel() if axes is panels[-1] else "")
            panels[0].set_title(contrast)
        colour = drawing.colours(f"layer {layer}" for layer in table["layer"].dropna())
        drawing.legend(grid[0, 0], colour, {"the variety's direction": "-", "control: a random direction": ":"})


def summary(run: Run) -> pd.DataFrame:
    table = run.table("steering")
    rest = {
        "target_rate": "goes on in the second variety",
        "undecided_rate": "undecided",
        "broken_rate": "broken",
        "kept_rate": "stays in it",
        "perplexity_ratio": "perplexity x",
        "probe_accuracy": "probe",
    }
    settings = table[["contrast", "direction", "layer", "strength"]]
    measure = _main_measure(table)
    header = "shift at choices, logits" if measure == "choice_shift" else "shift (95% interval)"
    shift = {header: with_intervals(table, measure)}
    return settings.assign(**shift).join(table.filter(list(rest)).rename(columns=rest))


def _steers(follows: Finding, b: str, chosen: pd.Series, twin: pd.Series, settings: int) -> Finding:
    shift, found = Estimate.of(chosen, "choice_shift"), None
    if pd.isna(chosen.choice_p):
        wording = "whether the direction steers is untested: among the held-out pairs, {too_few}."
    elif follows.outcome != "found":
        wording = "whether the direction steers toward {b} is untested, as the model is not shown to follow the cue."
    else:
        found = is_clear(chosen.choice_p, shift, 0, twin.choice_shift)
        wording = f"the direction {'steers' if found else 'does not clearly steer'} the model toward {{b}} ({{p}})."
    wording += " At layer {row[layer]} and strength {row[strength]:g},"
    wording += " chosen among {settings} settings on the training pairs," if settings > 1 else ""
    if chosen.choices:
        wording += " it shifts held-out choices by {estimate:.2f} logits, against {control_value:.2f} for a random "
        wording += "direction, and"
    wording += " perplexity changes by a factor of {cost:.2f}."
    details = {"b": b, "row": chosen, "settings": settings, "cost": Estimate.of(chosen, "perplexity_ratio")}
    details |= {"p": p_text(chosen.choice_p), "too_few": too_few(chosen.choices, "choices")}
    control = ("random direction", twin.choice_shift)
    return finding(follows.contrast, "steers", wording, shift, found=found, control=control, **details)


def _continues(
    steers: Finding, names: Sequence[str], rows: Mapping[str, pd.Series], reference_rates: Mapping[str, float]
) -> Finding:
    """Any direction promotes the words of its own training pairs, so this counts only once it has steered."""
    chosen, rate, found = rows["chosen"], Estimate.of(rows["chosen"], "target_rate"), None
    rises = is_clear(chosen.rate_p, rate, rows["plain"].target_rate, rows["twin"].target_rate)
    if steers.outcome != "found":
        wording = "whether the text goes on in {b} is untested, as steering was not shown."
    elif pd.isna(chosen.rate_p):
        wording = "whether the text goes on in {b} is untested: among the held-out pairs, {too_few}."
    elif not rises and reference_rates["b"] - reference_rates["a"] < _LEAST_SEEN:
        wording = "whether the text goes on in {b} is untested, as the measure misses most real text in it."
    else:
        found = rises
        wording = (
            f"with that setting, the text {'goes' if found else 'does not clearly go'} on in {{b}} more often ({{p}})."
        )
    wording += (
        " A share of {estimate:.2f} of the continuations holds evidence of {b}, against {plain[target_rate]:.2f} "
        "unsteered and {control_value:.2f} for a random direction; {chosen[undecided_rate]:.2f} are undecided, and "
        "{chosen[broken_rate]:.2f} broken. Of real sentences, {rates[b]:.2f} of those in {b} hold such "
        "evidence, and {rates[a]:.2f} of those in {a}."
    )
    details = {**rows, "rates": reference_rates, "p": p_text(chosen.rate_p), "too_few": too_few(chosen.units)}
    details |= {"a": names[0], "b": names[1]}
    control = ("random direction", rows["twin"].target_rate)
    return finding(steers.contrast, "continues in b", wording, rate, found=found, control=control, **details)


def _erasure_costs(contrast: str, b: str, row: pd.Series, plain: pd.Series, layers: int) -> Finding:
    p = min(1, row.cost_p * layers) if pd.notna(row.cost_p) else math.nan
    cost, control = Estimate.of(row, "perplexity_ratio"), ("sides swapped at random", row.swapped_ratio)
    found = None if math.isnan(p) else is_clear(p, cost, 1, row.swapped_ratio)
    if found is None:
        wording = "the cost of erasing at layer {row[layer]} is untested: among the held-out pairs, {too_few}."
    else:
        wording = f"erasing the difference at layer {{row[layer]}} {'costs' if found else 'does not clearly cost'} "
        wording += "more than erasing a made-up one ({p}, corrected for the layers)."
    wording += (
        " Perplexity changes by a factor of {estimate:.2f}, against {control_value:.2f} with sides swapped at random. "
        "A fresh last-layer probe goes from {plain[probe_accuracy]:.2f} to {row[probe_accuracy]:.2f}, and {b} is kept "
        "in {row[kept_rate]:.2f} of continuations, from {plain[kept_rate]:.2f}; these two are not part of the test."
    )
    details = {"b": b, "row": row, "plain": plain, "p": p_text(p), "too_few": too_few(row.units)}
    return finding(contrast, "erasure costs", wording, cost, found=found, control=control, **details)


def steering_findings(
    cued: pd.Series,
    passed_over: Mapping[str, int],
    names: Sequence[str],
    rows: pd.DataFrame,
    reference_rates: Mapping[str, float],
) -> Iterator[Finding]:
    """`cued` is the contrast's row of the cue's test."""
    follows = follows_cue(cued, names, passed_over, _ADVICE)
    plain, chosen = rows.iloc[0], rows[rows["chosen"]].iloc[0]
    twins = rows[rows["direction"] == "random"].set_index(["layer", "strength"])
    twin = twins.loc[chosen.layer, chosen.strength]
    steers = _steers(follows, names[1], chosen, twin, len(twins))
    yield from [follows, steers]
    yield _continues(steers, names, {"chosen": chosen, "twin": twin, "plain": plain}, reference_rates)
    erased = rows[rows["direction"] == "erased"]
    for _, row in erased.iterrows():
        yield _erasure_costs(cued.contrast, names[1], row, plain, len(erased))


def findings(run: Run) -> Iterator[Finding]:
    table, sides = run.table("steering"), sides_in(run)
    for _, cued in run.table("preferences").iterrows():
        passed_over, reference_rates = (run.record[key][cued.contrast] for key in ("passed_over", "reference_rates"))
        rows = table[table["contrast"] == cued.contrast]
        yield from steering_findings(cued, passed_over, sides[cued.contrast][:2], rows, reference_rates)


def samples(run: Run) -> pd.DataFrame:
    settings = ["contrast", "direction", "layer", "strength"]
    first = run.table("samples").query("side == 'a'").groupby(settings, sort=False, dropna=False).head(1)
    return first.filter([*settings, "prompt", "continuation", "verdict"])


def compare(runs: Mapping[str, Run], out: Run) -> None:
    table = stacked(runs, "steering")
    out.write_table("comparison", table)
    measure, settings = _main_measure(table), ["model", "contrast", "layer", "strength"]
    twins = table[table["direction"] == "random"].set_index(settings)[measure].rename("random")
    steered = measure_of(table[table["direction"] == "variety"], measure).join(twins, on=settings)
    steered = steered.astype({"layer": int, "depth": float})
    steered["contrast"] += ", strength " + steered["strength"].astype(str)
    drawing.by_layer_and_depth(
        out, steered, "value", "Steering across models", "Shift toward the second variety", control="random"
    )


VIEW = View(
    topic=TOPICS["steering"],
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    differences=partial(by_intervals, measures={"steers": "the shift under steering"}),
    pools=True,
    samples=samples,
)
