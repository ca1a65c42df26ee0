"""Figures and findings of P1 to P4."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from dialoc.protocols import protocol_of
from dialoc.results import drawing, published
from dialoc.results.findings import Estimate, Finding, finding
from dialoc.results.runs import Run
from dialoc.results.views import View, stacked

_MEASURES = {
    "cosine": "P1: cosine",
    "cka": "P2: linear CKA",
    "top1": "P3: top-1 agreement",
    "jaccard10": "P3: top-10 Jaccard",
    "js": "P3: Jensen-Shannon (nats)",
    "accuracy": "P4: probe accuracy",
}
_LIKENESSES = {
    "cosine": ("alike by cosine", "cosine"),
    "cka": ("alike by CKA", "CKA"),
    "js": ("predict alike", "Jensen-Shannon divergence"),
}
_ACCURACIES = {
    "accuracy": "probe",
    "accuracy_words": "bag of words",
    "accuracy_embeddings": "embeddings alone",
    "accuracy_length": "token count",
    "accuracy_swapped": "swapped labels",
}


def draw_accuracy(axes: Axes, rows: pd.DataFrame) -> None:
    """One contrast's probes, beside their controls."""
    for (metric, label), colour in zip(_ACCURACIES.items(), drawing.PALETTE, strict=False):
        if len(own := rows[rows["metric"] == metric]):
            dash = "-" if metric == "accuracy" else "--"
            drawing.curve(axes, own, "layer", "value", color=colour, linestyle=dash, label=label)
    axes.set(title=rows["contrast"].iloc[0], xlabel="Layer", ylabel="Held-out accuracy, with 95% interval")


def draw_measure(axes: Axes, table: pd.DataFrame, metric: str, colour: Mapping[str, Any] | None = None) -> None:
    """For each contrast, a measure of its pairs, and dotted that of mismatched sentences."""
    for contrast, rows in table.groupby("contrast", sort=False):
        paired, mismatched = (rows[rows["metric"] == name] for name in (metric, f"{metric}_mismatched"))
        if len(paired):
            drawn = drawing.curve(axes, paired, "layer", "value", color=(colour or {}).get(contrast), label=contrast)
            label = f"{contrast}, mismatched"
            drawing.curve(axes, mismatched, "layer", "value", color=drawn, linestyle=":", label=label)
    axes.set(title=_MEASURES[metric], xlabel="Layer")


def draw_main_measure(axes: Axes, table: pd.DataFrame) -> None:
    """From the table of one of P1 to P4."""
    metrics = set(table["metric"])
    if "accuracy" in metrics:
        draw_accuracy(axes, table)
    else:
        draw_measure(axes, table, next(metric for metric in _LIKENESSES if metric in metrics))


def draw(run: Run) -> None:
    table = run.table("probes")
    colour = drawing.colours(table["contrast"])
    for name, metrics in {"similarity": ["cosine", "cka"], "logit_lens": ["top1", "jaccard10", "js"]}.items():
        title = f"{name.replace('_', ' ').capitalize()} of paired sentences in {run.model_name}"
        with drawing.panels(run, name, title, len(metrics)) as panels:
            for axes, metric in zip(panels, metrics, strict=True):
                draw_measure(axes, table, metric, colour)
            drawing.legend(panels[0], colour, {"paired": "-", "mismatched": ":"})
    title = f"P4: linear probes in {run.model_name}, beside their controls"
    for name, source in {"accuracy": "probes", "transfer": "transfer"}.items():
        if source in run.tables:
            contrasts = run.table(source).groupby("contrast", sort=False)
            with drawing.panels(run, name, title, contrasts.ngroups, sharey=True) as panels:
                for axes, (_, rows) in zip(panels, contrasts, strict=True):
                    draw_accuracy(axes, rows)
                    axes.set_ylabel(axes.get_ylabel() if axes is panels[0] else "")
                drawing.legend(panels[0], drawing.colours(_ACCURACIES.values()))


def _quoted_layers(table: pd.DataFrame) -> Iterator[tuple[str, int, pd.DataFrame]]:
    """For each contrast, the layer of its most accurate probe or else the middle one, and its rows by metric."""
    for contrast, rows in table.groupby("contrast", sort=False):
        accuracy = rows[rows["metric"] == "accuracy"].set_index("layer")["value"]
        layer = accuracy.idxmax() if len(accuracy) else rows["layer"].quantile(0.5, interpolation="lower")
        yield contrast, int(layer), rows[rows["layer"] == layer].set_index("metric")


def _every_probe(run: Run) -> pd.DataFrame:
    return pd.concat([run.table(name) for name in ("probes", "transfer") if name in run.tables], ignore_index=True)


def summary(run: Run) -> pd.DataFrame:
    return pd.DataFrame(
        {"contrast": contrast, "best layer": layer, "probe (95% interval)": f"{Estimate.of(rows.loc['accuracy']):.2f}"}
        | {label: rows["value"].get(metric) for metric, label in list(_ACCURACIES.items())[1:]}
        for contrast, layer, rows in _quoted_layers(_every_probe(run))
    )


def _beats_surface(contrast: str, layer: int, rows: pd.DataFrame, caveat: str) -> Finding:
    """Losing to the words settles the claim. Beating them does not: another surface control may be stronger."""
    lead = Estimate.of(rows.loc["accuracy_over_words"])
    if lead.low > 0:
        verdict = "beats the word baseline, but is not tested against other surface controls"
    elif lead.high < 0:
        verdict = "does not beat the word baseline, and is worse at every layer"
    else:
        verdict = "does not beat the word baseline at any layer"
    wording = (
        "the probe {verdict}. At its best, layer {layer}, it scores {estimate:.2f} against {control_value:.2f} for a "
        "bag of words and {swapped:.2f} with swapped labels; its lead over the words is {lead:.2f}.{caveat}"
    )
    details = {"verdict": verdict, "layer": layer, "swapped": rows["value"]["accuracy_swapped"], "lead": lead}
    accuracy, control = Estimate.of(rows.loc["accuracy"]), ("bag of words", rows["value"]["accuracy_words"])
    found = None if lead.low > 0 else False
    return finding(contrast, "beats surface", wording, accuracy, found=found, control=control, caveat=caveat, **details)


def probe_findings(table: pd.DataFrame, caveat: str = "") -> Iterator[Finding]:
    wording = (
        "at layer {layer}, paired sentences have a {name} of {estimate:.3f}, against {control_value:.3f} for "
        "mismatched ones. The difference is not tested."
    )
    for contrast, layer, rows in _quoted_layers(table):
        if "accuracy" in rows.index:
            yield _beats_surface(contrast, layer, rows, caveat)
        for metric in [metric for metric in _LIKENESSES if metric in rows.index]:
            claim, name = _LIKENESSES[metric]
            estimate, control = Estimate.of(rows.loc[metric]), ("mismatched", rows["value"][f"{metric}_mismatched"])
            yield finding(contrast, claim, wording, estimate, control=control, layer=layer, name=name)


def findings(run: Run) -> Iterator[Finding]:
    parted = " The paper's folds can part a pair, which lowers accuracy and puts swapped labels below chance."
    return probe_findings(_every_probe(run), "" if protocol_of(run.settings["protocol"]).groups_folds else parted)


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


VIEW = View(findings=findings, draw=draw, summary=summary, compare=compare, pools=True, published=published.probes)
