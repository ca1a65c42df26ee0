"""The four kinds of case, each with its null. A seeded hash picks a null, so the order of the pairs does not matter."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import pandas as pd

from dialoc import files
from dialoc.causal.alignment import decision_points
from dialoc.causal.answers import answer_cases
from dialoc.causal.cases import Case, Cases
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.templates import TEXT
from dialoc.contrasts.text import words
from dialoc.contrasts.units import shares_most_words, units_of
from dialoc.cues.choices import CUES, case_table
from dialoc.cues.following import CuedCases, cued_cases
from dialoc.errors import check_choice
from dialoc.models import HookedModel
from dialoc.models.layout import Sentence
from dialoc.models.pairs import MAX_TOKENS, report_skipped, tokenize_pairs

_FARTHEST_PARTNER = 200  # places along the ring; without a limit, pairs that are all alike would take quadratic time


def null_partners(
    prompts: Sequence[Sentence], are_unrelated: Callable[[int, int], bool], closing: int, seed: int
) -> list[Sentence]:
    """For each prompt, the next unrelated one in a ring of those that end in the same token; or else nothing.

    The `closing` tokens of a chat template are not the prompt's.
    """
    by_ending, partners = defaultdict(list), [Sentence()] * len(prompts)
    for number in sorted(range(len(prompts)), key=lambda number: files.digest([seed, prompts[number]])):
        by_ending[prompts[number][-1 - closing]].append(number)
    for ring in by_ending.values():
        for place, number in enumerate(ring):
            others = (ring[(place + step) % len(ring)] for step in range(1, min(len(ring), _FARTHEST_PARTNER)))
            unrelated = (prompts[other] for other in others if are_unrelated(number, other))
            partners[number] = next((prompt for prompt in unrelated if prompt != prompts[number]), ())
    return partners


def _table(pairs: Sequence[Any]) -> pd.DataFrame:
    return pd.DataFrame({"pair_id": [pair.id for pair in pairs], "unit": units_of(pairs)})


def at_last_token(
    model: HookedModel,
    contrast: Pairs,
    *,
    unrelated: Literal["words", "unit"] = "words",
    seed: int = 0,
    max_tokens: int = MAX_TOKENS,
) -> Cases:
    """Each pair's two sentences, without answers. The null is another pair's side a that ends in the same token.

    Args:
        model: The model.
        contrast: A `Contrast`, a list of pairs of strings, or a DataFrame.
        unrelated: Whether that other sentence must differ in most of its "words", or only be of another "unit".
        seed: Chooses it.
        max_tokens: Longer pairs are skipped and counted.
    """
    check_choice("kind of null", unrelated, ("words", "unit"))
    pairs = tokenize_pairs(model, as_contrast(contrast), max_tokens)
    table, vocabulary = _table(pairs.contrast), [set(words(text)) for text in pairs.contrast.texts_a]
    units, targets = table["unit"].tolist(), list(map(tuple, pairs.a))
    tests = {"words": lambda x, y: not shares_most_words(vocabulary[x], vocabulary[y])}
    tests["unit"] = lambda x, y: units[x] != units[y]
    partners = null_partners(targets, tests[unrelated], len(model.encoder.closing), seed)
    by_pair = zip(targets, map(tuple, pairs.b), partners, pairs.contrast, strict=True)
    rows = [Case(a, b, null_source=partner, pair=pair) for a, b, partner, pair in by_pair]
    return Cases(rows, table, pairs.contrast.name, pairs.skipped)


def after_cues(cued: CuedCases, skipped: dict[str, str]) -> Cases:
    by_pair, rows = defaultdict(list), []
    for choice in cued.cases:
        by_pair[choice.words.pair].append(choice)
    for pair, ring in by_pair.items():
        for choice, following in zip(ring, ring[1:] + ring[:1], strict=True):
            a, b, other = choice.after_a, choice.after_b, following.after_a
            null = other.context if following is not choice and other.tokens == a.tokens else ()
            rows.append(Case(a.context, b.context, (a.token_a,), (a.token_b,), null, pair=pair))
    return Cases(rows, case_table(cued.cases), cued.name, skipped, cued.passed_over)


def at_cues(
    model: HookedModel, contrast: Pairs, *, cues: int = CUES, seed: int = 0, max_tokens: int = MAX_TOKENS
) -> Cases:
    """Each pair's choice, after a cue's side a and after its side b. The null is side a of another of its cues.

    Args:
        model: The model.
        contrast: A `Contrast`, a list of pairs of strings, or a DataFrame.
        cues: How many other pairs to put before each choice. The null needs two.
        seed: Chooses the cues.
        max_tokens: Longer pairs are skipped and counted.
    """
    pairs = tokenize_pairs(model, as_contrast(contrast), max_tokens)
    return after_cues(cued_cases(model, pairs.contrast, cues, seed), pairs.skipped)


def at_decisions(model: HookedModel, contrast: Pairs, *, seed: int = 0, max_tokens: int = MAX_TOKENS) -> Cases:
    """Both sides, cut just before a word's two forms part. The null is side a of another pair with that choice.

    Args:
        model: The model.
        contrast: Pairs that align word by word. A `Contrast`, a list of pairs of strings, or a DataFrame.
        seed: Chooses that other pair.
        max_tokens: Longer pairs are skipped and counted.
    """
    pairs = tokenize_pairs(model, as_contrast(contrast), max_tokens)
    points, passed_over = decision_points(model.encoder, pairs.contrast)
    by_choice, rows, described = defaultdict(list), [], []
    for case, *_ in points:
        by_choice[case.answer_a, case.answer_b].append(case)
    for case, word_a, word_b in points:
        others = sorted(other.target for other in by_choice[case.answer_a, case.answer_b] if other.pair != case.pair)
        null = others[int(files.digest([seed, case.target]), 16) % len(others)] if others else ()
        rows.append(replace(case, null_source=null))
        described.append((case.pair.id, word_a, word_b, " / ".join(sorted([word_a.lower(), word_b.lower()]))))
    table = pd.DataFrame(described, columns=["pair_id", "word_a", "word_b", "unit"], dtype=str)
    return Cases(rows, table, pairs.contrast.name, pairs.skipped, passed_over)


def at_answers(
    model: HookedModel,
    contrast: Pairs,
    *,
    answers: Sequence[str] | None = None,
    template: str = TEXT,
    reverse: bool = False,
    seed: int = 0,
    max_tokens: int = MAX_TOKENS,
) -> Cases:
    """Each pair's two prompts and two answers. The null is another unit's side a that ends in the same token.

    Args:
        model: The model.
        contrast: A `Contrast`, a list of pairs of strings, or a DataFrame.
        answers: Side a's answer and side b's, for all pairs. By default each pair's columns `answer_a` and `answer_b`.
        template: The prompt, in which `{text}` marks the sentence's place.
        reverse: Exchanges the sides, and the answers with them.
        seed: Chooses that other unit.
        max_tokens: Longer pairs are skipped and counted.
    """
    contrast, encoder = as_contrast(contrast), model.encoder
    found, skipped = answer_cases(contrast, answers, template, encoder, model.max_positions, max_tokens, reverse)
    report_skipped(contrast.name, skipped, len(found))
    cases, both_words, prompts = zip(*found, strict=True)
    table, rows = _table([case.pair for case in cases]), []
    table[["word_a", "word_b"]], units = both_words, table["unit"].tolist()
    partners = null_partners(prompts, lambda x, y: units[x] != units[y], len(encoder.closing), seed)
    for case, prompt, partner in zip(cases, prompts, partners, strict=True):
        rows.append(replace(case, null_source=partner and partner + case.target[len(prompt) :]))
    return Cases(rows, table[["pair_id", "word_a", "word_b", "unit"]], contrast.name, skipped)
