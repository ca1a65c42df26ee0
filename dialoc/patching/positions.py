"""Patching every aligned token of one pair, at every layer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from os.path import commonprefix

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes

from dialoc.causal.builders import at_answers, at_last_token
from dialoc.causal.cases import Case
from dialoc.causal.effects import MIN_BASELINE_KL
from dialoc.causal.forks import Patcher
from dialoc.causal.metrics import DIVERGENCE, Measure, Metric, measure_of
from dialoc.causal.sites import Site
from dialoc.contrasts import Contrast, Pair
from dialoc.contrasts.cells import fields_of
from dialoc.contrasts.pairs import as_pair
from dialoc.contrasts.templates import TEXT, filled, without_last_spaces
from dialoc.errors import DialocError, check_choice
from dialoc.models.hooked import HookedModel
from dialoc.models.layout import Sentence
from dialoc.models.pairs import MAX_TOKENS
from dialoc.patching.layer_claims import map_findings
from dialoc.patching.map_view import draw_map
from dialoc.results import Finding, Result

_SITES_A_STEP = 256


@dataclass(frozen=True)
class PositionMap(Result):
    tokens: pd.DataFrame  # position, source_position, token, source_token; and in a chat, template
    transfer: Float[np.ndarray, "layer token"]
    kl_baseline: float  # NaN for answers or a metric...
    m: tuple[float, float] | None = None  # ...which have this instead, on side a and on side b

    def to_frame(self) -> pd.DataFrame:
        layers = pd.DataFrame({"layer": range(len(self.transfer))})
        baseline = {"m_a": self.m[0], "m_b": self.m[1]} if self.m else {"kl_baseline": self.kl_baseline}
        return layers.merge(self.tokens, how="cross").assign(**baseline, transfer=self.transfer.ravel())

    def _draw(self, axes: Axes) -> None:
        draw_map(axes, self.to_frame())

    def _findings(self) -> Iterable[Finding]:
        return map_findings(self.to_frame().assign(contrast=""))


def aligned_tokens(target: Sequence[int], source: Sequence[int]) -> list[tuple[int, int]]:
    """Equal stretches align token by token. Differing ones align from their ends, where a word is complete."""
    pairs = []
    for _, start, end, source_start, source_end in SequenceMatcher(
        None, target[:-1], source[:-1], autojunk=False
    ).get_opcodes():
        pairs += [(end - back, source_end - back) for back in range(min(end - start, source_end - source_start), 0, -1)]
    return [*pairs, (len(target) - 1, len(source) - 1)]


def _mapped(
    model: HookedModel, case: Case, aligned: Sequence[tuple[int, int]], component: str, measure: Measure
) -> tuple[float, float, Float[np.ndarray, "layer token"]]:
    """`measure` of the target, of the source, and of the target with each aligned token patched in each layer."""
    # Before the first difference both runs are the same, unless a hook tells them apart.
    same = 0 if model.hooked else len(commonprefix([case.target[:-1], case.source[:-1]]))
    moving = {str(n): (range(x, x + 1), range(y, y + 1)) for n, (x, y) in enumerate(aligned) if max(x, y) >= same}
    layers, patcher = model.points.layers_with(component), Patcher(model)
    sites, cases = (
        [Site(layer, component, span=name) for layer in layers for name in moving],
        [replace(case, spans=moving)],
    )
    parts = [sites[start : start + _SITES_A_STEP] for start in range(0, len(sites), _SITES_A_STEP)]
    labels = [f"Patching positions, part {number + 1} of {len(parts)}" for number in range(len(parts))]
    values = [patcher.values(cases, part, measure, label)[0][0] for part, label in zip(parts, labels, strict=True)]
    patched = np.full((model.n_layers, len(aligned)), np.nan)  # a hybrid model's other layers have nothing to patch
    patched[layers] = values[0][0]
    patched[np.ix_(layers, list(map(int, moving)))] = np.hstack([row[2:] for row in values]).reshape(len(layers), -1)
    return float(values[0][0]), float(values[0][1]), patched


def _labels(model: HookedModel, text: str, ids: Sentence, has_answers: bool) -> list[str]:
    """A prompt may have a start token before the text's, and the answers' common beginning after them."""
    text = without_last_spaces(text) if has_answers else text
    before = len(model.encoder.prompt(text)) - len(model.encoder.whole([text])[0]) if has_answers else 0
    labels = dict(enumerate(model.encoder.labels(text), max(before, 0)))
    return [labels.get(position) or model.tokenizer.decode([token]) for position, token in enumerate(ids)]


def position_map(
    model: HookedModel,
    pair: Pair | tuple[str, str],
    *,
    component: str = "resid",
    answers: Sequence[str] | None = None,
    template: str = TEXT,
    metric: Metric | None = None,
    reverse: bool = False,
    max_tokens: int = MAX_TOKENS,
) -> PositionMap:
    """The transfer of the final prediction when one token of `a`, at one layer, is taken from `b`.

    Args:
        model: The model, with any active hooks.
        pair: A `Pair`, or two strings.
        component: "resid", "attn" or "mlp".
        answers: Side a's answer and side b's. The transfer is then of `m`, as in `answer_sweep`.
        template: With `answers`: the prompt, in which `{text}` marks the sentence's place.
        metric: `metric(logits, pair)` gives one number for the last token's logits, and the transfer is of that.
        reverse: Runs `b`, and patches from `a`.
        max_tokens: A longer pair is refused.
    """
    check_choice("component of a position map", component, ("resid", "attn", "mlp"))
    pair = as_pair(pair)
    contrast = Contrast(f"Pair {pair.id}", [pair])
    if answers is not None:
        found = at_answers(model, contrast, answers=answers, template=template, reverse=reverse, max_tokens=max_tokens)
    elif template != TEXT:
        raise DialocError("A template needs `answers`.")
    else:
        found = at_last_token(model, contrast.swapped() if reverse else contrast, max_tokens=max_tokens)
    (case,), measure = found.rows, measure_of(metric, found.rows)
    aligned = aligned_tokens(case.target, case.source)
    of_a, of_b, patched = _mapped(model, case, aligned, component, measure)
    if abs(of_b - of_a) < MIN_BASELINE_KL:
        same = "predict the same next token" if measure is DIVERGENCE else "give the same value"
        raise DialocError(f"Both sides of pair {case.pair.id} {same}, so nothing can transfer.")

    text_a, text_b = (filled(template, fields_of(case.pair, side)) for side in "ab")
    labels = _labels(model, text_a, case.target, answers is not None)
    source_labels = _labels(model, text_b, case.source, answers is not None)
    rows = [(ours, theirs, labels[ours], source_labels[theirs]) for ours, theirs in aligned]
    tokens = pd.DataFrame(rows, columns=["position", "source_position", "token", "source_token"])
    if model.encoder.closing:
        tokens["template"] = tokens["position"] >= model.encoder.own(model.encoder.whole([text_a])[0]).stop
    shown = (tokens["position"] >= len(model.encoder.opening)).to_numpy()  # a template's opening is the same on both
    baseline = (of_a, None) if measure is DIVERGENCE else (np.nan, (of_a, of_b))
    return PositionMap(tokens[shown].reset_index(drop=True), (patched[:, shown] - of_a) / (of_b - of_a), *baseline)
