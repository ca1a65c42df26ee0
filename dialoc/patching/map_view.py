"""The layer-by-position map of one pair."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes

from dialoc.patching.layer_claims import map_findings, strongest_tokens, with_labels
from dialoc.patching.layer_view import TRANSFER, VARIANTS
from dialoc.results import Run, View, drawing
from dialoc.results.views import stacked, topics_beside


def draw_map(axes: Axes, table: pd.DataFrame) -> None:
    rows = with_labels(table).assign(token=table["position"].rank(method="dense"))
    drawing.heat_map(axes, rows, "token", "layer", "transfer", TRANSFER)
    labels = rows[rows["layer"] == 0]["label"]
    if not "".join(labels).replace("←", "").isascii():  # between right-to-left words, the arrow would point back
        labels = "\u200e" + labels.str.replace(" ← ", "\u200e ← \u200e")
    axes.set_xticks(range(1, len(labels) + 1), labels, rotation=90)


def draw(run: Run) -> None:
    table, title, by = run.table("patching"), f"Patching single tokens in {run.model_name}", ["contrast", "pair_id"]
    tokens = table.groupby(by)["position"].nunique()
    size = (max(6, 2 + 0.2 * tokens.max()), 5 * len(tokens))
    for axes, pair, rows in drawing.facets(run, "patching", title, table, by, columns=1, rigid=True, size=size):
        draw_map(axes, rows)
        axes.set_title(", pair ".join(pair))


def summary(run: Run) -> pd.DataFrame:
    best = strongest_tokens(run.table("patching"))
    baseline = ["kl_baseline"] if "kl_baseline" in best else ["m_a", "m_b"]
    return best[["contrast", "pair_id", "layer", "position", "label", "transfer", *baseline]]


def compare(runs: Mapping[str, Run], out: Run) -> None:
    table = stacked(runs, "patching")
    out.write_table("comparison", table)
    last = table["position"] == table.groupby(["model", "contrast"])["position"].transform("max")
    last = table["template"].fillna(last).astype(bool) if "template" in table else last
    best = table[~last].groupby(["model", "contrast", "layer", "depth"], sort=False)["transfer"].max().reset_index()
    drawing.by_layer_and_depth(
        out, best, "transfer", "Patching single tokens across models", "The most transfer before the last token"
    )


VIEW = View(
    topic=topics_beside(__file__)["patching-sites"],
    findings=lambda run: map_findings(run.table("patching")),
    draw=draw,
    summary=summary,
    compare=compare,
    variants=VARIANTS,
)
