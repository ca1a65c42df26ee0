"""Figures and tables of P1 to P4."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from dialoc.probes.probe_claims import ACCURACIES, LIKENESSES, probe_findings, quoted_layers
from dialoc.protocols import protocol_of
from dialoc.report import published
from dialoc.results import Estimate, Finding, Run, View, drawing
from dialoc.results.views import stacked, topics_beside

_MEASURES = {
    "cosine": "Cosine of the activations (P1)",
    "cka": "Linear CKA (P2)",
    "top1": "Same likeliest next token (P3)",
    "jaccard10": "Overlap of the ten likeliest (P3)",
    "js": "Jensen-Shannon divergence (P3)",
    "accuracy": "Probe accuracy (P4)",
}


def draw_accuracy(axes: Axes, rows: pd.DataFrame) -> None:
    """One contrast's probes, beside their controls."""
    for (metric, label), colour in zip(ACCURACIES.items(), drawing.PALETTE, strict=False):
        if len(of_metric := rows[rows["metric"] == metric]):
            style: dict[str, Any] = {"linewidth": 2.4, "label": label}
            if metric != "accuracy":  # six bands would hide each other
                style = {"linestyle": "--", "linewidth": 1.1, "band": False, "label": f"control: {label}"}
            drawing.curve(axes, of_metric, "layer", "value", color=colour, **style)
    axes.axhline(0.5, color="black", linewidth=0.6, zorder=1)
    axes.set(title=rows["contrast"].iloc[0], xlabel="Layer", ylabel="Share guessed rightly, with 95% interval")


def draw_measure(axes: Axes, table: pd.DataFrame, metric: str, colour: Mapping[str, Any] | None = None) -> None:
    """For each contrast, a measure of its pairs, and dotted that of mismatched sentences."""
    for contrast, rows in table.groupby("contrast", sort=False):
        paired, mismatched = (rows[rows["metric"] == name] for name in (metric, f"{metric}_mismatched"))
        if len(paired):
            drawn = drawing.curve(axes, paired, "layer", "value", color=(colour or {}).get(contrast), label=contrast)
            label = f"{contrast}, mismatched"
            drawing.curve(axes, mismatched, "layer", "value", color=drawn, linestyle=":", label=label)
    axes.set(title=_MEASURES[metric], xlabel="Layer", ylabel="Difference" if metric == "js" else "Likeness")


def draw_main_measure(axes: Axes, table: pd.DataFrame) -> None:
    """From the table of one of P1 to P4."""
    metrics = set(table["metric"])
    if "accuracy" in metrics:
        draw_accuracy(axes, table)
    else:
        draw_measure(axes, table, next(metric for metric in LIKENESSES if metric in metrics))


def draw(run: Run) -> None:
    table = run.table("probes")
    colour = drawing.colours(table["contrast"])
    for name, metrics in {"similarity": ["cosine", "cka"], "logit_lens": ["top1", "jaccard10", "js"]}.items():
        title = f"{name.replace('_', ' ').capitalize()} of paired sentences in {run.model_name}"
        with drawing.panels(run, name, title, len(metrics)) as panels:
            for axes, metric in zip(panels, metrics, strict=True):
                draw_measure(axes, table, metric, colour)
            drawing.legend(panels[0], colour, {"paired": "-", "mismatched": ":"})
    title = f"Reading the variety from {run.model_name}, beside the controls"
    for name, source in {"accuracy": "probes", "transfer": "transfer"}.items():
        if source in run.tables:
            contrasts = run.table(source).groupby("contrast", sort=False)
            with drawing.panels(run, name, title, contrasts.ngroups, height=3.4, sharey=True) as panels:
                for axes, (_, rows) in zip(panels, contrasts, strict=True):
                    draw_accuracy(axes, rows)
                    axes.set_ylabel(axes.get_ylabel() if axes is panels[0] else "")
                panels[0].figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)


def _every_probe(run: Run) -> pd.DataFrame:
    return pd.concat([run.table(name) for name in ("probes", "transfer") if name in run.tables], ignore_index=True)


def summary(run: Run) -> pd.DataFrame:
    return pd.DataFrame(
        {"contrast": contrast, "best layer": layer, "probe (95% interval)": f"{Estimate.of(rows.loc['accuracy']):.2f}"}
        | {label: rows["value"].get(metric) for metric, label in list(ACCURACIES.items())[1:]}
        for contrast, layer, rows in quoted_layers(_every_probe(run))
    )


def findings(run: Run) -> Iterator[Finding]:
    parted = " The paper's folds can part a pair, which lowers accuracy and puts swapped labels below chance."
    return probe_findings(_every_probe(run), "" if protocol_of(run.settings["protocol"]).groups_folds else parted)


def compare(runs: Mapping[str, Run], out: Run) -> None:
    table = stacked(runs, "probes")
    out.write_table("comparison", table)
    colour, dash = drawing.colours(runs), drawing.dashes(table["contrast"])
    surface = table[table["metric"].isin(ACCURACIES.keys() - {"accuracy", "accuracy_swapped"})]
    strongest = surface.loc[surface.groupby(["model", "contrast", "layer"])["value"].idxmax()]
    table = pd.concat([table, strongest.assign(metric="surface")])
    with drawing.panels(out, "comparison", "Likeness and probes across models", len(_MEASURES)) as panels:
        for axes, (metric, title) in zip(panels, _MEASURES.items(), strict=True):
            control = "surface" if metric == "accuracy" else f"{metric}_mismatched"
            for (model, contrast, name), rows in table.groupby(["model", "contrast", "metric"], sort=False):
                if name in (metric, control):
                    style: dict[str, Any] = {"linewidth": 0.7, "alpha": 0.6, "band": False} if name == control else {}
                    drawing.curve(axes, rows, "depth", "value", color=colour[model], linestyle=dash[contrast], **style)
            axes.set(
                title=f"{title}\nthin: {'the strongest surface control' if metric == 'accuracy' else 'mismatched'}",
                xlabel="Relative depth",
            )
        drawing.legend(panels[0], colour, dash)


VIEW = View(
    topic=topics_beside(__file__)["probes"],
    findings=findings,
    draw=draw,
    summary=summary,
    compare=compare,
    pools=True,
    published=published.probes,
)
