"""The gap between two varieties: what side b costs, and whether the model keeps to a variety that it has just read."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import pandas as pd
from matplotlib.axes import Axes

from dialoc.behaviour.changes import GapChange, gap_change
from dialoc.behaviour.costs import costs
from dialoc.behaviour.gap_claims import gap_findings
from dialoc.behaviour.gap_view import draw_bits, draw_rates
from dialoc.behaviour.group_claims import group_findings
from dialoc.behaviour.group_view import draw_forest
from dialoc.behaviour.groups import by_group, mean_of, no_groups
from dialoc.contrasts.cells import groups_of
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.varieties import side_names
from dialoc.cues.choices import CUES
from dialoc.cues.claims import CUE_PS, cue_test
from dialoc.cues.following import CuedCases, cued_cases
from dialoc.cues.whole_words import Asked, score_words
from dialoc.inference import Units
from dialoc.models.hooked import HookedModel
from dialoc.models.pairs import MAX_TOKENS, TokenPairs, tokenize_pairs
from dialoc.models.tokens import leading_tokens
from dialoc.results import Estimate, Finding, Result


@dataclass(frozen=True)
class Gap(Result):
    """`m` is the logit of b's next token minus that of a's: `m_a` after the cue's side a, and `m_b` after its b.

    `whole_none`, `whole_a`, `whole_b` and `whole_noise` are the same for the whole words, after each kind of cue.
    """

    contrast: str
    names: tuple[str, str]  # of the two sides
    table: pd.DataFrame  # pair_id, bits_a, bits_b, tokens_a, tokens_b, bytes_a, bytes_b, bits_typos, unit, only_length
    cues: pd.DataFrame  # pair_id, cue_id, unit, cue_unit, word_a, word_b, m_a, m_b, m_a_evened, m_b_evened, shares_edit
    words: pd.DataFrame  # word_a, word_b, times, extra_bits, each
    passed_over: dict[str, int]  # pairs that face no cued choice, by reason
    skipped: dict[str, str]
    seed: int = 0
    yardstick: "Gap | None" = None
    by_group: pd.DataFrame = field(default_factory=no_groups)  # group, value, low, high: the shift at its choices
    groups: pd.DataFrame = field(default_factory=pd.DataFrame)  # cue_group, choice_group, shift, low, high
    correction: tuple[int, float] = (1, 1.0)  # in a corpus: how many contrasts are tested, and Holm's factor on p

    def summary(self) -> pd.DataFrame:
        """One row: the ratios of b to a, the share of pairs in which b costs more, and the test of the bits."""
        table, units = self.table, Units.of(self.table, self.seed)
        row = {"contrast": self.contrast, "name_a": self.names[0], "name_b": self.names[1], "pairs": len(table)}
        for name in ("bits", "tokens", "bytes"):
            row |= units.ratio(table[f"{name}_b"], table[f"{name}_a"]).columns(f"{name}_ratio")
        scored = table.dropna(subset="bits_typos")
        row |= Units.of(scored).ratio(scored["bits_typos"], scored["bits_a"]).columns("typos_ratio")
        row |= units.share(table["bits_b"] > table["bits_a"]).columns("share")
        tested = table[~table["only_length"]]  # a longer text costs more in any variety
        excess, units = tested["bits_b"] - tested["bits_a"], Units.of(tested, self.seed)
        row |= {"only_length": len(table) - len(tested), "units": units.count}
        row |= {"tested_excess": excess.sum(), "p": units.swap_p(excess)}
        row["yardstick"] = self.yardstick.contrast if self.yardstick else ""
        paraphrases = Estimate.of(self.yardstick.summary().iloc[0], "bits_ratio") if self.yardstick else Estimate()
        return pd.DataFrame([row | paraphrases.columns("yardstick_ratio")])

    def preferences(self) -> pd.DataFrame:
        """One row: the share of cued choices with `m_b > m_a`, the mean of that shift as `gap`, and the tests.

        `evened` is the shift that remains after evened cues, on the cases that share no edit with their cue.
        """
        row, (tested, factor) = cue_test(self.contrast, self.cues, self.seed), self.correction
        return row if tested == 1 else row.assign(**(factor * row[CUE_PS]).clip(upper=1), tested_with=tested)

    def rates(self) -> pd.DataFrame:
        """How often b's whole word is the likelier: with no cue, after a, after b, and after a with typing errors."""
        rows = []
        for cue in ("none", "a", "b", "noise"):
            scored = self.cues.dropna(subset=f"whole_{cue}")
            units = Units(scored["unit"]) if cue == "none" else Units.of(scored)
            rows.append((self.contrast, cue, *units.share(scored[f"whole_{cue}"] > 0)))
        return pd.DataFrame(rows, columns=["contrast", "cue", "rate", "low", "high"])

    def against(self, before: "Gap") -> GapChange:
        """A paired test of what has changed since `before`, such as by a hook: on the choices and on the bits."""
        return gap_change(self, before)

    def _draw(self, axes: Axes) -> None:
        if len(self.by_group):
            draw_forest(axes, self.by_group)
        elif len(self.cues):
            draw_rates(axes, self.rates(), self.names)
        else:
            draw_bits(axes, self.table, self.names)

    def _findings(self) -> Iterable[Finding]:
        yield from gap_findings(self.summary(), self.preferences(), self.rates(), {self.contrast: self.passed_over})
        yield from group_findings(self.by_contrast("by_group"))


