"""The layer-by-position map of one pair."""

from collections.abc import Iterator, Mapping

import pandas as pd
from matplotlib.axes import Axes

from dialoc.results import drawing
from dialoc.results.explanations import TOPICS
from dialoc.results.findings import Estimate, Finding, finding
from dialoc.results.patching import TRANSFER, VARIANTS
from dialoc.results.runs import Run
from dialoc.results.views import View, stacked


def _labelled(table: pd.DataFrame) -> pd.DataFrame:
    own, source = (table[name].str.strip() for name in ("token", "source_token"))
    return table.assign(label=own.where(own == source, own + " ← " + source))


def draw_map(axes: Axes, table: pd.DataFrame) -> None:
    rows = _labelled(table).assign(token=table["position"].rank(method="dense"))
    drawing.heat_map(axes, rows, "token", "layer", "transfer", TRANSFER)
    labels = rows[rows["layer"] == 0]["label"]
    if not "".join(labels).replace("←", "").isascii():  # between right-to-left words, the arrow would point back
        labels = "\u200e" + labels.str.replace(" ← ", "\u200e ← \u200e")
    axes.set_xticks(range(1, len(labels) + 1), labels, rotation=90)


def draw(run: Run) -> None:
    pairs = run.table("patching").groupby(["contrast", "pair_id"], sort=False)
    size = (max(6, 2 + 0.2 * pairs["position"].nunique().max()), 5 * pairs.ngroups)
    title = f"Patching single tokens in {run.model_name}"
    with drawing.figure(run, "patching", title, pairs.ngroups, size=size) as grid:
        for (axes,), ((contrast, pair_id), rows) in zip(grid, pairs, strict=True):
            draw_map(axes, rows)
            axes.set_title(f"{contrast}, pair {pair_id}")


def _strongest(table: pd.DataFrame) -> pd.DataFrame:
    """Each contrast's strongest site before the last token, which always reaches 1. A template's are none."""
    table = _labelled(table[~table["template"]] if "template" in table else table).dropna(subset="transfer")
    earlier = ("template" in table) | (table["position"] < table.groupby("contrast")["position"].transform("max"))
    return table.assign(earlier=earlier).sort_values(["earlier", "transfer"]).groupby("contrast").tail(1)


def summary(run: Run) -> pd.DataFrame:
    best = _strongest(run.table("patching"))
    baseline = ["kl_baseline"] if "kl_baseline" in best else ["m_a", "m_b"]
    return best[["contrast", "pair_id", "layer", "position", "label", "transfer", *baseline]]


def map_findings(table: pd.DataFrame) -> Iterator[Finding]:
    for row in _strongest(table).itertuples():
        wording = "in pair {row.pair_id}, " if "pair_id" in table else ""
        among = "the text's tokens" if "template" in table else "those before the last token"
        wording += f"position {{row.position}} ({{row.label}}) transfers most of {among}: "
        wording += "{value:.2f} at layer {row.layer}, of "
        in_kl = "kl_baseline" in table
        wording += (
            "a baseline KL of {row.kl_baseline:.2g} nats." if in_kl else "a change from {row.m_a:.2f} to {row.m_b:.2f}."
        )
        wording += " One pair is too little for a test."
        yield finding(row.contrast, "site transfers", wording, Estimate(row.transfer), row=row)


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
    topic=TOPICS["patching-sites"],
    findings=lambda run: map_findings(run.table("patching")),
    draw=draw,
    summary=summary,
    compare=compare,
    variants=VARIANTS,
)
