"""Figures and findings of an SAE run."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from dialoc.results import drawing
from dialoc.results.runs import Run
from dialoc.results.views import measure_of, stacked, with_interval

_FEATURES_LISTED = 3


def draw(run: Run) -> None:
    features, overlap = run.table("features"), run.table("overlap")
    colour = drawing.colours(features["contrast"])
    with drawing.panels(
        run, "features", f"SAE features at {run.record['point']} of {run.model_name}", 3, height=3.2
    ) as (sizes, effects, shared):
        for (contrast, rows), control in zip(
            features.groupby("contrast", sort=False), run.table("differences")["max_swapped"], strict=True
        ):
            top = rows.nsmallest(run.settings["top"], "rank")
            sizes.plot(top["rank"], top["difference"].abs(), color=colour[contrast])
            sizes.axhline(control, color=colour[contrast], linestyle=":", linewidth=1)
            found = rows[rows["q"] < 0.05]
            effects.plot(found["difference"], found["effect_size"], ".", color=colour[contrast], markersize=3)
        sizes.set(xlabel="Rank", ylabel="|Difference|", yscale="log", title="Largest differences")
        drawing.plain_log_ticks(sizes.yaxis)
        effects.set(xlabel="Difference, b - a", ylabel="Paired effect size", title="Features with q < 0.05")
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


def findings(run: Run) -> list[str]:
    quality = run.table("quality").iloc[0]
    loss = f" Spliced in, it recovers {quality.loss_recovered:.2f} of the loss." * bool(
        pd.notna(quality.loss_recovered)
    )
    pca = f"; as many principal components explain {quality.pca_explained_variance:.2f}" * bool(
        pd.notna(quality.pca_explained_variance)
    )
    sentences = [
        f"On held-out text the SAE explains {with_interval(measure_of(quality, 'explained_variance'))} of the "
        "variance with "
        f"{quality.l0:.0f} active features a token{pca}. {quality.dead:.1%} of its features never fire there.{loss}"
    ]
    if quality.problems:
        sentences.append(f"This SAE is too poor to interpret: {quality.problems}.")
    for row in run.table("differences").itertuples():
        sentences.append(
            f"{row.contrast}: {row.significant} features differ at a false-discovery rate of 5%. "
            "The largest difference is "
            f"{row.max_difference:.3g} and the mean {row.mean_difference:.3g}, against {row.max_swapped:.3g} and "
            f"{row.mean_swapped:.3g} with swapped labels."
        )
    overlap = run.table("overlap")
    halves = overlap[overlap["first"] == overlap["second"]].set_index("first")["iou"]
    for _, row in overlap[overlap["first"] != overlap["second"]].iterrows():
        sentences.append(
            f"{row['first']} and {row['second']}: their top {row.top} features overlap by {row.iou:.2f}, against "
            f"{with_interval(measure_of(row, 'swapped'))} with swapped labels, and {halves[row['first']]:.2f} and "
            f"{halves[row['second']]:.2f} between halves of each."
        )
    return sentences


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
