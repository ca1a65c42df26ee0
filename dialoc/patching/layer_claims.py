"""The claims of patching at a sentence's last token, and of one pair's map."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from dialoc.patching.claims import commits, site_transfers
from dialoc.results import Estimate, Finding, claim, verdict
from dialoc.results.findings import finding, too_few
from dialoc.stats import FEWEST_UNITS, SIGNIFICANT, number


@commits.also
def _apart_from_null(row: pd.Series, no_null: str) -> Finding:
    layer, later, found = Estimate.of(row, "layer"), Estimate(), None
    measured = "Half of the prediction transfers at layer {layer:layer}"
    kl = "The median baseline KL is {row[kl_baseline_median]:.2g} nats."
    details: dict[str, Any] = {"layer": layer, "row": row}
    if pd.isna(row.get("units")):
        wording = f"untested, as {no_null}, and any two sentences reach full transfer. {measured}. {kl}"
    else:
        details["null"] = Estimate(*map(number, row[["null_layer", "null_low", "null_high"]]))
        measured += ", and from an unrelated sentence at layer {null:layer}"
        if row.units < FEWEST_UNITS:
            details["too_few"], later = too_few(row.units), Estimate(row.difference)
            wording = f"whether it commits apart from the null is untested: {{too_few}}. {measured}. {kl}"
        else:
            later = Estimate.of(row, "difference")
            found = later.low > 0 or later.high < 0
            when = "neither clearly earlier nor later" if not found else "later" if later.low > 0 else "earlier"
            wording = f"the model commits {when} than for unrelated sentences. "
            wording += "The difference is {estimate:.0f} layers"
            if row.difference_pairs < row.pairs:
                wording += ", in the {row[difference_pairs]:.0f} pairs that have a null"
            wording += f". {measured}. {kl}"
            wording += " That concerns these sentences, and does not show that it knows a variety." if found else ""
    control = ("unrelated sentence", 0)
    return verdict(row.contrast, wording, later, found, control=control, **details)


def commit_findings(layers: pd.DataFrame, no_null: str = "no null was run") -> Iterator[Finding]:
    return (_apart_from_null(row, no_null) for _, row in layers.query("threshold == 0.5").iterrows())


@claim("commits in order", placebo="unrelated sentences")
def commits_in_order(order: pd.DataFrame) -> Finding:
    """The order was read off the data, so each of its steps must hold as one of all the steps there could be."""
    row = order.iloc[0]
    needed = 1 - SIGNIFICANT / (row.contrasts * (row.contrasts - 1))
    found = None if row.units < FEWEST_UNITS else row.share >= needed
    wording = {
        None: "The order of the contrasts is untested: {too_few}. At 50% it is {order}.",
        True: "The contrasts commit in the order {order}, which holds strictly in {value:.1%} of resamples.",
        False: "The order {order} is not established: it holds strictly in {value:.1%} of resamples, and would need "
        "{control_value:.1%}.",
    }[found]
    details = {"order": row["order"], "too_few": too_few(row.units)}
    control = ("share needed", needed)
    return verdict("", wording, Estimate(row.share), found, control=control, **details)


def null_findings(layers: pd.DataFrame) -> Iterator[Finding]:
    wording = "an unrelated sentence transfers half of its prediction at layer {estimate:layer}. That is the control."
    for _, row in layers.query("threshold == 0.5").iterrows():
        yield finding(row.contrast, "null commits", wording, Estimate.of(row, "layer"))


def with_labels(table: pd.DataFrame) -> pd.DataFrame:
    token, source = (table[name].str.strip() for name in ("token", "source_token"))
    return table.assign(label=token.where(token == source, token + " ← " + source))


def strongest_tokens(table: pd.DataFrame) -> pd.DataFrame:
    """Each contrast's strongest site before the last token, which always reaches 1. A template's are none."""
    table = with_labels(table[~table["template"]] if "template" in table else table).dropna(subset="transfer")
    earlier = ("template" in table) | (table["position"] < table.groupby("contrast")["position"].transform("max"))
    return table.assign(earlier=earlier).sort_values(["earlier", "transfer"]).groupby("contrast").tail(1)


def map_findings(table: pd.DataFrame) -> Iterator[Finding]:
    for row in strongest_tokens(table).itertuples():
        wording = "in pair {row.pair_id}, " if "pair_id" in table else ""
        among = "the text's tokens" if "template" in table else "those before the last token"
        wording += f"position {{row.position}} (“{{row.label}}”) transfers most of {among}: "
        wording += "{value:.2f} at layer {row.layer}, of "
        in_kl = "kl_baseline" in table
        wording += (
            "a baseline KL of {row.kl_baseline:.2g} nats." if in_kl else "a change from {row.m_a:.2f} to {row.m_b:.2f}."
        )
        wording += " One pair is too little for a test."
        yield site_transfers.untested(row.contrast, wording, Estimate(row.transfer), row=row)
