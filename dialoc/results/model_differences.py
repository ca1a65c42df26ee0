"""Do models differ? Every two are tested, and a finding states the clearest difference of each kind."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import pandas as pd

from dialoc.results.claims import claim, verdict
from dialoc.results.findings import Finding
from dialoc.results.runs import Run
from dialoc.stats import Estimate


@claim(
    "models differ",
    question=0,
    limit="That size is why two models differ. They also differ in their training.",
    placebo="one model on two samples",
    method="Models were compared with Bonferroni's correction: by resamples that they share for the depths of "
    "patching, and otherwise by whether their intervals lie apart.",
)
def models_differ(contrast: str, rows: Sequence[dict[str, Any]], measure: str, spec: str) -> Finding:
    """Each row has two models as `more` and `less`, their values, the `difference` and whether it is `found`."""
    clearest = max(rows, key=lambda row: (row["found"], row["difference"].value))
    wording = "{row[more]} and {row[less]} " + ("differ" if clearest["found"] else "do not clearly differ")
    wording += f" in {{measure}}, with {{row[values][0]:{spec}}} against {{row[values][1]:{spec}}}: a difference of "
    wording += f"{{estimate:{spec}}}."
    if len(rows) > 1:
        wording += " After correction, {differing} of {count} comparisons between two models show one{listed}."
    differing = [f"{row['more']} over {row['less']}" for row in rows if row["found"]]
    details = {"row": clearest, "measure": measure, "differing": len(differing), "count": len(rows)}
    details["listed"] = f": {'; '.join(differing)}" if len(differing) > 1 else ""
    return verdict(
        contrast, wording, clearest["difference"], clearest["found"], control=("no difference", 0), **details
    )


def untested(contrast: str, reason: str) -> Finding:
    wording = ("whether" if contrast else "Whether") + " the models differ is untested: {reason}."
    return models_differ.untested(contrast, wording, reason=reason)


def by_intervals(runs: Mapping[str, Run], measures: Mapping[str, str]) -> Iterator[Finding]:
    """From the runs' own findings. `measures` says in words what each claim's value is."""
    tables = pd.concat({label: run.findings() for label, run in runs.items()}, names=["model"]).reset_index("model")
    tables = tables[tables["claim"].isin(measures)].drop_duplicates(["model", "contrast", "claim"])
    if tables.empty:
        yield untested("", "these runs have no measure that means the same in every model")
    for (contrast, name), rows in tables.groupby(["contrast", "claim"], sort=False):
        tested = rows[rows["low"].notna() & (rows["outcome"] != "untested")].sort_values("value", ascending=False)
        twos = list(combinations([(row.model, Estimate.of(row)) for _, row in tested.iterrows()], 2))
        found = [
            {"more": more, "less": less, "values": (ours.value, theirs.value), "found": ours.exceeds(theirs, len(twos))}
            | {"difference": Estimate(ours.value - theirs.value, ours.low - theirs.high, ours.high - theirs.low)}
            for (more, ours), (less, theirs) in twos
        ]
        no_two = f"{measures[name]} was tested in fewer than two of them"
        yield models_differ(contrast, found, measures[name], ".3f") if found else untested(contrast, no_two)
