"""The claims about a circuit."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pandas as pd

from dialoc.causal.claims import answers_differ, why_untested
from dialoc.cues.claims import follows_cue
from dialoc.results import Estimate, Finding, Retelling, claim, verdict
from dialoc.results.claims import Measure, Plain
from dialoc.results.findings import p_text, too_few
from dialoc.results.frames import rows_of
from dialoc.stats import SIGNIFICANT

MOST = 0.7  # of the shift. A circuit is the smallest set that recovers as much
_NAMED, _WELL_PAST_ALL = 8, 1.1


def premise(row: pd.Series, about: Mapping[str, Any], sought: str = "circuit") -> Finding:
    """Whether there is a shift at all."""
    if about["at"] == "answer":
        return answers_differ(row)
    advice = "That is the shift to explain.", f"So a {sought} would not be the variety's."
    return follows_cue(row, about["names"], about["passed_over"], advice)


def circuit_row(curve: pd.DataFrame) -> pd.Series:
    """The smallest set that recovers most of the shift, or else the largest."""
    enough = curve[curve["recovered"] >= MOST]
    return enough.iloc[0] if len(enough) else curve.iloc[-1]


def of_kind(table: pd.DataFrame, contrast: str, component: str) -> pd.DataFrame:
    return table[(table["contrast"] == contrast) & (table["component"] == component)]


def names_of(components: pd.DataFrame) -> list[str]:
    return [f"{layer}.{index}" for layer, index in zip(components["layer"], components["index"], strict=True)]


def agreement(components: pd.DataFrame) -> float:
    """Pearson's r between the estimate and the exact effect, on the same cases."""
    patched = components.dropna(subset="exact")
    varies = len(patched) > 2 and patched[["exact", "held_out_estimate"]].nunique().min() > 1
    return float(patched["exact"].corr(patched["held_out_estimate"])) if varies else math.nan


def _in_reverse(curve: pd.DataFrame) -> pd.DataFrame:
    """The same curve, with the figures of patching from side a into side b."""
    return curve.assign(**{name.removeprefix("reverse_"): curve[name] for name in curve.filter(like="reverse_")})


def _beats_random(*rows: pd.Series) -> bool | None:
    if any(math.isnan(row.lead_p) for row in rows):
        return None
    return all(
        row.lead_p < SIGNIFICANT and row.low > max(0, row.random) and row.orders_beaten == row.orders for row in rows
    )


def _test_details(row: pd.Series, reverse: pd.Series) -> dict[str, Any]:
    beaten = f"{row.orders_beaten + reverse.orders_beaten:.0f} of {row.orders + reverse.orders:.0f} random orders"
    return {"p": p_text(max(row.lead_p, reverse.lead_p)), "beaten": beaten}


def _counted(row: pd.Series) -> str:
    return f"{row['size']:,} {row.component}s" if row["size"] > 1 else row.component


def kind_of(found: Any) -> str | None:
    """Of component, in a row of the findings. It has none if no circuit was tried."""
    return {f"random {kind}s": kind for kind in ("head", "neuron")}.get(found.control)


def _size_in_words(told: Retelling, kind: str) -> str:
    curve, ranked = (of_kind(told.rows(name), told.finding.contrast, kind) for name in ("faithfulness", "components"))
    return f"{circuit_row(curve)['size']:,} of {len(ranked):,}"


def _share_in_words(told: Retelling) -> str:
    return f"{Estimate(told.finding.value):.0%} through {_size_in_words(told, str(kind_of(told.finding)))} parts"


def _measure(told: Retelling) -> Measure | None:
    kind = kind_of(told.finding)
    return Measure(f"Share of the shift in the leading {kind}s", _size_in_words(told, kind)) if kind else None


def _plainly(told: Retelling) -> Plain:
    kind, name, model = str(kind_of(told.finding)), told.finding.contrast, told.run.model_name
    row = circuit_row(of_kind(told.run.table("faithfulness"), name, kind))
    ranked, size = of_kind(told.run.table("components"), name, kind), int(row["size"])
    parts = "attention heads" if kind == "head" else "neurons"
    effect = f"the effect of {'a cue in ' if told.run.settings['at'] == 'cue' else ''}{told.sides.b}"
    if told.found:
        amount = "most" if row.recovered >= MOST else "part"
        carry = "carry" if size > 1 else "carries"
        short = f"In {model}, {size:,} of the {len(ranked):,} {parts} {carry} {amount} of {effect}."
    else:
        short = f"In {model}, no set of {parts} is shown to carry more of {effect} than a random one."
    evidence = f"On the held-out half of the pairs, the leading {size:,} carry {told.estimate:.0%} of it. As many "
    evidence += f"random ones carry {told.control:.0%} on average, and at most {Estimate(row.random_high):.0%}."
    if told.found and size <= _NAMED:
        evidence += f" By layer and number: {', '.join(names_of(ranked[:size]))}."
    return short, evidence


