"""Tries a remedy at each of its strengths, and chooses one on the training pairs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dialoc import work
from dialoc.steering.bench import Bench
from dialoc.steering.candidates import Candidate
from dialoc.steering.remedy import Remedy
from dialoc.steering.remedy_claims import MOST_BITS

LADDER = ["remedy", "layers", "strength", "rate", "low", "high", "control_rate", "bits_ratio", "chosen"]
LADDER += ["bits_ratio_low", "bits_ratio_high", "training_rate", "training_bits_ratio"]


class Rung(NamedTuple):
    """A remedy at one strength. Leads are by choice, and bits by pair."""

    remedy: Remedy
    controls: Sequence[Remedy]
    training_leads: np.ndarray
    training_bits: np.ndarray
    leads: np.ndarray  # at the held-out choices of new words
    bits: np.ndarray
    control_leads: np.ndarray  # [control, choice]


def rate_of(leads: np.ndarray) -> float:
    """A choice that outgrew the model's context has no lead."""
    known = leads[~np.isnan(leads)]
    return float((known > 0).mean()) if known.size else math.nan


def labels_of(remedy: Remedy) -> dict[str, Any]:
    return {"remedy": remedy.kind, "layers": remedy.variant or " ".join(map(str, remedy.layers))}


def kept_steps(
    bench: Bench, doing: str, remedy: Remedy, items: Sequence[Any], compute: Callable[[Any], work.Step]
) -> list[work.Step]:
    name = " ".join(filter(None, [remedy.kind, remedy.variant]))
    return list(work.steps(f"{doing} {bench.training.name}: {name}", items, compute, key=None, whole=True))


def climb(bench: Bench, candidate: Candidate) -> list[Rung]:
    def at(strength: float) -> list[Remedy]:
        return [replace(each, strength=float(strength)) for each in (candidate.remedy, *candidate.controls)]

    def control_leads(control: Remedy) -> np.ndarray:
        with control.applied(bench.model):
            return bench.leads(bench.new_choices, control.lead)

    def measured(strength: float) -> work.Step:
        remedy, *controls = at(strength)
        with remedy.applied(bench.model):
            step = {"training_leads": bench.leads(bench.training_choices, remedy.lead)}
            step["leads"] = bench.leads(bench.new_choices, remedy.lead)
            step |= {"training_bits": bench.training_text.bits(remedy.lead), "bits": bench.held_text.bits(remedy.lead)}
        return step | {
            "control_leads": np.reshape(list(map(control_leads, controls)), (len(controls), len(step["leads"])))
        }

    with bench.model.keeping_inputs():
        steps = kept_steps(bench, "Trying on", candidate.remedy, candidate.strengths, measured)
    return [
        Rung(remedy, controls, **step)
        for (remedy, *controls), step in zip(map(at, candidate.strengths), steps, strict=True)
    ]


def control_picks(rung: Rung, unchanged: Rung) -> np.ndarray:
    """[control, choice]: whether it picks b's word."""
    return (rung.control_leads if rung.controls else unchanged.leads[None]) > 0


def ladder_table(bench: Bench, rungs: Sequence[Rung], unchanged: Rung) -> pd.DataFrame:
    """The chosen strength has the best rate within the limit on bits. Among equals it is the weakest."""
    rows = []
    for rung in rungs:
        rate, low, high = bench.units.share(rung.leads > 0)
        row = labels_of(rung.remedy) | {"strength": rung.remedy.strength, "rate": rate, "low": low, "high": high}
        row |= {"control_rate": rate_of(control_picks(rung, unchanged)), "training_rate": rate_of(rung.training_leads)}
        with np.errstate(invalid="ignore"):  # the sides may share no token
            row |= bench.held_text.units.ratio(rung.bits, unchanged.bits).columns("bits_ratio")
            rows.append(row | {"training_bits_ratio": rung.training_bits.sum() / unchanged.training_bits.sum()})
    table = pd.DataFrame(rows, columns=LADDER)
    affordable = table["training_rate"].astype(float)[table["training_bits_ratio"] <= MOST_BITS]
    return table.assign(chosen=table.index.isin(affordable.nlargest(1).index))
