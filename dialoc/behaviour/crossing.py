"""Several varieties at once: does the model tell them apart, or only hear that they are not the standard?"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from dialoc.behaviour.gap_view import draw_confusion
from dialoc.behaviour.gaps import Gap, gap
from dialoc.behaviour.groups import mean_of
from dialoc.contrasts import Contrast, Corpus
from dialoc.cues.choices import CUES, choices_after, copyable, margins, word_choices_of
from dialoc.cues.claims import CUE_PS
from dialoc.models import HookedModel
from dialoc.models.pairs import MAX_TOKENS
from dialoc.results import Finding, Result
from dialoc.stats import holm

_CONFUSION = ["cue_variety", "choice_variety", "shift", "low", "high", "cases", "noise_shift"]


@dataclass(frozen=True, eq=False)
class Confusion(Result):
    """Each cue and each choice is a variety against the corpus's dominant one."""

    data: str
    table: pd.DataFrame  # cue_variety, choice_variety, shift, low, high, cases, noise_shift
    gaps: Mapping[tuple[str, str], Gap]  # for every two varieties
    names: Mapping[str, str]  # of the columns' varieties

    def to_frame(self) -> pd.DataFrame:
        return self.table

    def _draw(self, axes: Axes) -> None:
        draw_confusion(axes, self.table, self.names)

    def _findings(self) -> Iterable[Finding]:
        return [finding for each in self.gaps.values() for finding in each._findings()]


def _corrected(gaps: Sequence[Gap]) -> list[Gap]:
    """A contrast's p is the largest of its test's parts."""
    p = np.array([each.preferences()[CUE_PS].to_numpy(dtype=float).max() for each in gaps])
    factors, is_tested = np.ones(len(gaps)), ~np.isnan(p)
    factors[is_tested] = holm(p[is_tested].tolist()) / p[is_tested]
    tested = max(int(is_tested.sum()), 1)
    return [replace(each, correction=(tested, factor)) for each, factor in zip(gaps, factors.tolist(), strict=True)]


def _shifts(model: HookedModel, cases: pd.DataFrame, choices: Contrast, cues: Contrast) -> pd.DataFrame:
    """The cases of `choices`, after the same rows of `cues`. A row that could be copied from is left out."""
    facing = {each.pair.id: each for each in word_choices_of(model.encoder, choices)[0]}
    leads, asked = {pair.id: (pair.text_a, pair.text_b) for pair in cues if not pair.defect}, {}
    for row, pair_id, cue_id in cases[["pair_id", "cue_id"]].itertuples():
        if cue_id not in leads or facing[pair_id].is_shown_by(copyable(*leads[cue_id])):
            continue
        both = choices_after(model.encoder, leads[cue_id], facing[pair_id].pair)
        if both and model.encoder.can_read(*leads[cue_id]) and model.can_hold(*(each.context for each in both)):
            asked[row] = both
    m = margins(model, [choice for both in asked.values() for choice in both], f"Crossing {choices.name}")
    return cases.loc[list(asked)].assign(shift=m[1::2] - m[::2])


def _crossed(model: HookedModel, contrasts: Mapping[str, Contrast], gaps: Mapping[str, Gap]) -> Iterator[tuple]:
    for cue_variety, cues in contrasts.items():
        for choice_variety, choices in contrasts.items():
            cases = gaps[choice_variety].cues
            rows = cases.eval("shift = m_b - m_a") if cues is choices else _shifts(model, cases, choices, cues)
            noise = (cases["m_a_evened"] - cases["m_a"]).mean()
            yield cue_variety, choice_variety, *mean_of("shift")(rows), len(rows), noise


def confusion(
    model: HookedModel, corpus: Corpus, *, cues: int = CUES, seed: int = 0, max_tokens: int = MAX_TOKENS
) -> Confusion:
    """Measures the gap between every two varieties, and how far a cue in each moves the choices of each.

    Args:
        model: The model, with any active hooks.
        corpus: A `Corpus`. Its dominant variety, or else its first, is the one that the others are set against.
        cues: How many other rows to put before each choice.
        seed: Chooses the cues and the typing errors, and seeds the tests.
        max_tokens: Longer pairs are skipped and counted.
    """
    twos = corpus.every_two()
    found = [gap(model, contrast, cues=cues, seed=seed, max_tokens=max_tokens) for contrast in twos.values()]
    gaps = dict(zip(twos, _corrected(found), strict=True))
    others = [b for a, b in twos if a == corpus.dominant]
    contrasts, their_gaps = ({b: each[corpus.dominant, b] for b in others} for each in (twos, gaps))
    table = pd.DataFrame(_crossed(model, contrasts, their_gaps), columns=_CONFUSION)  # type: ignore[arg-type]
    return Confusion(corpus.name, table, gaps, {column: corpus.variety(column).name for column in corpus.columns})
