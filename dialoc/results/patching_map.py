"""The layer-by-position map of one pair."""

from collections.abc import Mapping

import pandas as pd

from dialoc.results import drawing
from dialoc.results.runs import Run
from dialoc.results.views import stacked


def _labelled(table: pd.DataFrame) -> pd.DataFrame:
    own, source = (table[name].str.strip() for name in ("token", "source_token"))
    return table.assign(label=own.where(own == source, own + " ← " + source))


def draw(run: Run) -> None:
    pairs = _labelled(run.table("patching")).groupby(["contrast", "pair_id"], sort=False)
    size = (max(6, 2 + 0.2 * pairs["position"].nunique().max()), 5 * pairs.ngroups)
    with drawing.figure(
        run, "patching", f"Patching single tokens in {run.model_name}", pairs.ngroups, size=size
    ) as grid:
        for (axes,), ((contrast, pair_id), rows) in zip(grid, pairs, strict=True):
            drawing.heat_map(
                axes, rows.assign(token=rows["position"].rank(method="dense")), "token", "layer", "transfer", "Transfer"
            )
            labels = rows[rows["layer"] == 0]["label"]
            axes.set_xticks(range(1, len(labels) + 1), labels, rotation=90)
            axes.set_title(f"{contrast}, pair {pair_id}")


def summary(run: Run) -> pd.DataFrame:
    """The strongest site before the last token, which always reaches 1."""
    table = _labelled(run.table("patching"))
    earlier = table["position"] < table.groupby("contrast")["position"].transform("max")
    best = table.assign(earlier=earlier).sort_values(["earlier", "transfer"]).groupby("contrast").tail(1)
    return best[["contrast", "pair_id", "layer", "position", "label", "transfer", "kl_baseline"]]


def findings(run: Run) -> list[str]:
    return [
        f"{row.contrast}, pair {row.pair_id}: before the last token, position {row.position} ({row.label}) transfers "
        f"most, {row.transfer:.2f} at layer {row.layer}, of a baseline KL of {row.kl_baseline:.2g} nats. "
        "One pair has no interval."
        for row in summary(run).itertuples()
    ]


def compare(runs: Mapping[str, Run], out: Run) -> None:
    table = stacked(runs, "patching")
    out.write_table("comparison", table)
    last = table["position"] == table.groupby(["model", "contrast"])["position"].transform("max")
    best = table[~last].groupby(["model", "contrast", "layer", "depth"], sort=False)["transfer"].max().reset_index()
    drawing.by_layer_and_depth(
        out, best, "transfer", "Patching single tokens across models", "The most transfer before the last token"
    )
