"""From what each trial measured to a table of effects, with their intervals and tests."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from einops import rearrange
from scipy.stats import t as student

from dialoc import stats
from dialoc.contrasts.marks import Marks, distinct_share
from dialoc.inference import Units
from dialoc.results import Estimate
from dialoc.steering.measures import HeldOutTest

Trial = tuple[str, int | None, float | None]  # the kind of direction, the layer and the strength
Raws = Mapping[Trial, dict[str, Any]]
UNSTEERED: Trial = ("none", None, 0.0)
ERASED_SWAPPED = "erased-swapped"  # its "strength" numbers the draw
CONTROLS = {"variety": "random", "erased": "erased-random"}
_MOST_COST = 2.0  # the factor by which a setting may raise the perplexity of side b, and still be chosen
_VERDICTS = {"target_rate": "b", "source_rate": "a", "undecided_rate": "undecided", "broken_rate": "broken"}
_TRIALS_A_PAIR = dict.fromkeys([*_VERDICTS, "kept_rate"], 1) | {"probe_accuracy": 2}  # the measures that are shares


def _by_side(rows: list[float]) -> np.ndarray:
    return rearrange(np.array(rows), "(side pair) -> side pair", side=2)


def _per_pair(raw: dict[str, Any], marks: Marks, tester: HeldOutTest) -> dict[str, np.ndarray]:
    losses, tokens = (_by_side(raw[name]) for name in ("losses", "tokens"))
    each = losses / np.maximum(tokens, 1)
    found = {"preference": each[0] - each[1], "probe_accuracy": np.array(raw["accuracy"])}
    verdicts = marks.verdicts(raw["a"], tester.prompts("a"))
    found |= {name: verdicts == verdict for name, verdict in _VERDICTS.items()}
    if "b" in raw:
        found["kept_rate"] = marks.verdicts(raw["b"], tester.prompts("b")) == "b"
    found["distinct_words"] = np.array(list(map(distinct_share, raw["a"])))
    return found


def _perplexities(raw: dict[str, Any], counts: np.ndarray) -> dict[str, np.ndarray]:
    losses, tokens = (counts @ _by_side(raw[name]).T for name in ("losses", "tokens"))
    of_a, of_b = np.exp(losses / tokens).T
    return {"perplexity_a": of_a, "perplexity_b": of_b, "perplexity": np.exp(losses.sum(axis=1) / tokens.sum(axis=1))}


def chosen_setting(raws: Raws) -> Trial:
    """By the training pairs: of the settings that leave side b fluent, the one that shifts the choices most.

    If none does, the one that harms it least.
    """
    plain = raws[UNSTEERED]["training"]

    def merit(trial: Trial) -> tuple[bool, float]:
        steered, twin = raws[trial]["training"], raws["random", *trial[1:]]["training"]
        harm = steered["loss_b"] - plain["loss_b"]
        fluent = harm <= math.log(_MOST_COST)
        return fluent, steered["m"] - max(plain["m"], twin["m"]) if fluent else -harm

    return max((trial for trial in raws if trial[0] == "variety"), key=merit)


def _over_both(values: np.ndarray, plain: np.ndarray, twin: np.ndarray, units: Units) -> float:
    """The p of being above both the unsteered model and the random direction."""
    return max(units.lead_p(values - control) for control in (plain, twin))


def _at_choices(raws: Raws, trial: Trial, units: Units) -> dict[str, Any]:
    m, plain = np.array(raws[trial]["m"]), np.array(raws[UNSTEERED]["m"])
    row = {"choices": units.count} | units.mean(m - plain).columns("choice_shift")
    if trial[0] == "variety":
        row["choice_p"] = _over_both(m, plain, np.array(raws["random", *trial[1:]]["m"]), units)
    return row


def _against_swapped(raws: Raws, trial: Trial, tester: HeldOutTest) -> dict[str, float]:
    """Two erasers always differ, so the real one must also stand out among those fitted to swapped sides."""
    erased, plain = (_by_side(raws[each]["losses"]).sum(axis=0) for each in (trial, UNSTEERED))
    draws = np.array(
        [_by_side(raw["losses"]).sum(axis=0) for key, raw in raws.items() if key[:2] == (ERASED_SWAPPED, trial[1])]
    )
    totals = draws.sum(axis=1)
    spread = max(totals.std(ddof=1) * math.sqrt(1 + 1 / len(totals)), 1e-9)
    among_draws = 2 * student.sf((erased.sum() - totals.mean()) / spread, len(totals) - 1)
    new = tester.is_new
    over_pairs = _over_both(erased[new], plain[new], draws.mean(axis=0)[new], tester.units)
    cost = math.exp((totals.mean() - plain.sum()) / sum(raws[UNSTEERED]["tokens"]))
    return {"swapped_ratio": cost, "cost_p": float(np.maximum(over_pairs, min(among_draws, 1)))}


def tabulate(raws: Raws, marks: Marks, tester: HeldOutTest) -> pd.DataFrame:
    groups, pairs = Units(tester.groups, seed=tester.seed), len(tester.groups)
    counts = np.vstack([np.ones(pairs), groups.weights()])  # the sample comes first
    by_trial = {trial: _per_pair(raw, marks, tester) for trial, raw in raws.items() if trial[0] != ERASED_SWAPPED}
    rows, plain, chosen = [], by_trial[UNSTEERED], chosen_setting(raws)
    for trial, measures in by_trial.items():
        row: dict[str, Any] = dict(zip(("direction", "layer", "strength"), trial, strict=True))
        row |= {"chosen": trial == chosen, "units": tester.units.count} | _at_choices(raws, trial, tester.choice_units)
        measures = measures | {"preference_shift": measures["preference"] - plain["preference"]}
        if trial[0] in CONTROLS:
            twin = by_trial[CONTROLS[trial[0]], *trial[1:]]
            measures["lead"] = measures["preference"] - twin["preference"]
            row["lead_p"] = groups.t_p(measures["lead"]) if measures["lead"].any() else 1.0
        if trial[0] == "variety":
            in_b, unsteered, random = (1.0 * each["target_rate"][tester.is_new] for each in (measures, plain, twin))
            row["rate_p"] = _over_both(in_b, unsteered, random, tester.units)
        if trial[0] == "erased":
            row |= _against_swapped(raws, trial, tester)
        for name, values in measures.items():
            trials = _TRIALS_A_PAIR.get(name, 0) * pairs
            bounded: Any = groups.bootstrap_share(values, trials) if trials else groups.bootstrap(values)
            row |= Estimate(*bounded).columns(name)
        resampled = _perplexities(raws[trial], counts)
        resampled["perplexity_ratio"] = resampled["perplexity"] / _perplexities(raws[UNSTEERED], counts)["perplexity"]
        for name, values in resampled.items():
            row |= Estimate(values[0], *map(float, stats.interval(values[1:]))).columns(name)
        rows.append(row)
    table = pd.DataFrame(rows).astype({"layer": "Int64"})
    return table.assign(lead_p=table.dropna(subset="lead_p").groupby("direction")["lead_p"].transform(stats.holm))
