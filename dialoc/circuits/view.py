"""Figures of a circuit, and its view."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm

from dialoc.circuits.claims import MOST, circuit_findings, circuit_recovers, circuit_row, kind_of, names_of, of_kind
from dialoc.results import Estimate, Finding, Run, View, drawing
from dialoc.results.sides import sides_in
from dialoc.results.views import stacked, topics_beside, with_intervals

_MEMBER, _KIND = ["contrast", "layer", "index"], ["contrast", "component"]
_LEADERS_LISTED = 8
_LONGEST_EXAMPLE = 70  # tokens, counted from the end


def _size_axis(axes: Axes, curves: pd.DataFrame) -> None:
    sizes = sorted(set(curves["size"]))
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes[:: 1 + len(sizes) // 8], list(map(str, sizes[:: 1 + len(sizes) // 8])))
    axes.minorticks_off()
    axes.set_ylim(top=max(axes.get_ylim()[1], 1.05))
    axes.set(
        xlabel=f"{curves['component'].iloc[0].capitalize()}s in the set",
        ylabel="Share of the effect, on held-out pairs",
    )


def draw_faithfulness(axes: Axes, curve: pd.DataFrame, shared: pd.DataFrame | None = None) -> None:
    """One contrast and one kind of component."""
    if curve.empty:
        axes.text(0.5, 0.5, "No clear effect to explain, so no circuit", ha="center", transform=axes.transAxes)
        return
    random = curve.assign(low=curve["random_low"], high=curve["random_high"])
    drawing.curve(
        axes, random, "size", "random", color=drawing.GREY, linestyle=":", label="control: random sets, and their range"
    )
    blue, *others = drawing.PALETTE
    drawing.curve(axes, curve, "size", "recovered", color=blue, marker="o", label="carried by the leading ones")
    drawing.curve(
        axes, curve, "size", "ablated", band=False, color=blue, linestyle="--", label="lost without them", marker=""
    )
    by_origin = [] if shared is None else shared.groupby("ranked_on", sort=False)
    for number, (name, rows) in enumerate(by_origin):
        style = {"color": others[number % len(others)], "marker": "s", "markersize": 3, "linewidth": 1}
        drawing.curve(axes, rows, "size", "recovered", band=False, label=f"carried by those of {name}", **style)
    _size_axis(axes, curve)


def _draw_map(axes: Axes, heads: pd.DataFrame, size: int) -> None:
    label = "Estimated effect on the choice, in logits"
    drawing.heat_map(axes, heads.rename(columns={"index": "head"}), "head", "layer", "estimate", label)
    axes.plot(heads["index"][:size], heads["layer"][:size], "o", color="black", markeredgecolor="white", markersize=4.5)


def _draw_example(axes: Axes, rows: pd.DataFrame) -> None:
    rows = rows[rows["position"] > rows["position"].max() - _LONGEST_EXAMPLE].assign(head=lambda kept: names_of(kept))
    grid = rows.pivot(index="head", columns="position", values="attention").loc[rows["head"].unique()]
    # On a plain scale, the first token's share would hide all the others.
    image = axes.imshow(grid, cmap="Oranges", norm=PowerNorm(0.5, vmin=0, vmax=1), aspect="auto")
    tokens = rows.drop_duplicates("position")
    axes.set_xticks(
        range(len(tokens)),
        tokens["token"].str.replace("\n", "↵").str.strip(),
        rotation=60,
        ha="right",
        rotation_mode="anchor",
    )
    for label, differs in zip(axes.get_xticklabels(), tokens["differs"], strict=True):
        label.set(color=drawing.PALETTE[0] if differs else "black", fontweight="bold" if differs else "normal")
    axes.set_yticks(range(len(grid)), grid.index)
    axes.set_ylabel("Head")
    axes.grid(False)
    axes.figure.colorbar(image, ax=axes, label="Attention", pad=0.01, ticks=[0, 0.05, 0.2, 0.5, 1])


def draw(run: Run) -> None:
    curves, components, shared, examples = map(run.table, ("faithfulness", "components", "shared", "examples"))
    title = f"How much of the effect a set carries in {run.model_name}"
    for axes, (name, kind), curve in drawing.facets(run, "faithfulness", title, curves, _KIND, height=4.1):
        draw_faithfulness(axes, curve, of_kind(shared, name, kind))
        axes.set_title(f"{name}: {kind}s")
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2))
    title = f"The heads of {run.model_name}\nDots mark the set that the finding is about"
    for axes, name, curve in drawing.facets(run, "heads", title, curves[curves["component"] == "head"], height=4.2):
        _draw_map(axes, of_kind(components, name, "head"), circuit_row(curve)["size"])
    title = f"Where the leading heads of {run.model_name} look\nTokens that the first variety lacks are blue"
    by = ["contrast", "example"]
    shape: dict[str, Any] = {"columns": 1, "rigid": True, "size": (9, 0.7 + 2 * examples.groupby(by).ngroups)}
    for axes, (name, number), rows in drawing.facets(run, "attention", title, examples, by, **shape):
        _draw_example(axes, rows)
        axes.set_title(name if number == 0 else "")


def _sizes(run: Run) -> pd.DataFrame:
    """A row for each claim of a circuit. Depth runs from 0 at the first layer to 1 at the last."""
    components, curves, rows = run.table("components"), run.table("faithfulness"), []
    for _, found in run.findings().query(f"claim == '{circuit_recovers.name}'").iterrows():
        size = {"contrast": found.contrast, "component": (kind := kind_of(found)), "outcome": found.outcome}
        if kind and found.outcome == "found":
            row, ranked = circuit_row(of_kind(curves, found.contrast, kind)), of_kind(components, found.contrast, kind)
            depths = ranked["layer"][: row["size"]] / max(run.record["model"]["n_layers"] - 1, 1)
            size |= dict(row) | {"of": len(ranked), "reaches_most": row.recovered >= MOST}
            size |= {"depth": depths.median(), "depth_first": depths.min(), "depth_last": depths.max()}
        rows.append(size)
    columns = ["size", "of", "recovered", "low", "high", "random", "reaches_most", "depth", "depth_first", "depth_last"]
    return pd.DataFrame(rows, columns=["contrast", "component", "outcome", *columns])


def _size_in_words(row: pd.Series) -> str:
    if row.outcome != "found":
        return f"none: {row.outcome}"
    return f"{'' if row.reaches_most else 'over '}{row['size']:,.0f} of {row['of']:,.0f}"


def shifts_of(run: Run) -> pd.DataFrame:
    shifts = run.table("preferences")
    return shifts[["contrast", "points"]].assign(**{"shift (95% interval)": with_intervals(shifts, "gap")})


def summary(run: Run) -> pd.DataFrame:
    """The first leaders of each kind; or if there are none, the shifts. `estimate` is the figure's."""
    if (components := run.table("components")).empty:
        return shifts_of(run)
    first = components.dropna(subset="exact").groupby(["contrast", "component"], sort=False).head(_LEADERS_LISTED)
    looks = run.table("attention").assign(component="head").astype({"layer": int, "index": int})
    first = first.merge(looks, how="left")
    table = first[["contrast", "component"]].assign(**{"layer.index": names_of(first)}, estimate=first["estimate"])
    table["the same, on held-out pairs"] = first["held_out_estimate"]
    several_tokens = any(about["several_tokens"] for about in run.record["circuits"].values())
    table["exact (95% interval)"] = with_intervals(first, "exact")
    table["direct, on the first token" if several_tokens else "direct"] = first["direct"]
    labels = {
        "to_differing": "attends to what differs",
        "to_others": "to other tokens",
        "other_heads": "other heads do",
    }
    return table.assign(**{label: first[name] for name, label in labels.items() if len(looks)})


