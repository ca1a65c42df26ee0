"""Ranks all heads and neurons on half of the units, and tests the leaders on the other half."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch

from dialoc import inference
from dialoc.circuits import cases, leaders
from dialoc.circuits.attribution import Attribution, Place, attribute, mean_activations
from dialoc.circuits.circuit import Circuit
from dialoc.circuits.direct import DirectPaths
from dialoc.circuits.faithfulness import Order, Patcher, faithfulness_table, patch_leaders, shared_table
from dialoc.contrasts import Contrast
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.templates import TEXT
from dialoc.contrasts.varieties import side_names
from dialoc.cues.choices import CUES
from dialoc.cues.following import measure_following
from dialoc.errors import DialocError, check_choice, check_positive
from dialoc.models.hooked import HookedModel
from dialoc.models.pairs import MAX_TOKENS, tokenize_pairs
from dialoc.models.points import point
from dialoc.results import cues as cue_results
from dialoc.results.circuit_findings import premise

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
    halves: cases.Halves


def _why_not(model: HookedModel, layer: int, kind: str) -> str:
    try:
        model.check_point(point(layer, kind), strictly=True)
    except DialocError as error:
        return str(error)
    return ""


def _places(model: HookedModel, kinds: Sequence[str]) -> list[Place]:
    """In the order that the model computes them. It says what is left out."""
    places, missing = [], []
    for kind in kinds:
        without = [layer for layer in range(model.n_layers) if not model.has(point(layer, kind))]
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
        own = {name: by_place[layer, kind] for name, by_place in held_out.means.items()}
        columns = {"estimate": estimates, "direct": own["direct"], "held_out_estimate": own["estimate"]}
        frame = pd.DataFrame(columns | {"change": own["change"] if kind == "neuron" else np.nan}, dtype="float32")
        frames.append(frame.reset_index().assign(component=kind, layer=layer))
    table = pd.concat(frames).reindex(columns=_COMPONENTS)
    toward = np.sign((ranking.m[:, 1] - ranking.m[:, 0]).sum())
    table = table.assign(rank=-toward * table["estimate"]).sort_values(["component", "rank"], kind="stable")
    return table.drop(columns="rank").reset_index(drop=True)


def _attributed(
    model: HookedModel, halves: cases.Halves, places: Sequence[Place], name: str
) -> tuple[pd.DataFrame, dict[bool, Attribution]]:
    """The table of cases; and each half's attribution, by whether it is held out."""
    both = {False: halves.ranking, True: halves.held_out}
    labels = {False: f"Ranking on {name}", True: f"Reading the held-out half of {name}"}
    found = {held: attribute(model, half.rivals, places, labels[held]) for held, half in both.items()}
    by_half = [both[held].table.assign(held_out=held, m_a=own.m[:, 0], m_b=own.m[:, 1]) for held, own in found.items()]
    rescaled = np.concatenate([half.rescaled for half in found.values()])
    return pd.concat(by_half, ignore_index=True).assign(rescaled=rescaled), found


def rank(
    model: HookedModel,
    contrast: Contrast,
    *,
    at: str,
    component: str | Sequence[str],
    answers: Sequence[str] | None,
    template: str,
    cues: int,
    seed: int,
    max_tokens: int,
) -> Ranked:
    check_choice("place", at, ("cue", "answer"))
    kinds = list(dict.fromkeys([component] if isinstance(component, str) else component))
    for kind in kinds or [""]:
        check_choice("component of a circuit", kind, KINDS)
    if at == "cue" and (answers is not None or template != TEXT):
        raise DialocError("Answers and a template need at='answer'.")
    if model.remote:
        raise DialocError("A circuit needs gradients, which a remote model does not give.")
    places = _places(model, kinds)
    about: dict[str, Any] = {"at": at, "names": side_names(contrast[0].lang_a, contrast[0].lang_b), "passed_over": {}}
    if at == "cue":
        pairs = tokenize_pairs(model, contrast, max_tokens)
        halves, about["skipped"] = cases.at_cues(model, pairs.contrast, cues, seed), pairs.skipped
        preferences, about["passed_over"] = measure_following(model, pairs.contrast, cues, seed)
        table, found = _attributed(model, halves, places, contrast.name)
    else:
        halves, about["skipped"] = cases.at_answers(model, contrast, answers, template, seed, max_tokens)
        table, found = _attributed(model, halves, places, contrast.name)
        preferences = cue_results.preferences(contrast.name, table, seed)
    about["model"] = asdict(model.signature)
    about["several_tokens"] = any(len(own.answer_a + own.answer_b) > 2 for own in halves.held_out.rivals)

    shifts = premise(preferences.iloc[0], about).outcome == "found" and all(len(own.m) for own in found.values())
    components = _components(found[False], found[True]) if shifts else pd.DataFrame(columns=_COMPONENTS)
    means = mean_activations(model, halves.ranking.contexts, places) if shifts else {}
    untried = {"faithfulness": _CURVE, "shared": ["ranked_on", *_CURVE], "attention": leaders.ATTENTION}
    untried |= {"examples": leaders.EXAMPLES, "neurons": leaders.TOKENS}
    tables = {name: pd.DataFrame(columns=columns) for name, columns in untried.items()}
    tables |= {"components": components, "cases": table, "preferences": preferences.drop(columns="contrast")}
    return Ranked(Circuit(contrast.name, **tables, about=about, means=means), halves)


