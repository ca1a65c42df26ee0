"""Figures and findings of steering and erasure."""

from collections.abc import Iterator, Mapping

import pandas as pd
from matplotlib.axes import Axes

from dialoc.results import drawing
from dialoc.results.findings import SIGNIFICANT, Estimate, Finding, finding
from dialoc.results.runs import Run
from dialoc.results.views import View, measure_of, stacked, with_intervals

_DASHES = {"variety": "-", "random": ":"}
_MEASURES = {
    "preference_shift": "Shift toward b (nats a token)",
    "target_rate": "Continuations in b",
    "perplexity_ratio": "Perplexity / unsteered",
}


def draw_strengths(axes: Axes, rows: pd.DataFrame, measure: str = "preference_shift") -> None:
    """One contrast: a line for each layer, and dotted its random direction."""
    colour, unsteered = drawing.colours(rows["layer"].dropna()), rows[rows["direction"] == "none"]
    for (kind, layer), own in rows[rows["direction"].isin(_DASHES)].groupby(["direction", "layer"]):
        line = measure_of(pd.concat([unsteered, own]).sort_values("strength"), measure)
        label = f"layer {layer}" if kind == "variety" else f"layer {layer}, random"
        style = {"color": colour[layer], "linestyle": _DASHES[kind], "marker": ".", "label": label}
        drawing.curve(axes, line, "strength", "value", **style)
    axes.set(xlabel="Strength", ylabel=_MEASURES[measure])


def draw(run: Run) -> None:
    table = run.table("steering")
    contrasts = table.groupby("contrast", sort=False)
    title = f"Steering {run.model_name} from side a to side b, on held-out pairs"
    with drawing.figure(run, "steering", title, contrasts.ngroups, len(_MEASURES)) as grid:
        for panels, (contrast, rows) in zip(grid, contrasts, strict=True):
            for axes, measure in zip(panels, _MEASURES, strict=True):
                draw_strengths(axes, rows, measure)
                axes.set_title(contrast)
        colour = drawing.colours(f"layer {layer}" for layer in table["layer"].dropna())
        drawing.legend(grid[0, 0], colour, {"fitted direction": "-", "random, same norm": ":"})


def summary(run: Run) -> pd.DataFrame:
    table = run.table("steering")
    rest = {
        "target_rate": "a continues in b",
        "kept_rate": "b stays b",
        "perplexity_ratio": "perplexity x",
        "probe_accuracy": "probe",
    }
    settings = table[["contrast", "direction", "layer", "strength"]]
    shift = {"shift (95% interval)": with_intervals(table, "preference_shift")}
    return settings.assign(**shift).join(table[list(rest)].rename(columns=rest))


def _best_setting(rows: pd.DataFrame) -> pd.Series:
    """Broken text can count as b too, so a setting is judged by its lead over the random direction."""
    twins = rows[rows["direction"] == "random"].set_index(["layer", "strength"])["target_rate"]
    steered = rows[rows["direction"] == "variety"].join(twins.rename("random_rate"), on=["layer", "strength"])
    steered["rate_lead"] = (steered["target_rate"] - steered["random_rate"]).round(9)
    return steered.sort_values(["rate_lead", "perplexity_ratio"], ascending=[False, True]).iloc[0]


def steering_findings(contrast: str, rows: pd.DataFrame, reference_rates: Mapping[str, float]) -> Iterator[Finding]:
    plain, best, settings = rows.iloc[0], _best_setting(rows), sum(rows["direction"] == "variety")
    wording = (
        "with layer {best[layer]} at strength {best[strength]:g},{chosen} the share of continuations in b is "
        "{estimate:.2f}, against {plain[target_rate]:.2f} unsteered and {control_value:.2f} for a random direction. "
        "The classifier gives {rates[b]:.2f} on real b and {rates[a]:.2f} on real a. This share is not tested."
    )
    chosen = f" the best of {settings} settings," if settings > 1 else ""
    details = {"best": best, "plain": plain, "rates": reference_rates, "chosen": chosen}
    rate, control = Estimate.of(best, "target_rate"), ("random direction", best.random_rate)
    yield finding(contrast, "continues in b", wording, rate, control=control, **details)

    steers = best.lead > 0 and best.lead_p < SIGNIFICANT
    wording = (
        "that setting shifts the preference {verdict} the random direction does, with a lead of {estimate:.2f} nats "
        "a token (p = {p:.2g} after Holm's correction). Perplexity changes by a factor of {cost:.2f}."
    )
    verdict = "more than" if steers else "no more than"
    details = {"verdict": verdict, "p": best.lead_p, "cost": Estimate.of(best, "perplexity_ratio")}
    lead = Estimate.of(best, "lead")
    yield finding(contrast, "steers", wording, lead, found=steers, control=("random direction", 0), **details)

    wording = (
        "erasing the variety at layer {row[layer]} changes perplexity by a factor of {estimate:.2f}, against "
        "{control_value:.2f} for erasing random labels. A fresh last-layer probe goes from {plain[probe_accuracy]:.2f} "
        "to {row[probe_accuracy]:.2f}, and b stays b in {row[kept_rate]:.2f} of continuations, from "
        "{plain[kept_rate]:.2f}. These changes are not tested."
    )
    random_costs = rows[rows["direction"] == "erased-random"].set_index("layer")["perplexity_ratio"]
    for _, row in rows[rows["direction"] == "erased"].iterrows():
        cost, control = Estimate.of(row, "perplexity_ratio"), ("random labels", random_costs[row.layer])
        yield finding(contrast, "erasure costs", wording, cost, control=control, row=row, plain=plain)


def findings(run: Run) -> Iterator[Finding]:
    for contrast, rows in run.table("steering").groupby("contrast", sort=False):
        yield from steering_findings(contrast, rows, run.record["reference_rates"][contrast])


def samples(run: Run) -> pd.DataFrame:
    settings = ["contrast", "direction", "layer", "strength"]
    first = run.table("samples").query("side == 'a'").groupby(settings, sort=False, dropna=False).head(1)
    return first[[*settings, "prompt", "continuation"]]


def compare(runs: Mapping[str, Run], out: Run) -> None:
    table = stacked(runs, "steering")
    out.write_table("comparison", table)
    steered = measure_of(table[table["direction"] == "variety"], "lead").astype({"layer": int, "depth": float})
    steered["contrast"] += ", strength " + steered["strength"].astype(str)
    drawing.by_layer_and_depth(
        out, steered, "value", "Steering across models", "Preference for b over a random direction's"
    )


VIEW = View(findings=findings, draw=draw, summary=summary, compare=compare, pools=True, samples=samples)
