"""Figures and findings of an SAE run."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from dialoc.results import drawing, published
from dialoc.results.findings import SIGNIFICANT, Estimate, Finding, finding
from dialoc.results.runs import Run
from dialoc.results.views import View, stacked

_FEATURES_LISTED = 3
_MOST_FEATURES = 20


def draw_effects(axes: Axes, features: pd.DataFrame) -> None:
    colour = drawing.colours(features["contrast"])
    for contrast, rows in features.groupby("contrast", sort=False):
        found = rows[rows["q"] < SIGNIFICANT]
        style = {"color": colour[contrast], "markersize": 3, "label": contrast}
        axes.plot(found["difference"], found["effect_size"], ".", **style)
    axes.set(xlabel="Difference, b - a", ylabel="Paired effect size", title="Features with q < 0.05")


def draw_quality(axes: Axes, quality: pd.DataFrame) -> None:
    row = quality.iloc[0]
    shares = {"Explained variance": row.explained_variance, "The same by PCA": row.pca_explained_variance}
    shares |= {"Loss recovered": row.loss_recovered, "Dead features": row.dead}
    axes.barh(list(shares), list(shares.values()), color=[drawing.PALETTE[0], "#BBBBBB", *drawing.PALETTE[2:4]])
    axes.hlines(0, row.explained_variance_low, row.explained_variance_high, color="black")
    axes.set(xlabel="Share, on held-out text", ylim=(len(shares) - 0.5, -0.5))


def draw_sides(axes: Axes, sides: pd.DataFrame) -> None:
    rows = np.arange(len(sides))
    axes.barh(rows - 0.2, sides["mean_a"], 0.4, label="side a")
    axes.barh(rows + 0.2, sides["mean_b"], 0.4, label="side b")
    axes.set_yticks(rows, sides["contrast"] + ", feature " + sides["feature"].astype(str))
    axes.set(xlabel="Mean activation", ylim=(len(rows) - 0.5, -0.5))


def draw(run: Run) -> None:
    features, overlap = run.table("features"), run.table("overlap")
    colour, controls = drawing.colours(features["contrast"]), run.table("differences")["max_swapped"]
    title = f"SAE features at {run.record['point']} of {run.model_name}"
    with drawing.panels(run, "features", title, 3, height=3.2) as (sizes, effects, shared):
        for (contrast, rows), control in zip(features.groupby("contrast", sort=False), controls, strict=True):
            top = rows.nsmallest(run.settings["top"], "rank")
            sizes.plot(top["rank"], top["difference"].abs(), color=colour[contrast])
            sizes.axhline(control, color=colour[contrast], linestyle=":", linewidth=1)
        sizes.set(xlabel="Rank", ylabel="|Difference|", yscale="log", title="Largest differences")
        drawing.plain_log_ticks(sizes.yaxis)
        draw_effects(effects, features)
        halves = overlap["first"] == overlap["second"]
        labels = (overlap["first"] + "\n" + overlap["second"].where(~halves, "(its two halves)")).tolist()
        shared.barh(labels, overlap["iou"], color=np.where(halves, "#CCCCCC", "#888888"))
        shared.hlines(labels, overlap["swapped_low"], overlap["swapped_high"], color="black")
        shared.set(xlabel="IoU (black: swapped labels)", xlim=(0, 1), title=f"Overlap of the top {run.settings['top']}")
        shared.tick_params(axis="y", labelsize=7)
        shared.invert_yaxis()
        drawing.legend(sizes, colour, {"largest with swapped labels": ":"})


def summary(run: Run) -> pd.DataFrame:
    """Each contrast's most consistent features."""
    features, tokens = run.table("features"), run.table("feature_tokens")
    best = features.assign(size=features["effect_size"].abs()).sort_values("size", ascending=False, kind="stable")
    best = (
        best.groupby("contrast")
        .head(min(_FEATURES_LISTED, run.settings["read"]))
        .sort_values("contrast", kind="stable")
    )
    table = best[["contrast", "feature", "rank", "difference", "effect_size", "q"]].assign(
        prefers=np.where(best["difference"] > 0, "b", "a")
    )
    for kind in ("fires", "promotes"):
        lists = (
            tokens[tokens["kind"] == kind]
            .groupby("feature")["token"]
            .agg(lambda own: " ".join(repr(t[:20]) for t in own[:4]))
        )
        table[kind] = table["feature"].map(lists)
    return table