def _orders(circuit: Circuit) -> dict[str, Order]:
    return {str(kind): rows[["layer", "index"]].to_numpy() for kind, rows in circuit.components.groupby("component")}


def _foreign_orders(
    model: HookedModel, own: Mapping[str, Order], others: Sequence[Circuit]
) -> dict[str, dict[str, Order]]:
    """By kind of component, and then by the contrast that ranked them."""
    foreign: dict[str, dict[str, Order]] = {kind: {} for kind in own}
    for other in others:
        for kind, order in _orders(other).items():
            is_alike = kind not in own or np.array_equal(np.unique(order, axis=0), np.unique(own[kind], axis=0))
            if not (is_alike and other.origin.matches(model.signature)):
                raise DialocError(f"The circuit of {other.contrast} is of another model.")
            if kind in own:
                foreign[kind][other.contrast] = order
    return foreign


def _in_common(first: Order, second: Order) -> int:
    return len(set(map(tuple, first.tolist())) & set(map(tuple, second.tolist())))


def _described(model: HookedModel, circuit: Circuit, half: cases.Half, top: int) -> Circuit:
    ranked = {kind: list(map(tuple, order.tolist()[:top])) for kind, order in _orders(circuit).items()}
    tables: dict[str, Any] = {}
    if heads := ranked.get("head"):
        tables["attention"] = leaders.attention_table(model, half, heads, f"Reading attention on {circuit.contrast}")
        tables["examples"] = leaders.attention_examples(model, half, heads[:_HEADS_SHOWN])
    if neurons := ranked.get("neuron", [])[:_NEURONS_READ]:
        tables["neurons"] = leaders.neuron_table(model, half, neurons)
    return replace(circuit, **tables)


@torch.no_grad()
def confirm(model: HookedModel, ranked: Ranked, others: Sequence[Circuit], top: int, seed: int) -> Circuit:
    circuit, half = ranked.circuit, ranked.halves.held_out
    if circuit.components.empty:
        return circuit
    orders = _orders(circuit)
    foreign = _foreign_orders(model, orders, others)
    listed = {kind: list(own.values()) for kind, own in foreign.items()}
    patcher = Patcher(model)
    effects = patch_leaders(patcher, half, orders, listed, circuit.means, top, seed, circuit.contrast)
    reverse = patch_leaders(patcher, half.reversed(), orders, listed, None, 0, seed, f"{circuit.contrast} in reverse")
    shifts = circuit.cases.query("held_out").eval("m_b - m_a").to_numpy()
    ranked_on = {other.contrast: other.cases.query("not held_out")["difference"] for other in others}
    is_new = {name: ~half.table["difference"].isin(seen).to_numpy() for name, seen in ranked_on.items()}
    components, curves, shared = circuit.components.copy(), [], []
    for kind, own in effects.items():
        rows = components.index[components["component"] == kind][:top]
        exact = [inference.mean(moved, *half.units) for moved in own.singles.T]
        components.loc[rows, ["exact", "exact_low", "exact_high"]] = np.array(exact)
        curves.append(faithfulness_table(own, reverse[kind], shifts, half.units, seed).assign(component=kind))
        for number, name in enumerate(foreign[kind]):
            table = shared_table(own, reverse[kind], number, is_new[name], shifts, half.units, seed)
            table["in_common"] = [_in_common(orders[kind][:size], foreign[kind][name][:size]) for size in table["size"]]
            shared.append(table.assign(ranked_on=name, component=kind))

    def joined(tables: list[pd.DataFrame], empty: pd.DataFrame) -> pd.DataFrame:
        return pd.concat(tables, ignore_index=True)[list(dict.fromkeys([*empty, *tables[0]]))] if tables else empty

    tables = {"faithfulness": joined(curves, circuit.faithfulness), "shared": joined(shared, circuit.shared)}
    return _described(model, replace(circuit, components=components, **tables), half, top)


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
        seed: Chooses the halves, the cues and the random sets.
        max_tokens: Longer pairs are skipped and counted.
    """
    check_positive(top=top)
    if len({other.contrast for other in others}) < len(others):
        raise DialocError("Two of the other circuits are of contrasts with the same name. Give each its own.")
    options: dict[str, Any] = {"at": at, "component": component, "answers": answers, "template": template}
    ranked = rank(model, as_contrast(contrast), cues=cues, seed=seed, max_tokens=max_tokens, **options)
    return confirm(model, ranked, others, top, seed)
