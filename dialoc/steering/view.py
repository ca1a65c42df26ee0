"""Figures and tables of steering and erasure."""

from collections.abc import Iterator, Mapping

import pandas as pd
from matplotlib.axes import Axes

from dialoc.results import Finding, Run, View, drawing
from dialoc.results.frames import rows_of
from dialoc.results.sides import sides_in
from dialoc.results.views import measure_of, stacked, topics_beside, with_intervals
from dialoc.steering.claims import steering_findings

_DASHES = {"variety": "-", "random": ":"}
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
    for (kind, layer), steered in rows[rows["direction"].isin(_DASHES)].groupby(["direction", "layer"]):
        line = measure_of(pd.concat([unsteered, steered]).sort_values("strength"), measure)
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


def findings(run: Run) -> Iterator[Finding]:
    table, sides = run.table("steering"), sides_in(run)
    for _, cued in run.table("preferences").iterrows():
        passed_over, reference_rates = (run.record[key][cued.contrast] for key in ("passed_over", "reference_rates"))
        rows = rows_of(table, cued.contrast)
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
    topic=topics_beside(__file__)["steering"],
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    pools=True,
    samples=samples,
)
