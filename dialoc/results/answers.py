"""A run's findings as plain sentences, for the report and the terminal. Each says no more than its finding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from dialoc.registry import analyses
from dialoc.results.circuit_findings import MOST, circuit_row, names_of, rows_of
from dialoc.results.cues import STRONG, Verdict, verdict
from dialoc.results.explanations import CLAIMS
from dialoc.results.findings import ONLY_APART, Estimate
from dialoc.results.runs import Run
from dialoc.results.sides import Sides, sides_in, titles_in, without_overrides
from dialoc.results.views import topic_of

_HEADS_NAMED = 8


@dataclass(frozen=True)
class Answer:
    claim: str  # empty in a run from before there were tests
    outcome: str
    short: str  # the answer itself
    evidence: str  # the numbers behind it, with their control
    exact: str  # the finding's own sentence
    is_retold: bool = False  # or else `short` and `evidence` are that sentence, in two parts
    contrast: str = ""


@dataclass(frozen=True)
class _Case:
    run: Run
    finding: Any  # a row of findings.csv
    sides: Sides

    @property
    def found(self) -> bool:
        return self.finding.outcome == "found"

    @property
    def estimate(self) -> Estimate:
        return Estimate.of(self.finding)

    @property
    def control(self) -> Estimate:
        return Estimate(self.finding.control_value)

    @property
    def layers(self) -> str:
        return f"of layers 0 to {self.run.record['model']['n_layers'] - 1}"

    def rows(self, table: str) -> pd.DataFrame:
        rows = self.run.table(table)
        return rows[rows["contrast"] == self.finding.contrast]


Told = tuple[str, str] | None  # the short answer and its evidence; or None, to leave it to the finding's sentence


def _rates_in_words(case: _Case) -> str:
    if "rates" not in case.run.tables:
        return ""
    rate, (a, b, *_) = {row.cue: Estimate(row.rate) for row in case.rows("rates").itertuples()}, case.sides
    return (
        f"It picks the word of {b} in {rate['none']:.0%} of choices with no cue, in {rate['a']:.0%} after a sentence "
        f"in {a}, and in {rate['b']:.0%} after one in {b}. After {a} with typing errors, it does so in "
        f"{rate['noise']:.0%}. "
    )


def _follows_cue(case: _Case) -> Told:
    row, model, b = case.rows("preferences").iloc[0], case.run.model_name, case.sides.b
    if case.run.settings.get("reverse"):
        return None
    weakly, leans = ", though weakly" if row.share < STRONG else "", f"After a sentence in {b}, {model} leans further"
    short = {
        Verdict.FOLLOWS: f"{leans} toward {b} in the next one{weakly}, and more than typing errors would make it.",
        Verdict.NO_SHIFT: f"A sentence in {b} is not shown to make {model} lean toward {b} in the next one.",
        Verdict.NOISE: f"{leans} toward {b}, but not clearly more than typing errors would make it.",
        Verdict.COPYING: f"{leans} toward {b}, but it may only be copying letters.",
    }[verdict(row)]
    evidence = f"{_rates_in_words(case)}The cue shifts the choice by {Estimate.of(row, 'gap'):.2f} logits. "
    if row.evened_points:
        evidence += f"With surprise and copying ruled out, the shift is {case.estimate:.2f}."
    return short, evidence.strip()


def _cost_in_words(case: _Case) -> str:
    row = case.rows("ratios").iloc[0]
    tokens, typos = Estimate(row.tokens_ratio), Estimate(row.typos_ratio)
    evidence = (
        f"The same {row.pairs} sentences take {case.estimate:.3f} times the bits, and {tokens:.2f} times the tokens."
    )
    return evidence + (f" As many typing errors take {typos:.3f} times the bits." if pd.notna(row.typos_ratio) else "")


def _costs_less(case: _Case) -> Told:
    short = f"{case.sides.b} is easier for {case.run.model_name} to predict than {case.sides.a}."
    return short[0].upper() + short[1:], _cost_in_words(case)


def _costs_more(case: _Case) -> Told:
    row, model, (a, b, *_) = case.rows("ratios").iloc[0], case.run.model_name, case.sides
    has_yardstick = case.finding.control == "paraphrases"
    if case.found:
        length = ", which its length may explain" if row.tokens_ratio >= case.estimate.low else ""
        short = f"{b} is harder for {model} to predict than {a}{length}."
    else:
        short = (
            f"{b} is not clearly harder for {model} to predict than {f'a rewording of {a}' if has_yardstick else a}."
        )
    evidence = _cost_in_words(case)
    evidence += f" A mere rewording takes {case.control:.3f} times the bits." if has_yardstick else ""
    return short[0].upper() + short[1:], evidence


def _beats_surface(case: _Case) -> Told:
    accuracy, (a, b, *_) = case.rows("probes").query("metric == 'accuracy'"), case.sides
    if accuracy.empty:  # it was trained on another contrast
        return None
    model = case.run.model_name
    return (
        f"Reading the inside of {model} tells {a} from {b} better than the wording alone does. {ONLY_APART}"
        if case.found
        else f"Reading the inside of {model} tells {a} from {b} in {Estimate(case.finding.value):.0%} of sentences, "
        f"which is not clearly better than the best control, {case.finding.control} ({case.control:.0%}).",
        f"The best probe, at layer {accuracy['layer'][accuracy['value'].idxmax()]} {case.layers}, is right in "
        f"{case.estimate:.0%} of sentences. The best control ({case.finding.control}) is right in "
        f"{case.control:.0%}, and chance is 50%.",
    )


def _commits(case: _Case) -> Told:
    row, model = case.rows("commit_layers").query("threshold == 0.5").iloc[0], case.run.model_name
    if pd.isna(row.layer):
        return None
    at = f"layer {row.layer:.0f} {case.layers}"
    if case.run.settings["at"] == "last":
        later, null = case.estimate, "never" if pd.isna(row.null_layer) else f"by layer {row.null_layer:.0f}"
        when = "not clearly earlier or later" if not case.found else "later" if later.value > 0 else "earlier"
        return (
            f"{case.sides.a} and {case.sides.b} part ways inside {model} {when} than two unrelated sentences do.",
            f"Half of the difference in its prediction arrives by {at}, and for unrelated sentences {null}. Only that "
            f"gap in layers is tested. On the pairs that have a control, it is {later:.0f}.",
        )
    effect = f"the effect of {'a cue' if case.run.settings['at'] == 'cue' else 'a sentence'} in {case.sides.b}"
    if case.run.settings["reverse"]:
        return None
    return (
        f"In {model}, half of {effect} on its choice of word has arrived by {at}."
        if case.found
        else f"No layer of {model} is shown to carry {effect}, beyond what an unrelated sentence does.",
        f"A patch at layer {row.layer:.0f} transfers {case.estimate:.0%} of the effect, and one from an unrelated "
        f"sentence {case.control:.0%}.",
    )


def _circuit(case: _Case) -> Told:
    kind, name, model = case.finding.control.split()[1].removesuffix("s"), case.finding.contrast, case.run.model_name
    row = circuit_row(rows_of(case.run.table("faithfulness"), name, kind))
    ranked, size = rows_of(case.run.table("components"), name, kind), int(row["size"])
    parts = "attention heads" if kind == "head" else "neurons"
    effect = f"the effect of {'a cue in ' if case.run.settings['at'] == 'cue' else ''}{case.sides.b}"
    if case.found:
        amount = "most" if row.recovered >= MOST else "part"
        carry = "carry" if size > 1 else "carries"
        short = f"In {model}, {size:,} of the {len(ranked):,} {parts} {carry} {amount} of {effect}."
    else:
        short = f"In {model}, no set of {parts} is shown to carry more of {effect} than a random one."
    evidence = f"On the held-out half of the pairs, the leading {size:,} carry {case.estimate:.0%} of it. As many "
    evidence += f"random ones carry {case.control:.0%} on average, and at most {Estimate(row.random_high):.0%}."
    if case.found and size <= _HEADS_NAMED:
        evidence += f" By layer and number: {', '.join(names_of(ranked[:size]))}."
    return short, evidence


def _steers(case: _Case) -> Told:
    row = case.rows("steering").query("chosen").iloc[0]
    moves = "moves" if case.found else "does not clearly move"
    return (
        f"Steering {moves} the choices of {case.run.model_name} between two forms of a word toward {case.sides.b}.",
        f"At layer {row.layer} and strength {row.strength:g}, held-out choices shift by {case.estimate:.2f} logits, "
        f"and with a random direction by {case.control:.2f}.",
    )


def _continues(case: _Case) -> Told:
    unsteered, tokens = case.rows("steering").iloc[0].target_rate, case.run.settings["max_new_tokens"]
    texts, b = case.rows("samples").query("side == 'a' and direction == 'none'"), case.sides.b
    return (
        f"When it writes freely, the steered model uses {b} more often."
        if case.found
        else f"In {len(texts)} short texts that it wrote, the steered model is not shown to use {b} more often.",
        f"Words or letters that mark it show in {case.estimate:.0%} of texts of up to {tokens} tokens, against "
        f"{Estimate(unsteered):.0%} without steering and {case.control:.0%} with a random direction.",
    )


_TELLERS: dict[str, Callable[[_Case], Told]] = {
    "follows cue": _follows_cue,
    "costs more": _costs_more,
    "costs less": _costs_less,
    "beats surface": _beats_surface,
    "commits apart from null": _commits,
    "circuit recovers": _circuit,
    "steers": _steers,
    "continues in b": _continues,
}


def is_older(run: Run) -> bool:
    analysis = analyses().get(run.experiment)
    return bool(analysis) and run.method_version < analysis.method_version  # type: ignore[union-attr]


def _exact(finding: Any, titles: dict[str, str]) -> str:
    if not finding.contrast:
        return without_overrides(finding.sentence)
    names = [finding.contrast] if finding.contrast in titles else finding.contrast.split(" and ")
    subject = " and ".join(titles.get(name, name) for name in names)
    return without_overrides(subject + finding.sentence.removeprefix(finding.contrast))


def answers(run: Run) -> list[Answer]:
    """An untested finding keeps its own sentence, which says why. So does one made by an older method."""
    sides, titles, found = sides_in(run), titles_in(run) | {"validation": "On validation pairs"}, []
    for _, finding in run.findings().iterrows():
        exact, teller = _exact(finding, titles), _TELLERS.get(finding.claim)
        told = None
        if teller and finding.contrast in sides and finding.outcome != "untested" and not is_older(run):
            told = teller(_Case(run, finding, own := sides[finding.contrast]))
            told = told if not told or own.are_named else (f"{own.title}: {told[0]}", told[1])
        first, stop, rest = exact.partition(". ")
        short, evidence = told or (first + stop.strip(), rest)
        found.append(Answer(finding.claim, finding.outcome, short, evidence, exact, bool(told), finding.contrast))
    return found


def is_own(run: Run, answer: Answer) -> bool:
    """Whether it answers the run's question, and is no premise from an earlier one."""
    return answer.claim in CLAIMS and CLAIMS[answer.claim].question in (0, topic_of(run).question)


def leading(run: Run, every: list[Answer]) -> list[Answer]:
    """Those that a reader needs: not the side checks, nor a premise that holds. A run with no others gives all.

    A variety that costs less is not also said not to cost more.
    """
    cheaper = {(answer.contrast, "costs more") for answer in every if answer.claim == "costs less"}
    every = [answer for answer in every if (answer.contrast, answer.claim) not in cheaper]
    telling = [own for own in every if is_own(run, own) or (own.claim in CLAIMS and own.outcome != "found")]
    flags = [own for own in every if own.claim == "conditions differ"]
    return flags + sorted(telling, key=lambda own: list(CLAIMS).index(own.claim)) if telling else every
