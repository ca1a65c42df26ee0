"""Figures and findings of P1 to P4."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from dialoc.results import drawing
from dialoc.results.runs import Run
from dialoc.results.views import stacked, with_interval

_MEASURES = {
    "cosine": "P1: cosine",
    "cka": "P2: linear CKA",
    "top1": "P3: top-1 agreement",
    "jaccard10": "P3: top-10 Jaccard",
    "js": "P3: Jensen-Shannon (nats)",
    "accuracy": "P4: probe accuracy",
}
_ACCURACIES = {
    "accuracy": "probe",
    "accuracy_words": "bag of words",
    "accuracy_embeddings": "embeddings alone",
    "accuracy_length": "token count",
    "accuracy_swapped": "swapped labels",
}


def _draw_accuracy(run: Run, table: pd.DataFrame, name: str) -> None:
    contrasts = table.groupby("contrast", sort=False)
    colour = drawing.colours(_ACCURACIES.values())
    title = f"P4: linear probes in {run.model_name}, beside their controls"
    with drawing.panels(run, name, title, contrasts.ngroups, sharey=True) as panels:
        for axes, (contrast, rows) in zip(panels, contrasts, strict=True):
            for metric, label in _ACCURACIES.items():
                dash = "-" if metric == "accuracy" else "--"
                drawing.curve(
                    axes, rows[rows["metric"] == metric], "layer", "value", color=colour[label], linestyle=dash
                )
            axes.set(title=contrast, xlabel="Layer")
        panels[0].set_ylabel("Held-out accuracy, with 95% interval")
        drawing.legend(panels[0], colour)


def draw(run: Run) -> None:
    table = run.table("probes")
    colour = drawing.colours(table["contrast"])
    for name, metrics in {"similarity": ["cosine", "cka"], "logit_lens": ["top1", "jaccard10", "js"]}.items():
        title = f"{name.replace('_', ' ').capitalize()} of paired sentences in {run.model_name}"
        with drawing.panels(run, name, title, len(metrics)) as panels:
            for axes, metric in zip(panels, metrics, strict=True):
                for (contrast, own), rows in table.groupby(["contrast", "metric"], sort=False):
                    if own.removesuffix("_mismatched") == metric:
                        dash = "-" if own == metric else ":"
                        drawing.curve(axes, rows, "layer", "value", color=colour[contrast], linestyle=dash)
                axes.set(title=_MEASURES[metric], xlabel="Layer")
            drawing.legend(panels[0], colour, {"paired": "-", "mismatched": ":"})
    _draw_accuracy(run, table, "accuracy")
    if "transfer" in run.tables:
        _draw_accuracy(run, run.table("transfer"), "transfer")


def _best_layers(run: Run) -> list[tuple[str, int, pd.DataFrame]]:
    """For each contrast, the layer of its most accurate probe, and that layer's rows by metric."""
    table = pd.concat([run.table(name) for name in ("probes", "transfer") if name in run.tables], ignore_index=True)
    best = []
    for contrast, rows in table.groupby("contrast", sort=False):
        layer = rows["layer"][rows[rows["metric"] == "accuracy"]["value"].idxmax()]
        best.append((contrast, layer, rows[rows["layer"] == layer].set_index("metric")))
    return best


def summary(run: Run) -> pd.DataFrame:
    return pd.DataFrame(
        {"contrast": contrast, "best layer": layer, "probe (95% interval)": with_interval(rows.loc["accuracy"])}
        | {label: rows["value"].get(metric) for metric, label in list(_ACCURACIES.items())[1:]}
        for contrast, layer, rows in _best_layers(run)
    )


def findings(run: Run) -> list[str]:
    sentences = []
    for contrast, layer, rows in _best_layers(run):
        lead, value = rows.loc["accuracy_over_words"], rows["value"]
        if lead["low"] > 0:
            verdict = "beats the word baseline"
        elif lead["high"] < 0:
            verdict = "does not beat the word baseline, and is worse at every layer"
        else:
            verdict = "does not beat the word baseline at any layer"
        sentences.append(
            f"{contrast}: the probe {verdict}. At its best, layer {layer}, it scores "
            f"{with_interval(rows.loc['accuracy'])} against {value['accuracy_words']:.2f} for a bag of words and "
            f"{value['accuracy_swapped']:.2f} with swapped labels; its lead over the words is {with_interval(lead)}."
        )
        if "cosine" in value:
            sentences.append(
                f"{contrast}: at that layer, paired sentences have cosine {with_interval(rows.loc['cosine'], 3)} "
                f"against {value['cosine_mismatched']:.3f} for mismatched ones, and CKA "
                f"{with_interval(rows.loc['cka'])} against {value['cka_mismatched']:.2f}."
            )
    if run.settings["protocol"] == "paper":
        sentences.append(
            "The paper's folds can part a pair, which lowers accuracy and puts swapped labels below chance."
        )
    return sentences


def compare(runs: Mapping[str, Run], out: Run) -> None:
    table = stacked(runs, "probes")
    out.write_table("comparison", table)
    colour, dash = drawing.colours(table["contrast"]), drawing.dashes(runs)
    with drawing.panels(out, "comparison", "P1 to P4 across models", len(_MEASURES)) as panels:
        for axes, (metric, title) in zip(panels, _MEASURES.items(), strict=True):
            control = "accuracy_words" if metric == "accuracy" else f"{metric}_mismatched"
            for (model, contrast, own), rows in table.groupby(["model", "contrast", "metric"], sort=False):
                if own in (metric, control):
                    style: dict[str, Any] = {"linewidth": 0.7, "alpha": 0.6, "band": False} if own == control else {}
                    drawing.curve(axes, rows, "depth", "value", color=colour[contrast], linestyle=dash[model], **style)
            axes.set(
                title=f"{title}\nthin: {'bag of words' if metric == 'accuracy' else 'mismatched'}",
                xlabel="Relative depth",
            )
        drawing.legend(panels[0], colour, dash)
