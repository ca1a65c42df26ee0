"""The whole route of a variety: from the differing word, through the circuit's heads, to the choice."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from torch import Tensor

from dialoc import work
from dialoc.causal.cases import LAST, Case, Cases
from dialoc.causal.effects import patch
from dialoc.causal.forks import Patcher
from dialoc.causal.metrics import MARGIN
from dialoc.causal.sites import Site
from dialoc.causal.spans import SPANS, with_spans, word_edges
from dialoc.circuits import features
from dialoc.circuits.circuit import Circuit
from dialoc.circuits.claims import circuit_row, kind_of
from dialoc.circuits.direct import DirectPaths
from dialoc.circuits.directions import DIRECTIONS, DirectionTrial, with_span
from dialoc.circuits.features import subspace
from dialoc.circuits.fetching import SOURCES, sources_of
from dialoc.circuits.halves import Halves, halves_of
from dialoc.circuits.route_claims import control_of, passes, route_findings
from dialoc.circuits.route_view import draw_route
from dialoc.circuits.search import find
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.templates import TEXT
from dialoc.cues.choices import CUES
from dialoc.direction import Direction
from dialoc.errors import DialocError
from dialoc.models import HookedModel
from dialoc.models.pairs import MAX_TOKENS
from dialoc.models.points import point
from dialoc.models.tokens import token_pieces
from dialoc.results import Finding, Result
from dialoc.sae.loading import check_usable, check_width, takes_means

_SPANS = ["layer", "span", "recovered", "low", "high", "null", "lead_p", "units", "last_differs"]
_SHARED = ["fitted_on", "layer", "span", "cosine", "cosine_of_halves", "recovered", "low", "high", "own", "random"]
_EXAMPLE = ["span", "text", "text_a"]
TABLES = {"spans": _SPANS, "sources": SOURCES, "fetched": SOURCES[2:], "directions": DIRECTIONS}
TABLES |= {"promoted": ["layer", "span", "method", "toward", "token", "value"], "shared": _SHARED, "example": _EXAMPLE}
_MOST_HEADS, _TOKENS_LISTED, _EXAMPLE_TOKENS = 8, 8, 16
_FITTING_CUES = 2  # of each pair. Elsewhere it has one, since a further cue adds no unit
_STILL_THERE, _ARRIVED = 0.75, 0.8


class Best(NamedTuple):
    direction: Direction
    span: str
    mean: Tensor  # the mean difference in the same place


@dataclass(frozen=True, eq=False)
class Route(Result):
    """If there is no clear effect to explain, all tables but `preferences` are empty."""

    contrast: str
    preferences: pd.DataFrame  # one row: the shift and its test
    about: dict[str, Any]  # at, names, passed_over, skipped; and choice, the example's two words
    spans: pd.DataFrame  # layer, span, recovered, low, high, null
    sources: pd.DataFrame  # layer, index, span, recovered, low, high, null
    fetched: pd.DataFrame  # the same for all those heads together
    directions: pd.DataFrame  # layer, span, method, rank, recovered, low, high, removed, chosen
    promoted: pd.DataFrame  # the tokens that `direction` promotes toward each side
    shared: pd.DataFrame  # fitted_on, cosine, and what that other contrast's direction recovers here
    example: pd.DataFrame  # span, text, text_a: a row for each word
    best: Best | None = None
    halves: Halves | None = None

    @property
    def direction(self) -> Direction:
        """The best of rank 1: by the half that it was fitted on, among those that pass their test if any do."""
        if self.best is None:
            raise DialocError(f"{self.contrast} has no direction, as its route was not traced. See its findings.")
        return self.best.direction

    def to_frame(self) -> pd.DataFrame:
        return self.by_contrast("spans")

    def _draw(self, axes: Axes) -> None:
        draw_route(axes, self.spans, self.sources, self.example, self.about)

    def _findings(self) -> Iterable[Finding]:
        return route_findings(self.by_contrast, {self.contrast: self.about})


def _first_cues(cases: Cases, count: int = 1) -> Cases:
    return cases.take(cases.table.groupby("pair_id").head(count).index)


def why_not_its_circuit(model: HookedModel, circuit: Circuit, halves: Halves) -> str:
    """Running a few of its cases again shows another template, chat or hook."""
    cases, ours = circuit.cases, pd.concat([halves.choosing.table, halves.held_out.table], ignore_index=True)
    if not circuit.origin.matches(model.signature):
        return "it is of another model"
    if len(circuit.components) and "head" not in set(circuit.components["component"]):
        return "it has no heads"
    if not set(ours) <= set(cases) or cases[list(ours)].to_numpy().tolist() != ours.to_numpy().tolist():
        return "it is of other pairs, cues or seed"
    some = halves.choosing.rows[:4]
    m, _ = Patcher(model).values(some, [Site(model.n_layers - 1)], MARGIN, "Checking the circuit")
    rounding = 1e-2 if model.dtype.itemsize > 2 else 0.5
    is_same = np.allclose(m[:, :2], cases[["m_a", "m_b"]][: len(some)].astype(float), atol=rounding)
    return "" if is_same else "it was found with other texts, prompts or hooks"


def heads_of(circuit: Circuit) -> list[tuple[int, int]]:
    if not any(kind_of(row) == "head" and row.outcome == "found" for _, row in circuit.findings().iterrows()):
        return []
    size = circuit_row(circuit.faithfulness.query("component == 'head'"))["size"]
    return circuit.top(min(size, _MOST_HEADS), "head").members


def _spans(model: HookedModel, halves: Halves, seed: int) -> tuple[pd.DataFrame, dict[str, int]]:
    """The table; and by span, the layer for its directions, which the held-out half has no say in."""
    choosing, held_out = _first_cues(halves.choosing), _first_cues(halves.held_out)
    table = pd.concat([choosing.table, held_out.table], ignore_index=True)
    cases = Cases([*choosing.rows, *held_out.rows], table, choosing.name)
    sites = [Site(layer, span=span) for layer in range(model.n_layers) for span in SPANS]
    effects = patch(model, cases, sites)
    # The last token of the last layer recovers everything by construction.
    tested, untested = effects.at_sites(slice(-1)).curves(seed=seed), effects.at_sites([-1]).curves(seed=seed)
    curves = pd.concat([tested, untested.assign(lead_p=np.nan)], ignore_index=True)
    recovered = effects.take(np.arange(len(choosing.rows))).resampled(seed)[0].reshape(model.n_layers, -1)[:-1]
    word, last = recovered[:, SPANS.index("word")], recovered[:, SPANS.index(LAST)]
    layers = {"word": np.flatnonzero(word >= min(word.max(), _STILL_THERE * word.max()))[-1:]} if len(word) else {}
    layers |= {LAST: np.flatnonzero(last >= min(last.max(), _ARRIVED))[:1]} if len(last) else {}
    curves["last_differs"] = np.mean([case.target[-1] != case.source[-1] for case in cases.rows])
    table = curves.rename(columns={"transfer": "recovered"}).reindex(columns=_SPANS)
    return table, {span: int(found[0]) for span, found in layers.items() if len(found)}


def sae_layer(model: HookedModel, sae: Any) -> int:
    check_usable(sae, model)
    check_width(sae, model.d_model)
    outputs = {point(layer): layer for layer in range(model.n_layers - 1)}
    inputs = {point(layer + 1, "resid_pre"): layer for layer in outputs.values()}
    if sae.cfg.metadata.hook_name not in outputs | inputs or takes_means(sae):
        raise DialocError(
            f"A route needs an SAE of single tokens between two blocks, not of {sae.cfg.metadata.hook_name}."
        )
    return (outputs | inputs)[sae.cfg.metadata.hook_name]


def _trial(model: HookedModel, halves: Halves, layer: int, span: str, seed: int) -> DirectionTrial | None:
    choosing, held_out = (with_span(half, span) for half in halves[:2])
    choosing, held_out = _first_cues(choosing, _FITTING_CUES), _first_cues(held_out)
    return DirectionTrial(model, choosing, held_out, layer, span, seed) if choosing.rows and held_out.rows else None


def _with_directions(
    model: HookedModel, way: Route, halves: Halves, layers: Mapping[str, int], sae: Any, seed: int, learn: bool
) -> Route:
    at_sae = None if sae is None else sae_layer(model, sae)
    places = sorted(
        {(layer, span) for span, chosen in layers.items() for layer in (chosen, at_sae) if layer is not None}
    )

    def tried(place: tuple[int, str]) -> work.Step:
        layer, span = place
        if (trial := _trial(model, halves, layer, span, seed)) is None:
            return work.as_step([])
        table, vectors = trial.run(sae if layer == at_sae else None, learn and layer == layers[span])
        whole = way.spans.set_index(["layer", "span"])["recovered"][layer, span]
        left_out = halves.held_out.table["pair_id"].nunique() - trial.testing.count
        rows = table.assign(layer=layer, span=span, whole_span=whole, left_out=left_out).to_dict("records")
        return work.as_step(rows) | {method: vector.numpy() for method, vector in vectors.items()}

    done = work.steps(f"Directions of {way.contrast}", places, tried, key=None, whole=True)
    steps = dict(zip(places, done, strict=True))
    table = pd.DataFrame([row for step in steps.values() for row in work.from_step(step)], columns=DIRECTIONS)
    ranked = []
    for _, row in table.query("rank == 1 and method != 'random'").iterrows():
        if (vector := torch.tensor(steps[row.layer, row.span][row.method])).any():
            is_shown = passes(row, control_of(row, table), max(row.lead_p, row.removed_p))
            found = Direction(vector, int(row.layer), row.method, way.contrast, model.signature)
            # By the lesser of the two, since an exchange alone can work through a path that the model never uses.
            merit = is_shown, min(row.on_training, row.removed_on_training)
            ranked.append((merit, Best(found, row.span, torch.tensor(steps[row.layer, row.span]["mean"]))))
    if not ranked:
        return replace(way, directions=table)
    _, best = max(ranked, key=lambda each: each[0])
    return replace(way, directions=table, best=best, promoted=_promoted(model, best.direction, best.span))


def _promoted(model: HookedModel, direction: Direction, span: str) -> pd.DataFrame:
    logits, rows = DirectPaths(model).logits_along(direction.unit), []
    for toward, signed in [] if logits is None else [("b", logits), ("a", -logits)]:
        values, tokens = (each.tolist() for each in signed.topk(_TOKENS_LISTED))
        place = direction.layer, span, direction.method, toward
        rows += [(*place, model.tokenizer.decode([token]), value) for token, value in zip(tokens, values, strict=True)]
    return pd.DataFrame(rows, columns=TABLES["promoted"])


def _example(model: HookedModel, cases: Cases) -> tuple[pd.DataFrame, list[str]]:
    """A short case with every span, word by word; and its two answers. It is not picked for how it comes out."""

    def awkwardness(number: int) -> tuple[int, ...]:
        case = cases.rows[number]
        missing = sum(not all(case.positions(span)) for span in SPANS)
        return missing, len(case.stretches("word")), abs(len(case.source) - _EXAMPLE_TOKENS)

    number = min(range(len(cases.rows)), key=awkwardness)
    case, rows = cases.rows[number], []
    opening = max(len(model.encoder.opening), case.source[0] in model.tokenizer.all_special_ids)
    of_a, of_b = (token_pieces(model.tokenizer, ids) for ids in (case.target, case.source))
    stretches = [(span, *both) for span in SPANS for both in case.stretches(span)]
    for span, in_a, in_b in sorted(stretches, key=lambda each: (each[2].start, each[1].start)):
        edges = [edge for edge in word_edges(model.tokenizer, case.source) if in_b.start < edge < in_b.stop]
        for start, end in pairwise([in_b.start, *edges * (span != "word"), in_b.stop]):
            text, text_a = "".join(of_b[start:end]), "".join(of_a[in_a.start : in_a.stop])
            text_a *= span == "word" or (span == LAST and text_a != text)
            rows += [(span, text, text_a)] if text_a or end > max(start, opening) else []
    return pd.DataFrame(rows, columns=_EXAMPLE), cases.table.loc[number, ["word_a", "word_b"]].tolist()


@torch.no_grad()
def trace(
    model: HookedModel, circuit: Circuit, halves: Halves, sae: Any, template: str, seed: int, learn: bool
) -> Route:
    about = {name: circuit.about[name] for name in ("at", "names", "passed_over", "skipped")}
    empty = {name: pd.DataFrame(columns=columns) for name, columns in TABLES.items()}
    way = Route(circuit.contrast, circuit.preferences, about, **empty)
    if circuit.components.empty:
        return way
    choosing, held_out = (
        with_spans(model, _first_cues(half, _FITTING_CUES), halves.pairs, template, seed) for half in halves[:2]
    )
    halves = halves._replace(choosing=choosing, held_out=held_out)
    spans, layers = _spans(model, halves, seed)
    sources, fetched = sources_of(model, _first_cues(held_out), heads_of(circuit), seed)
    example, about["choice"] = _example(model, held_out)
    way = replace(way, spans=spans, sources=sources, fetched=fetched, example=example, halves=halves)
    return _with_directions(model, way, halves, layers, sae, seed, learn)


def _differing_tokens(case: Case) -> frozenset[int]:
    return frozenset(case.target) ^ frozenset(case.source)


@torch.no_grad()
def beside_others(model: HookedModel, way: Route, others: Sequence[Route], seed: int) -> Route:
    """Each other's mean difference, in its best direction's place, on the held-out cases that are new to it.

    Means are compared, since two learned directions can differ where the model does not tell them apart.
    """
    rows = []
    for other in others:
        if not (way.halves and other.halves and other.best):
            continue
        (direction, span, their_mean), held_out = other.best, way.halves.held_out
        if direction.origin and not direction.origin.matches(model.signature):
            raise DialocError(f"The route of {other.contrast} is of another model.")
        fitted_on = set(map(_differing_tokens, other.halves.choosing.rows))
        is_new = ~held_out.table["difference"].isin(other.halves.choosing.table["difference"])
        is_new &= np.array([_differing_tokens(case) not in fitted_on for case in held_out.rows], dtype=bool)
        halves = way.halves._replace(held_out=held_out.take(np.flatnonzero(is_new)))
        if trial := _trial(model, halves, direction.layer, span, seed):
            mean, held_mean = (features.differences(runs).mean(dim=0) for runs in (trial.fitting, trial.testing))
            cosines = [float(torch.cosine_similarity(mean, vector, dim=0)) for vector in (their_mean, held_mean)]
            theirs, ours = (trial.row(trial.moves([subspace(each[:, None])])) for each in (their_mean, mean))
            random = trial.random_moves(1, 1).exchanged.sum() / trial.shifts.sum()
            recovered = [theirs[name] for name in ("recovered", "low", "high")]
            rows.append((other.contrast, direction.layer, span, *cosines, *recovered, ours["recovered"], random))
    return replace(way, shared=pd.DataFrame(rows, columns=_SHARED))


def route(
    model: HookedModel,
    contrast: Pairs,
    *,
    circuit: Circuit | None = None,
    sae: Any = None,
    others: Sequence[Route] = (),
    at: Literal["cue", "answer"] = "cue",
    answers: Sequence[str] | None = None,
    template: str = TEXT,
    cues: int = CUES,
    per_half: int | None = None,
    learn: bool = True,
    seed: int = 0,
    max_tokens: int = MAX_TOKENS,
) -> Route:
    """Traces the shift between the sides: where it is in each layer, which heads fetch it, and along which direction.

    The sides may have any lengths, and differ in any number of words.

    Args:
        model: The model, with any active hooks.
        contrast: A `Contrast`, a list of pairs of strings, or a DataFrame.
        circuit: From `find` or `load`, with the same pairs and settings. By default the heads are searched first.
        sae: An SAE of the residual, from `dialoc.sae`. Its leading features are tried too.
        others: Routes of other contrasts in the same model. Their directions are tried here too.
        at: "cue" for the cued choice, or "answer" for your own answers.
        answers: Side a's answer and side b's, for all pairs. By default each pair's columns `answer_a` and `answer_b`.
        template: For answers: the prompt, in which `{text}` marks the sentence's place.
        cues: How many other pairs to put before each choice, in the test of the cue and in the circuit.
        per_half: The most pairs to take in each half. The test of the cue still has them all.
        learn: Also learns subspaces, beside the mean difference.
        seed: Chooses the halves, the cues, the typing errors and the random subspaces.
        max_tokens: Longer pairs are skipped and counted.
    """
    options: dict[str, Any] = {"at": at, "answers": answers, "template": template, "cues": cues, "seed": seed}
    contrast, options["per_half"] = as_contrast(contrast), per_half
    halves = halves_of(model, contrast, max_tokens=max_tokens, **options)
    if sae is not None:
        sae_layer(model, sae)  # before the long work
    if circuit and (reason := why_not_its_circuit(model, circuit, halves)):
        raise DialocError(f"That circuit does not fit this route: {reason}.")
    circuit = circuit or find(model, contrast, component="head", top=1, max_tokens=max_tokens, **options)
    way = trace(model, replace(circuit, contrast=contrast.name), halves, sae, template, seed, learn)
    return beside_others(model, way, others, seed)
