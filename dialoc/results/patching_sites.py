"""Figures and findings of patching at decision points, or of a block's parts."""

from collections.abc import Mapping

import pandas as pd

from dialoc.results import drawing
from dialoc.results.patching import compare_curves
from dialoc.results.runs import Run
from dialoc.results.views import layer_with_interval, stacked, with_interval

_EVERY_WORD = "(all)"  # as `dialoc.patching` writes it; importing that would load torch
_WORD_PAIRS_DRAWN = 6
_PARTS = {"resid": "block outputs", "attn": "attention outputs", "mlp": "MLP outputs", "head": "heads"}


def _valued(curves: pd.DataFrame) -> pd.DataFrame:
    return curves.rename(columns={"mean": "value", "transfer": "value"})


def _overall(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["words"] == _EVERY_WORD] if "words" in table else table


def _readable(run: Run) -> pd.DataFrame:
    """The curves whose denominator, the gap between the sides, is clearly above 0. The others are ratios of noise."""
    curves = _valued(run.table("curves"))
    if "preferences" not in run.tables:
        return curves[:0].assign(words="")
    return curves.merge(run.table("preferences").query("gap_low > 0")[["contrast", "words"]])


def _title(run: Run) -> str:
    place = "decision points" if run.settings["at"] == "decision" else "the last token"
    return f"Patching {_PARTS[run.settings['component']]} at {place}"


def draw(run: Run) -> None:
    curves, readable = _valued(run.table("curves")), _readable(run)
    null = _overall(_valued(run.table("null_curves"))) if "null_curves" in run.tables else curves[:0]
    contrasts, heads = curves.groupby("contrast", sort=False), "head" in curves
    title = f"{_title(run)} in {run.model_name}"
    with drawing.panels(run, "patching", title, contrasts.ngroups, height=4.6 if heads else 4.2) as panels:
        for axes, (contrast, rows) in zip(panels, contrasts, strict=True):
            axes.set_title(contrast)
            if heads:
                drawing.heat_map(axes, _overall(rows), "head", "layer", "value", "Transfer")
                continue
            frequent = [
                name for name in readable[readable["contrast"] == contrast]["words"].unique() if name != _EVERY_WORD
            ]
            for name, colour in drawing.colours(frequent[:_WORD_PAIRS_DRAWN]).items():
                own = rows[rows["words"] == name]
                drawing.curve(axes, own, "layer", "value", band=False, color=colour, linewidth=0.9, label=name)
            drawing.curve(axes, _overall(rows), "layer", "value", color="black", label="all, with 95% interval")
            if len(null):
                own = null[null["contrast"] == contrast]
                drawing.curve(axes, own, "layer", "value", color=drawing.GREY, linestyle=":", label="null")
            axes.set(xlabel="Patched layer", ylabel="Transfer")
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=2)


def _strongest(run: Run) -> pd.DataFrame:
    """Each contrast's site with the most transfer, and the null's there."""
    curves = _overall(_valued(run.table("curves")))
    best = curves.loc[curves.groupby("contrast", sort=False)["value"].idxmax()]
    keys = [name for name in ("contrast", "layer", "head") if name in best]
    if "null_curves" in run.tables:
        best = best.merge(
            _overall(_valued(run.table("null_curves")))[[*keys, "value"]].rename(columns={"value": "null"})
        )
    sites = "layer " + best["layer"].astype(str) + (" head " + best["head"].astype(str) if "head" in best else "")
    return best.assign(site=sites)


def summary(run: Run) -> pd.DataFrame:
    if "preferences" not in run.tables:
        best = _strongest(run)
        table = best[["contrast", "site", *(["null"] if "null" in best else [])]]
        return table.assign(**{"transfer (95% interval)": best.apply(with_interval, axis=1)})
    shares = run.table("preferences").rename(columns={"share": "value"})
    table = shares[["contrast", "words", "points"]].assign(
        **{"m_b > m_a (95% interval)": shares.apply(with_interval, axis=1), "mean gap": shares["gap"]}
    )
    if run.settings["component"] == "resid":
        halves = _readable(run).query("value >= 0.5").groupby(["contrast", "words"])["layer"].min()
        table = table.join(halves.astype("Int64").rename("50% layer"), on=["contrast", "words"])
    return table


def findings(run: Run) -> list[str]:
    sentences, unclear = [], []
    for _, row in _overall(run.table("preferences")).iterrows() if "preferences" in run.tables else ():
        share = pd.Series({"value": row.share, "low": row.low, "high": row.high})
        gap = pd.Series({"value": row.gap, "low": row.gap_low, "high": row.gap_high})
        sentences.append(
            f"{row.contrast}: the context favours its own side's form in a share of {with_interval(share)} of "
            f"{row.points} decision points, where one half is chance, and by {with_interval(gap)} logits on average; "
            f"{sum(run.record['passed_over'][row.contrast].values())} other differing words give no point."
        )
        if row.low <= 0.5 or row.gap_low <= 0:
            unclear.append(row.contrast)
            sentences[-1] += " That is no clear preference, so do not read the curve."
    if "commit_layers" in run.tables:
        # The last layer transfers everything by construction, so the strongest site would say nothing.
        halves = run.table("commit_layers").query("threshold == 0.5")
        return sentences + [_halfway(run, row) for _, row in halves.iterrows() if row.contrast not in unclear]
    for _, row in _strongest(run).iterrows():
        null = f", against {row.null:.2f} from an unrelated sentence" if "null" in row else ""
        sentences.append(
            f"{row.contrast}: of all {_PARTS[run.settings['component']]}, {row.site} transfers most: "
            f"{with_interval(row)}{null}. The interval does not allow for its having been picked."
        )
    return sentences


def _halfway(run: Run, commit: pd.Series) -> str:
    sentence = f"{commit.contrast}: half of that preference transfers at layer {layer_with_interval(commit)}."
    if "null_curves" not in run.tables or pd.isna(commit.layer):
        return sentence
    null = _overall(_valued(run.table("null_curves"))).set_index(["contrast", "layer"])
    return f"{sentence} An unrelated sentence transfers {with_interval(null.loc[commit.contrast, commit.layer])} there."


def compare(runs: Mapping[str, Run], out: Run) -> None:
    curves, title = _overall(_valued(stacked(runs, "curves"))), f"{_title(next(iter(runs.values())))} across models"
    if all("commit_layers" in run.tables for run in runs.values()):
        compare_curves(runs, out, title, curves, "value")
    else:
        out.write_table("comparison", curves)
        best = curves.loc[curves.groupby(["model", "contrast", "layer"], sort=False)["value"].idxmax()]
        drawing.by_layer_and_depth(out, best, "value", title, "The most transfer in the layer")
