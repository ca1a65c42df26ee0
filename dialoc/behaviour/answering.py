"""A model's answers to a task's prompts: chosen by log-probability, or written and then matched."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import permutations

import numpy as np
import pandas as pd
import regex

from dialoc.behaviour.prompts import Asked, Option, Prompts
from dialoc.contrasts.matching import is_same_answer
from dialoc.contrasts.questions import Question
from dialoc.models import generation, scoring
from dialoc.models.hooked import HookedModel
from dialoc.models.tokens import word_enders

_KEYS = ["pair_id", "side", "template"]


def _goes_on(short: Option, long: Option) -> bool:
    return long.ids[: len(short.ids)] == short.ids and len(long.ids) > len(short.ids)


def _endings(model: HookedModel, options: Sequence[Option]) -> list[list[list[int]]]:
    """For each option, the tokens to score after it. The first ending counts for it, and any others against it.

    Where one choice begins another, as 1 may begin 10, each must also end: at a word's end, and not in a longer one.
    """
    if not any(_goes_on(short, long) for short, long in permutations(options, 2)):
        return [[[]] for _ in options]
    enders = set(word_enders(model.tokenizer))
    onward = [{long.ids[len(short.ids)] for long in options if _goes_on(short, long)} & enders for short in options]
    return [[[scoring.WORD_END], *([token] for token in sorted(tokens))] for tokens in onward]


def _logprobs(model: HookedModel, asked: Sequence[Asked], label: str) -> list[list[float]]:
    """By prompt and option."""
    endings = [_endings(model, each.options) for each in asked]
    answered = [
        ([*option.ids, *ending], option.first)
        for each, by_option in zip(asked, endings, strict=True)
        for option, its_endings in zip(each.options, by_option, strict=True)
        for ending in its_endings
    ]
    values = iter(scoring.answer_logprobs(model, answered, label).tolist())

    def total(count: int) -> float:
        ended, *going_on = (next(values) for _ in range(count))
        return ended + math.log(max(1 - sum(math.exp(other - ended) for other in going_on), 1e-9))

    return [[total(len(its_endings)) for its_endings in by_option] for by_option in endings]


def chosen(model: HookedModel, prompts: Prompts, question: Question, label: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The prompts with their answers, and a row for each choice of each."""
    by_shots, logprobs = defaultdict(list), dict[int, list[float]]()
    for number, each in enumerate(prompts.asked):
        by_shots[each.beginning].append(number)
    for numbers in by_shots.values():  # so that the shots are run once
        logprobs.update(zip(numbers, _logprobs(model, [prompts.asked[n] for n in numbers], label), strict=True))
    rows, picks = [], []
    for number, (row, _, options, _) in enumerate(prompts.asked):
        lengths = [len(option.text) if question.normalise_length else 1 for option in options]
        picks.append(pick := options[np.divide(logprobs[number], lengths).argmax()])
        for option, logprob in zip(options, logprobs[number], strict=True):
            rows.append((*map(row.get, _KEYS), option.text, logprob, option is pick, option.typed))
    answers = pd.DataFrame(rows, columns=[*_KEYS, "choice", "logprob", "chosen", "option"])
    table = prompts.table.assign(answer=[pick.text for pick in picks])
    if question.answer:
        return table.assign(correct=table["right_option"] == pd.Series([pick.typed for pick in picks])), answers
    return table.drop(columns=["right", "right_option"]), answers


def _matched(pattern: regex.Pattern[str], reply: str) -> str:
    match = pattern.search(reply)
    if not match:
        return ""
    return next((group for group in match.groups() if group is not None), match[0]).strip()


def written(model: HookedModel, prompts: Prompts, question: Question, label: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The prompts with their greedy replies, and a row for the answer in each."""
    tokens = [each.tokens for each in prompts.asked]
    found = generation.complete(model, tokens, max_new_tokens=question.max_new_tokens, kept_as=label)
    replies = [reply.text for reply in found]
    table = prompts.table.assign(reply=replies, finished=[reply.finished for reply in found])
    table["answer"] = [_matched(question.pattern, reply) for reply in replies]
    table["correct"] = list(map(is_same_answer, table["answer"], table["right"]))
    return table, table[_KEYS].assign(choice=table["answer"], logprob=float("nan"), chosen=True)
