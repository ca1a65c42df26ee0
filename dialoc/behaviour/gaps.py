"""The gap between two varieties: what side b costs, and whether the model keeps to a variety that it has just read."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import pandas as pd
from matplotlib.axes import Axes

from dialoc.behaviour.changes import GapChange, gap_change
from dialoc.behaviour.costs import costs
from dialoc.behaviour.gap_claims import gap_findings
from dialoc.behaviour.gap_view import draw_bits, draw_rates
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.varieties import side_names
from dialoc.cues.choices import CUES
from dialoc.cues.claims import cue_test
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

    def to_frame(self) -> pd.DataFrame:
        return self.table.assign(contrast=self.contrast)[["contrast", *self.table]]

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
        return cue_test(self.contrast, self.cues, self.seed)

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
        if len(self.cues):
            draw_rates(axes, self.rates(), self.names)
        else:
            draw_bits(axes, self.table, self.names)

    def _findings(self) -> Iterable[Finding]:
        return gap_findings(self.summary(), self.preferences(), self.rates(), {self.contrast: self.passed_over})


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


def gap(
    model: HookedModel,
    contrast: Pairs,
    *,
    cues: int = CUES,
    yardstick: "Pairs | None" = None,
    seed: int = 0,
    max_tokens: int = MAX_TOKENS,
) -> Gap:
    """Scores both sides of every pair, and tests whether one sentence's variety changes the choice in another.

    Args:
        model: The model, with any active hooks.
        contrast: A `Contrast`, a list of pairs of strings, or a DataFrame.
        cues: How many other pairs to put before each choice. More give a steadier figure, and take longer.
        yardstick: Paraphrases within side a's variety. Side b must then cost more than a rewording does.
        seed: Chooses the cues and the typing errors, and seeds the tests.
        max_tokens: Longer pairs are skipped and counted.
    """
    pairs = _usable(model, contrast, max_tokens)
    cued = cued_cases(model, pairs.contrast, cues, seed)
    paraphrases = None if yardstick is None else _costs_alone(model, _usable(model, yardstick, max_tokens), seed)
    found = _costs_alone(model, pairs, seed)
    texts, sentence_bits = pairs.contrast.texts_a + pairs.contrast.texts_b, [*found.table.bits_a, *found.table.bits_b]
    table = _cued_table(cued, dict(zip(texts, sentence_bits, strict=True)))
    return replace(found, cues=table, passed_over=cued.passed_over, yardstick=paraphrases)