def _cued_table(cued: CuedCases, bits: Mapping[str, float]) -> pd.DataFrame:
    cases = cued.cases
    by_cue: dict[str, list[Asked | None]] = {
        "none": [(case.words, None) for case in cases],
        "a": [(case.words, case.after_a) for case in cases],
        "b": [(case.words, case.after_b) for case in cases],
        "noise": [(case.words, case.after_a) if case else None for case in cued.evened(bits)],
    }
    asked = [key for keys in by_cue.values() for key in keys if key]
    scores = score_words(cued.model, asked, f"Cueing the words of {cued.name}")
    table = cued.table({choice: m for (_, choice), (m, _) in scores.items() if choice})
    for cue, keys in by_cue.items():
        table[f"whole_{cue}"] = pd.Series([scores[key].lead if key else math.nan for key in keys], dtype=float)
    return table


def _usable(model: HookedModel, contrast: Pairs, max_tokens: int) -> TokenPairs:
    if model.max_positions and not leading_tokens(model.tokenizer):  # the start token takes a position
        max_tokens = min(max_tokens, model.max_positions - 1)
    return tokenize_pairs(model, as_contrast(contrast), max_tokens)


def _costs_alone(model: HookedModel, pairs: TokenPairs, seed: int) -> Gap:
    table, words = costs(model, pairs, seed)
    name, first = pairs.contrast.name, pairs.contrast[0]
    no_cues = _cued_table(CuedCases(model, name, seed, [], {}), {})
    return Gap(name, side_names(first.lang_a, first.lang_b), table, no_cues, words, {}, pairs.skipped, seed)


def _with_groups(found: Gap, by: str, groups: Mapping[str, str]) -> Gap:
    cases = found.cues.assign(group=found.cues["pair_id"].map(groups), cue_group=found.cues["cue_id"].map(groups))
    cases = cases.assign(above=cases["m_b"] - cases["m_a"], below=1, evened=cases["m_b_evened"] - cases["m_a_evened"])
    shift, evened = mean_of("above"), mean_of("evened")
    crossed = [
        (*both, *shift(rows), evened(rows).value, len(rows)) for both, rows in cases.groupby(["cue_group", "group"])
    ]
    table = pd.DataFrame(crossed, columns=["cue_group", "choice_group", "shift", "low", "high", "evened", "cases"])
    return replace(found, by_group=by_group(cases, by, "shift", (shift, evened), found.seed), groups=table)


def gap(
    model: HookedModel,
    contrast: Pairs,
    *,
    cues: int = CUES,
    yardstick: "Pairs | None" = None,
    by: str | None = None,
    seed: int = 0,
    max_tokens: int = MAX_TOKENS,
) -> Gap:
    """Scores both sides of every pair, and tests whether one sentence's variety changes the choice in another.

    Args:
        model: The model, with any active hooks.
        contrast: A `Contrast`, a list of pairs of strings, or a DataFrame.
        cues: How many other pairs to put before each choice. More give a steadier figure, and take longer.
        yardstick: Paraphrases within side a's variety. Side b must then cost more than a rewording does.
        by: A column that puts each pair in a group. Each group then has the shift at its choices.
        seed: Chooses the cues and the typing errors, and seeds the tests.
        max_tokens: Longer pairs are skipped and counted.
    """
    pairs = _usable(model, contrast, max_tokens)
    groups = groups_of(pairs.contrast, by) if by else {}
    cued = cued_cases(model, pairs.contrast, cues, seed)
    paraphrases = None if yardstick is None else _costs_alone(model, _usable(model, yardstick, max_tokens), seed)
    found = _costs_alone(model, pairs, seed)
    texts, sentence_bits = pairs.contrast.texts_a + pairs.contrast.texts_b, [*found.table.bits_a, *found.table.bits_b]
    table = _cued_table(cued, dict(zip(texts, sentence_bits, strict=True)))
    found = replace(found, cues=table, passed_over=cued.passed_over, yardstick=paraphrases)
    return _with_groups(found, by, groups) if by else found