def cards(run: Run) -> list[dict[str, Any]]:
    """For the report: each head's shaded sentences, and each neuron's words and tokens."""
    found, sides = [], sides_in(run)
    for (name, layer, index), rows in run.table("examples").groupby(_MEMBER, sort=False):
        shaded = rows.assign(activation=rows["attention"], shade=rows["attention"] ** 0.5).groupby("example")
        sentences = [example.to_dict("records") for _, example in shaded]
        found.append(
            {
                "title": f"{sides[name].title}: head {layer}.{index}, shaded by attention",
                "tokens": {},
                "sentences": sentences,
            }
        )
    changes = run.table("components").query("component == 'neuron'").set_index(_MEMBER)["change"].to_dict()
    for (name, layer, index), rows in run.table("neurons").groupby(_MEMBER, sort=False):
        tokens = rows.groupby("kind")["token"].agg(list).to_dict()
        more = "more" if changes[name, layer, index] * rows["value"].iloc[0] > 0 else "less"
        title = f"{sides[name].title}: neuron {layer}.{index}, which fires {more} after {sides[name].b}"
        found.append({"title": title, "tokens": tokens, "sentences": []})
    return found


def halves_used(run: Run) -> str:
    most = run.settings.get("per_half")
    return f"at most {most:,} to choose on, and as many to test on" if most else ""


def findings(run: Run) -> Iterator[Finding]:
    return circuit_findings(run.table, run.record["circuits"])


def compare(runs: Mapping[str, Run], out: Run) -> None:
    out.write_labelled("comparison", "model", {label: _sizes(run) for label, run in runs.items()})
    sizes = out.table("comparison")
    shown = sizes[["contrast", "component", "model"]].assign(
        size=[_size_in_words(row) for _, row in sizes.iterrows()],
        recovered=[
            f"{Estimate.of(row, 'recovered'):.2f}" if row.outcome == "found" else "" for _, row in sizes.iterrows()
        ],
        random=sizes["random"],
        **{"median depth": sizes["depth"], "from": sizes["depth_first"], "to": sizes["depth_last"]},
    )
    out.write_table("summary", shown.sort_values(["contrast", "component"], kind="stable"))
    with_curves = {label: run for label, run in runs.items() if len(run.table("faithfulness"))}
    if not with_curves:
        return
    table, colour = stacked(with_curves, "faithfulness"), drawing.colours(with_curves)
    key = colour, {"random sets": ":"}
    for axes, (name, kind), curves in drawing.facets(out, "comparison", "Circuits across models", table, _KIND, key):
        for label, curve in curves.groupby("model", sort=False):
            drawing.curve(axes, curve, "size", "recovered", color=colour[label], markevery=1)
            drawing.curve(axes, curve, "size", "random", band=False, color=colour[label], linestyle=":")
        _size_axis(axes, curves)
        axes.set_title(f"{name}: {kind}s")


VIEW = View(
    topic=topics_beside(__file__)["circuit"],
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    variants={"at": "cue"},
    used=halves_used,
    features=cards,
    features_title="What the leaders do",
)
