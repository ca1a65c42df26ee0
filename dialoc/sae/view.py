"""Figures and tables of an SAE run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from dialoc.report import published
from dialoc.results import Finding, Run, View, drawing
from dialoc.results.views import stacked, topics_beside
from dialoc.sae.claims import difference_findings, overlap_findings, reconstructs
from dialoc.stats import SIGNIFICANT

_FEATURES_LISTED = 3
_MOST_FEATURES = 20


def draw_effects(axes: Axes, features: pd.DataFrame) -> None:
    colour = drawing.colours(features["contrast"])
    for contrast, rows in features.groupby("contrast", sort=False):
        found = rows[rows["q"] < SIGNIFICANT]
        style = {"color": colour[contrast], "markersize": 3, "label": contrast}
        axes.plot(found["difference"], found["effect_size"], ".", **style)
    axes.set(
        xlabel="Activation, second variety less first", ylabel="Paired effect size", title="Features with q < 0.05"
    )


def draw_quality(axes: Axes, quality: pd.DataFrame) -> None:
    row = quality.iloc[0]
    shares = {"Explained variance": row.explained_variance, "The same by PCA": row.pca_explained_variance}
    shares |= {"Loss recovered": row.loss_recovered, "Dead features": row.dead}
    axes.barh(list(shares), list(shares.values()), color=[drawing.PALETTE[0], "#BBBBBB", *drawing.PALETTE[2:4]])
    axes.hlines(0, row.explained_variance_low, row.explained_variance_high, color="black")
    axes.set(xlabel="Share, on held-out text", ylim=(len(shares) - 0.5, -0.5))


def draw_sides(axes: Axes, sides: pd.DataFrame) -> None:
    rows = np.arange(len(sides))
    axes.barh(rows - 0.2, sides["mean_a"], 0.4, label="the first variety")
    axes.barh(rows + 0.2, sides["mean_b"], 0.4, label="the second variety", hatch="//")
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
        sizes.set(xlabel="Rank", ylabel="Size of the difference", yscale="log", title="Largest differences")
        drawing.plain_log_ticks(sizes.yaxis)
        draw_effects(effects, features)
        halves = overlap["first"] == overlap["second"]
        labels = (overlap["first"] + "\n" + overlap["second"].where(~halves, "(its two halves)")).tolist()
        shared.barh(labels, overlap["iou"], color=np.where(halves, "#CCCCCC", "#888888"))
        shared.hlines(labels, overlap["swapped_low"], overlap["swapped_high"], color="black")
        shared.set(
            xlabel="Share in common (black: swapped labels)",
            xlim=(0, 1),
            title=f"Overlap of the top {run.settings['top']}",
        )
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
            .agg(lambda listed: " ".join(repr(t[:20]) for t in listed[:4]))
        )
        table[kind] = table["feature"].map(lists)
    return table


def findings(run: Run) -> list[Finding]:
    quality = run.table("quality")
    differing = list(difference_findings(run.table("differences"), sound=not quality["problems"].iloc[0]))
    return [reconstructs(quality), *differing, *overlap_findings(run.table("overlap"), differing)]


def shaded_features(run: Run) -> list[dict[str, Any]]:
    """For the report: each feature's tokens, and the sentences on which it fires most."""
    tokens, sides, found = run.table("feature_tokens"), run.table("feature_sides"), []
    for feature, rows in list(run.table("feature_sentences").groupby("feature", sort=False))[:_MOST_FEATURES]:
        rows = rows.assign(shade=rows["activation"] / rows["activation"].max())
        of_feature = tokens[tokens["feature"] == feature]
        found.append(
            {
                "number": feature,
                "sides": sides[sides["feature"] == feature].to_dict("records"),
                "tokens": {kind: list(each["token"]) for kind, each in of_feature.groupby("kind")},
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
    measures = {
        "explained_variance": "Explained variance",
        "l0": "Active features a token",
        "loss_recovered": "Loss recovered",
    }
    rows = table.drop_duplicates("model")
    with drawing.panels(out, "comparison", "SAEs on held-out text", 3, sharey=True) as panels:
        for axes, (measure, label) in zip(panels, measures.items(), strict=True):
            axes.barh(rows["model"], rows[measure], color=list(drawing.colours(rows["model"]).values()))
            axes.set_xlabel(label)


VIEW = View(
    topic=topics_beside(__file__)["sae"],
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    pools=True,
    title="SAE",
    features=shaded_features,
    published=published.sae,
)
