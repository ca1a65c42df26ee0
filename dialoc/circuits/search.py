"""Ranks all heads and neurons on half of the units, and tests the leaders on the other half."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch

from dialoc.causal.cases import Cases
from dialoc.causal.forks import Patcher
from dialoc.circuits import leaders
from dialoc.circuits.attribution import Attribution, Place, attribute_all, mean_activations
from dialoc.circuits.circuit import Circuit
from dialoc.circuits.claims import premise
from dialoc.circuits.direct import DirectPaths
from dialoc.circuits.faithfulness import Order, faithfulness_table, patch_leaders, shared_table
from dialoc.circuits.halves import halves_of
from dialoc.contrasts import Contrast
from dialoc.contrasts.cells import fields_of
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.templates import TEXT, filled
from dialoc.contrasts.varieties import side_names
from dialoc.cues.choices import CUES
from dialoc.cues.claims import preferences
from dialoc.cues.following import cued_cases
from dialoc.errors import DialocError, check_choice, check_positive
from dialoc.inference import Units
from dialoc.models.hooked import HookedModel
from dialoc.models.pairs import MAX_TOKENS
from dialoc.models.points import point
from dialoc.results.frames import beginning_with

log = logging.getLogger(__name__)

KINDS = ("head", "neuron")
_COMPONENTS = ["component", "layer", "index", "estimate", "exact", "exact_low", "exact_high", "direct"]
_COMPONENTS += ["held_out_estimate", "change"]
_CURVE = ["component", "size", "recovered", "low", "high", "random"]
_HEADS_SHOWN, _NEURONS_READ = 4, 8


@dataclass(frozen=True)
class Ranked:
    """A circuit that has not been tested yet."""

    circuit: Circuit
    held_out: Cases
    texts: Sequence[str]  # both sides of the held-out pairs


def _why_not(model: HookedModel, layer: int, kind: str) -> str:
    try:
        model.points.check(point(layer, kind), strictly=True)
    except DialocError as error:
        return str(error)
    return ""


def _places(model: HookedModel, kinds: Sequence[str]) -> list[Place]:
    """In the order that the model computes them. It says what is left out."""
    places, missing = [], []
    for kind in kinds:
        without = [layer for layer in range(model.n_layers) if not model.points.has(point(layer, kind))]
        places += [(layer, kind) for layer in range(model.n_layers) if layer not in without]
        if without:
            where = "any layer" if len(without) == model.n_layers else f"layers {', '.join(map(str, without))}"
            missing.append(f"No {kind}s are searched in {where}. {_why_not(model, without[0], kind)}")
    if not places:
        raise DialocError(" ".join(missing))
    paths = DirectPaths(model)
    if not all(paths.exists(*place) for place in places):
        missing.append("Direct effects are left out where this model's blocks are not a plain sum of their parts.")
    for message in missing:
        log.warning(message)
    return sorted(places)


def _components(ranking: Attribution, held_out: Attribution) -> pd.DataFrame:
    """In order of rank, which the held-out cases have no say in."""
    frames = []
    for (layer, kind), estimates in ranking.means["estimate"].items():
        held = {name: by_place[layer, kind] for name, by_place in held_out.means.items()}
        columns = {"estimate": estimates, "direct": held["direct"], "held_out_estimate": held["estimate"]}
        frame = pd.DataFrame(columns | {"change": held["change"] if kind == "neuron" else np.nan}, dtype="float32")
        frames.append(frame.reset_index().assign(component=kind, layer=layer))
    table = pd.concat(frames).reindex(columns=_COMPONENTS)
    toward = np.sign((ranking.m[:, 1] - ranking.m[:, 0]).sum())
    table = table.assign(rank=-toward * table["estimate"]).sort_values(["component", "rank"], kind="stable")
    return table.drop(columns="rank").reset_index(drop=True)


def rank(model: HookedModel, contrast: Contrast, *, component: str | Sequence[str], **options: Any) -> Ranked:
    """`options` are those of `halves_of`."""
    kinds = list(dict.fromkeys([component] if isinstance(component, str) else component))
    for kind in kinds or [""]:
        check_choice("component of a circuit", kind, KINDS)
    ranking, held_out, pairs, skipped = halves_of(model, contrast, **options)
    halves, places, seed = (ranking, held_out), _places(model, kinds), options["seed"]
    cued = cued_cases(model, pairs, options["cues"], seed) if options["at"] == "cue" else None
    about: dict[str, Any] = {"at": options["at"], "names": side_names(contrast[0].lang_a, contrast[0].lang_b)}
    about |= {"passed_over": cued.passed_over if cued else {}, "skipped": skipped}
    labels = f"Ranking on {contrast.name}", f"Reading the held-out half of {contrast.name}"
    found = [attribute_all(model, half.rows, places, label) for half, label in zip(halves, labels, strict=True)]
    by_half = [
        half.table.assign(held_out=held, m_a=measured.m[:, 0], m_b=measured.m[:, 1], rescaled=measured.rescaled)
        for held, half, measured in zip((False, True), halves, found, strict=True)
    ]
    table = pd.concat(by_half, ignore_index=True)
    tested = cued.test() if cued else preferences(contrast.name, table, seed)
    about["model"] = asdict(model.signature)
    about["several_tokens"] = any(len(case.answer_a + case.answer_b) > 2 for case in held_out.rows)

    shifts = premise(tested.iloc[0], about).outcome == "found" and all(half.rows for half in halves)
    components = _components(*found) if shifts else pd.DataFrame(columns=_COMPONENTS)
    first_cases = ranking.take(ranking.table.drop_duplicates("pair_id").index).rows
    contexts = [context for case in first_cases for context in (case.target, case.source)]
    means = mean_activations(model, contexts, places) if shifts else {}
    untried = {"faithfulness": _CURVE, "shared": ["ranked_on", *_CURVE], "attention": leaders.ATTENTION}
    untried |= {"examples": leaders.EXAMPLES, "neurons": leaders.TOKENS}
    tables = {name: pd.DataFrame(columns=columns) for name, columns in untried.items()}
    tables |= {"components": components, "cases": table, "preferences": tested.drop(columns="contrast")}
    held_pairs = dict.fromkeys(case.pair for case in held_out.rows)
    texts = [filled(options["template"], fields_of(pair, side)) for pair in held_pairs for side in "ab"]
    return Ranked(Circuit(contrast.name, **tables, about=about, means=means), held_out, texts)


def _orders(circuit: Circuit) -> dict[str, Order]:
    return {str(kind): rows[["layer", "index"]].to_numpy() for kind, rows in circuit.components.groupby("component")}


def _foreign_orders(
    model: HookedModel, orders: Mapping[str, Order], others: Sequence[Circuit]
) -> dict[str, dict[str, Order]]:
    """By kind of component, and then by the contrast that ranked them."""
    foreign: dict[str, dict[str, Order]] = {kind: {} for kind in orders}
    for other in others:
        for kind, order in _orders(other).items():
            is_alike = np.array_equal(np.unique(order, axis=0), np.unique(orders.get(kind, order), axis=0))
            if not (is_alike and other.origin.matches(model.signature)):
                raise DialocError(f"The circuit of {other.contrast} is of another model.")
            if kind in orders:
                foreign[kind][other.contrast] = order
    return foreign


def _in_common(first: Order, second: Order) -> int:
    return len(set(map(tuple, first.tolist())) & set(map(tuple, second.tolist())))


def _described(model: HookedModel, circuit: Circuit, half: Cases, texts: Sequence[str], top: int) -> Circuit:
    ranked = {kind: list(map(tuple, order.tolist()[:top])) for kind, order in _orders(circuit).items()}
    tables: dict[str, Any] = {}
    if heads := ranked.get("head"):
        tables["attention"] = leaders.attention_table(model, half, heads, f"Reading attention on {circuit.contrast}")
        tables["examples"] = leaders.attention_examples(model, half, heads[:_HEADS_SHOWN])
    if neurons := ranked.get("neuron", [])[:_NEURONS_READ]:
        tables["neurons"] = leaders.neuron_table(model, texts, neurons)
    return replace(circuit, **tables)


@torch.no_grad()
def confirm(model: HookedModel, ranked: Ranked, others: Sequence[Circuit], top: int, seed: int) -> Circuit:
    circuit, half = ranked.circuit, ranked.held_out
    if circuit.components.empty:
        return circuit
    orders = _orders(circuit)
    foreign = _foreign_orders(model, orders, others)
    listed = {kind: list(by_contrast.values()) for kind, by_contrast in foreign.items()}
    patcher, units = Patcher(model), Units.of(half.table, seed)
    forward = patch_leaders(patcher, half, orders, listed, circuit.means, top, seed, circuit.contrast)
    reverse = patch_leaders(patcher, half.reversed(), orders, listed, None, 0, seed, f"{circuit.contrast} in reverse")
    shifts = circuit.cases.query("held_out").eval("m_b - m_a").to_numpy()
    ranked_on = {other.contrast: other.cases.query("not held_out")["difference"] for other in others}
    is_new = {name: ~half.table["difference"].isin(seen).to_numpy() for name, seen in ranked_on.items()}
    components, curves, shared = circuit.components.copy(), [], []
    for kind, moves in forward.items():
        rows = components.index[components["component"] == kind][:top]
        exact = [units.mean(moved) for moved in moves.singles.T]
        components.loc[rows, ["exact", "exact_low", "exact_high"]] = np.array(exact)
        curves.append(faithfulness_table(moves, reverse[kind], shifts, units).assign(component=kind))
        for number, name in enumerate(foreign[kind]):
            table = shared_table(moves, reverse[kind], number, is_new[name], shifts, units)
            table["in_common"] = [_in_common(orders[kind][:size], foreign[kind][name][:size]) for size in table["size"]]
            shared.append(table.assign(ranked_on=name, component=kind))

    def joined(tables: list[pd.DataFrame], empty: pd.DataFrame) -> pd.DataFrame:
        return beginning_with(pd.concat(tables, ignore_index=True), empty) if tables else empty

    tables = {"faithfulness": joined(curves, circuit.faithfulness), "shared": joined(shared, circuit.shared)}
    return _described(model, replace(circuit, components=components, **tables), half, ranked.texts, top)


def find(
    model: HookedModel,
    contrast: Pairs,
    *,
    at: Literal["cue", "answer"] = "cue",
    component: str | Sequence[str] = KINDS,
    answers: Sequence[str] | None = None,
    template: str = TEXT,
    others: Sequence[Circuit] = (),
    top: int = 16,
    cues: int = CUES,
    per_half: int | None = None,
    seed: int = 0,
    max_tokens: int = MAX_TOKENS,
) -> Circuit:
    """Finds the heads and neurons that carry the shift between the sides into the last token's choice.

    All are ranked by attribution on half of the units. On the other half the leaders are patched exactly, singly and
    as sets of 1, 2, 4 and so on, beside random sets. The sets must also work in reverse, from side a into side b.

    Args:
        model: The model, with any active hooks.
        contrast: A `Contrast`, a list of pairs of strings, or a DataFrame.
        at: "cue" for the cued choice, or "answer" for your own answers.
        component: "head", "neuron", or both.
        answers: Side a's answer and side b's, for all pairs. By default each pair's columns `answer_a` and `answer_b`.
        template: For answers: the prompt, in which `{text}` marks the sentence's place.
        others: Circuits of other contrasts in the same model. Their sets are patched here too.
        top: How many leaders of each kind to patch singly.
        cues: How many other pairs to put before each choice. More give steadier figures, and take longer.
        per_half: The most pairs to take in each half. The test of the cue still has them all.
        seed: Chooses the halves, the cues and the random sets.
        max_tokens: Longer pairs are skipped and counted.
    """
    check_positive(top=top)
    if len({other.contrast for other in others}) < len(others):
        raise DialocError("Two of the other circuits are of contrasts with the same name. Give each its own.")
    options: dict[str, Any] = {"at": at, "component": component, "answers": answers, "template": template}
    ranked = rank(
        model, as_contrast(contrast), cues=cues, per_half=per_half, seed=seed, max_tokens=max_tokens, **options
    )
    return confirm(model, ranked, others, top, seed)