def quality_findings(quality: pd.DataFrame) -> Iterator[Finding]:
    row = quality.iloc[0]
    wording = (
        "On held-out text the SAE explains {estimate:.2f} of the variance with {row[l0]:.0f} active features a token"
    )
    if pd.notna(row.pca_explained_variance):
        wording += "; as many principal components explain {control_value:.2f}"
    wording += ". {row[dead]:.1%} of its features never fire there."
    if pd.notna(row.loss_recovered):
        wording += " Spliced in, it recovers {row[loss_recovered]:.2f} of the loss."
    wording += " These measures are not tested."
    if row.problems:
        wording += " This SAE is too poor to interpret: {row[problems]}."
    explained, control = Estimate.of(row, "explained_variance"), ("principal components", row.pca_explained_variance)
    yield finding("", "reconstructs", wording, explained, control=control, row=row)


def difference_findings(differences: pd.DataFrame) -> Iterator[Finding]:
    wording = (
        "{row.significant} features differ at a false-discovery rate of 5%. The largest difference is {value:.3g} and "
        "the mean {row.mean_difference:.3g}, against {control_value:.3g} and {row.mean_swapped:.3g} with swapped "
        "labels."
    )
    for row in differences.itertuples():
        largest, control = Estimate(row.max_difference), ("swapped labels", row.max_swapped)
        found = row.significant > 0
        yield finding(row.contrast, "features differ", wording, largest, found=found, control=control, row=row)


def side_findings(sides: pd.DataFrame) -> Iterator[Finding]:
    wording = (
        "feature {feature} has a mean of {value:.3g} on side b and {control_value:.3g} on side a. The difference is "
        "not tested here."
    )
    for row in sides.itertuples():
        control = ("side a", row.mean_a)
        yield finding(
            row.contrast, "feature leans", wording, Estimate(row.mean_b), control=control, feature=row.feature
        )


def findings(run: Run) -> Iterator[Finding]:
    yield from quality_findings(run.table("quality"))
    yield from difference_findings(run.table("differences"))
    overlap = run.table("overlap")
    halves = overlap[overlap["first"] == overlap["second"]].set_index("first")["iou"]
    wording = (
        "their top {top} features overlap by {value:.2f}, against {swapped:.2f} with swapped labels, and "
        "{halves[0]:.2f} and {halves[1]:.2f} between halves of each. The difference is not tested."
    )
    for _, row in overlap[overlap["first"] != overlap["second"]].iterrows():
        names = [row["first"], row["second"]]
        details = {"top": row.top, "swapped": Estimate.of(row, "swapped"), "halves": halves[names].tolist()}
        control = ("swapped labels", row.swapped)
        yield finding(" and ".join(names), "features shared", wording, Estimate(row.iou), control=control, **details)


def shaded_features(run: Run) -> list[dict[str, Any]]:
    """For the report: each feature's tokens, and the sentences on which it fires most."""
    tokens, sides, found = run.table("feature_tokens"), run.table("feature_sides"), []
    for feature, rows in list(run.table("feature_sentences").groupby("feature", sort=False))[:_MOST_FEATURES]:
        rows = rows.assign(shade=rows["activation"] / rows["activation"].max())
        own = tokens[tokens["feature"] == feature]
        found.append(
            {
                "number": feature,
                "sides": sides[sides["feature"] == feature].to_dict("records"),
                "tokens": {kind: list(each["token"]) for kind, each in own.groupby("kind")},
                "sentences": [sentence.to_dict("records") for _, sentence in rows.groupby("example")],
            }
        )
    return found


def compare(runs: Mapping[str, Run], out: Run) -> None:
    """Feature numbers mean nothing across SAEs, so only their measures are compared."""
    table = stacked(runs, "quality").merge(stacked(runs, "differences"))
    out.write_table("comparison", table)
    out.write_table(
        "summary", table[["model", "contrast", "explained_variance", "l0", "loss_recovered", "significant"]]
    )
    measures = {"explained_variance": "Explained variance", "l0": "L0", "loss_recovered": "Loss recovered"}
    rows = table.drop_duplicates("model")
    with drawing.panels(out, "comparison", "SAEs on held-out text", 3, sharey=True) as panels:
        for axes, (measure, label) in zip(panels, measures.items(), strict=True):
            axes.barh(rows["model"], rows[measure], color=list(drawing.colours(rows["model"]).values()))
            axes.set_xlabel(label)


VIEW = View(
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    pools=True,
    title="SAE",
    details=("overlap", "quality", "differences"),
    features=shaded_features,
    published=published.sae,
)
