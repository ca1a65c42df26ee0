"""Figures and findings of steering and erasure."""

from collections.abc import Mapping

import pandas as pd

from dialoc.results import drawing
from dialoc.results.runs import Run
from dialoc.results.views import measure_of, stacked, with_interval

_MEASURES = {
    "preference_shift": "Shift toward b (nats a token)",
    "target_rate": "Continuations in b",
    "perplexity_ratio": "Perplexity / unsteered",
}


def draw(run: Run) -> None:
    table = run.table("steering")
    contrasts, dash = table.groupby("contrast", sort=False), {"variety": "-", "random": ":"}
    colour = drawing.colours(f"layer {layer}" for layer in table["layer"].dropna())
    title = f"Steering {run.model_name} from side a to side b, on held-out pairs"
    with drawing.figure(run, "steering", title, contrasts.ngroups, len(_MEASURES)) as grid:
        for panels, (contrast, rows) in zip(grid, contrasts, strict=True):
            for axes, (measure, label) in zip(panels, _MEASURES.items(), strict=True):
                for (kind, layer), own in rows[rows["direction"].isin(dash)].groupby(["direction", "layer"]):
                    line = pd.concat([rows[rows["direction"] == "none"], own]).sort_values("strength")
                    style = {"color": colour[f"layer {layer}"], "linestyle": dash[kind], "marker": "."}
                    drawing.curve(axes, measure_of(line, measure), "strength", "value", **style)
                axes.set(title=contrast, xlabel="Strength", ylabel=label)
        drawing.legend(grid[0, 0], colour, {"fitted direction": "-", "random, same norm": ":"})


def summary(run: Run) -> pd.DataFrame:
    table = run.table("steering")
    shift = measure_of(table, "preference_shift").apply(with_interval, axis=1)
    rest = {
        "target_rate": "a continues in b",
        "kept_rate": "b stays b",
        "perplexity_ratio": "perplexity x",
        "probe_accuracy": "probe",
    }
    return (
        table[["contrast", "direction", "layer", "strength"]]
        .assign(**{"shift (95% interval)": shift})
        .join(table[list(rest)].rename(columns=rest))
    )


def findings(run: Run) -> list[str]:
    sentences = []
    for contrast, rows in run.table("steering").groupby("contrast", sort=False):
        plain, steered = rows.iloc[0], rows[rows["direction"] == "variety"]
        twins = rows[rows["direction"] == "random"].set_index(["layer", "strength"])["target_rate"]
        steered = steered.join(twins.rename("random_rate"), on=["layer", "strength"])
        # Broken text can count as b too, so a setting is judged by its lead over the random direction.
        steered["rate_lead"] = (steered["target_rate"] - steered["random_rate"]).round(9)
        best = steered.sort_values(["rate_lead", "perplexity_ratio"], ascending=[False, True]).iloc[0]
        verdict = "more than" if best.lead > 0 and best.lead_p < 0.05 else "no more than"
        rates = run.record["reference_rates"][contrast]
        rate, lead, cost = (with_interval(measure_of(best, m)) for m in ("target_rate", "lead", "perplexity_ratio"))
        chosen = f", the best of {len(steered)} settings," if len(steered) > 1 else ","
        sentences.append(
            f"{contrast}: with layer {best.layer} at strength {best.strength:g}{chosen} the share of continuations "
            f"in b is {rate}, against {plain.target_rate:.2f} unsteered and {best.random_rate:.2f} for a "
            f"random direction. The classifier gives {rates['b']:.2f} on real b and {rates['a']:.2f} on real a."
        )
        sentences.append(
            f"{contrast}: that setting shifts the preference {verdict} the random direction does, with a lead of "
            f"{lead} nats a token (p = {best.lead_p:.2g} after Holm's correction). Perplexity changes by a factor "
            f"of {cost}."
        )
        for _, row in rows[rows["direction"] == "erased"].iterrows():
            twin = rows[(rows["direction"] == "erased-random") & (rows["layer"] == row.layer)].iloc[0]
            sentences.append(
                f"{contrast}: erasing the variety at layer {row.layer} changes perplexity by a factor of "
                f"{with_interval(measure_of(row, 'perplexity_ratio'))}, against {twin.perplexity_ratio:.2f} for "
                f"erasing random labels. A fresh last-layer probe goes from {plain.probe_accuracy:.2f} to "
                f"{row.probe_accuracy:.2f}, and b stays b in {row.kept_rate:.2f} of continuations, from "
                f"{plain.kept_rate:.2f}."
            )
    return sentences


def compare(runs: Mapping[str, Run], out: Run) -> None:
    table = stacked(runs, "steering")
    out.write_table("comparison", table)
    steered = measure_of(table[table["direction"] == "variety"], "lead").astype({"layer": int, "depth": float})
    steered["contrast"] += ", strength " + steered["strength"].astype(str)
    drawing.by_layer_and_depth(
        out, steered, "value", "Steering across models", "Preference for b over a random direction's"
    )