@claim(
    "circuit recovers",
    question=4,
    control="Sets of the same size, picked at random. The set must beat them from either variety into the other.",
    limit="That these parts do nothing else, or that no other set could do the same.",
    plainly=_plainly,
    brief="the effect of {b} passes through particular parts of {model}",
    rank=0,
    in_numbers=_share_in_words,
    measure=_measure,
)
def circuit_recovers(curve: pd.DataFrame, components: pd.DataFrame) -> Finding:
    row, reverse = circuit_row(curve), circuit_row(_in_reverse(curve))
    found = _beats_random(row, reverse)
    wording = {
        None: "whether a circuit of {row[component]}s recovers the shift is untested: in the held-out half, {too_few}.",
        True: "the leading {row[component]}s recover more of the shift than random ones ({p}, corrected for "
        "every size).",
        False: "the leading {row[component]}s do not clearly recover more of the shift than random ones ({p}; the "
        "ranking beats {beaten}).",
    }[found]
    wording += (
        " On units that did not choose them, patching the top {counted} of {total:,} recovers {estimate:.2f}, and as "
        "many random ones {control_value:.2f}. In reverse, from side b back to a, the set recovers {reverse:.2f}."
    )
    wording += "" if row.recovered >= MOST else f" No set that was tried reaches {MOST}."
    if (curve["low"] > _WELL_PAST_ALL).any():
        wording += " Some sets recover more than all of it, as other components work against the shift."
    wording += " Mean ablation of the set, at the last token alone, takes away {ablated:.2f}."
    if found:
        wording += " As layer.index, the set is {names}." if row["size"] <= _NAMED else " It begins with {names}."
    if not math.isnan(r := agreement(components)):
        wording += " Among the {patched} that were patched singly, the estimate and the exact effect have r = {r:.2f}."
    details = {"row": row, "too_few": too_few(row.units), "total": len(components), "r": r}
    details |= _test_details(row, reverse) | {"reverse": Estimate.of(_in_reverse(curve).loc[row.name], "recovered")}
    details |= {"counted": _counted(row), "names": ", ".join(names_of(components[: min(row["size"], _NAMED)]))}
    details |= {"ablated": Estimate.of(row, "ablated"), "patched": components["exact"].count()}
    control = (f"random {row.component}s", row.random)
    return verdict(row.contrast, wording, Estimate.of(row, "recovered"), found, control=control, **details)


@claim(
    "circuit shared",
    question=4,
    limit="That two contrasts have the same circuit, where they share some of it.",
    placebo="a shuffled ranking of neurons",
)
def circuit_shared(curve: pd.DataFrame, size: int, recovers: Finding) -> Finding:
    """`curve` is of another contrast's sets. `recovers` is about this one's circuit, which has `size` members."""
    row, largest = curve[curve["size"] == size].iloc[0], curve.iloc[-1]
    reverse = _in_reverse(curve).loc[row.name]
    found = _beats_random(row, reverse) if recovers.outcome == "found" else None
    wording = {
        None: "whether it shares {row[component]}s with {row[ranked_on]} is untested, as {why}.",
        True: "the leading {row[component]}s of {row[ranked_on]} carry its shift too ({p}, corrected for every size).",
        False: "at the size of its circuit, it does not clearly share {row[component]}s with {row[ranked_on]} ({p}; "
        "that ranking beats {beaten}).",
    }[found]
    wording += " The two sets have {common} of their {row[component]}s in common."
    if row.units:
        wording += (
            " Patching the top {counted} of {row[ranked_on]} recovers {estimate:.2f} here, as many random ones "
            "{control_value:.2f}, and as many chosen on its own other half {row[own]:.2f}"
        )
        wording += ", which is clearly more." if row.own_p < SIGNIFICANT else "."
    if row.units and largest["size"] > size:
        wording += " The top {largest[size]:,} of {row[ranked_on]} recover {largest[recovered]:.2f}."
    if row.left_out:
        wording += " Cases whose words also ranked that circuit are left out ({row[left_out]})."
    why = too_few(row.units) if recovers.outcome == "found" else "it has no circuit of its own"
    details = {"row": row, "counted": _counted(row), "why": why, "largest": largest} | _test_details(row, reverse)
    details["common"] = {0: "none", size: "all"}.get(row.in_common, f"{row.in_common:,}")
    control, recovered = (f"random {row.component}s", row.random), Estimate.of(row, "recovered")
    return verdict(row.contrast, wording, recovered, found, control=control, **details)


def circuit_findings(table: Callable[[str], pd.DataFrame], about: Mapping[str, Mapping[str, Any]]) -> Iterator[Finding]:
    components, faithfulness, shared = map(table, ("components", "faithfulness", "shared"))
    for _, row in table("preferences").iterrows():
        yield (shifts := premise(row, about[row.contrast]))
        curves = rows_of(faithfulness, row.contrast)
        is_older = len(curves) > 0 and "reverse_recovered" not in curves
        if is_older:
            curves, why = curves[:0], "an older dialoc did not patch it in reverse"
        elif shifts.outcome == "found":
            why = "one half of the units has no case"
        else:
            curves, why = curves[:0], why_untested(shifts)
        if curves.empty:
            wording = f"whether a circuit recovers the shift is untested, as {why}."
            wording += "" if is_older else " No circuit is named."
            yield circuit_recovers.untested(row.contrast, wording)
        if curves.empty and len(about) > 1:
            wording = "whether it shares a circuit with another contrast is untested, as it has none."
            yield circuit_shared.untested(row.contrast, wording)
        for kind, curve in curves.groupby("component"):
            yield (recovers := circuit_recovers(curve, of_kind(components, row.contrast, kind)))
            foreign = of_kind(shared, row.contrast, kind)
            for _, other in foreign.groupby("ranked_on", sort=False):
                yield circuit_shared(other, circuit_row(curve)["size"], recovers)
