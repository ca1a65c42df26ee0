"""A model's answers to a task's prompts: chosen by log-probability, or written and then matched."""

from collections.abc import Sequence

import pandas as pd
import regex

from dialoc import work
from dialoc.behaviour.prompts import Prompts
from dialoc.contrasts.questions import Question, plain
from dialoc.models import generation, scoring
from dialoc.models.hooked import HookedModel

_KEYS = ["pair_id", "side", "template"]
_PROMPTS_A_STEP = 64
# A decimal point before a digit belongs to the answer. So do signs and brackets, as in -x, C# and [0, 1).
_MARKS = r"[\s\p{Quotation_Mark}\p{Terminal_Punctuation}*_`]"
_EDGES = regex.compile(rf"^(?:(?!\.\d){_MARKS})+|{_MARKS}+$")
_OPTION = regex.compile(r"^[(\[]?(\w+)[)\]]$")
_CURRENCY = regex.compile(r"\p{Sc} ?(?=-?\.?\d)|(?<=\d) ?\p{Sc}")
_IN_THOUSANDS = regex.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_DECIMAL = regex.compile(r"-?\d+\.(?!\d{3}$)\d+")  # 5.000 may be five thousand


def comparable(answer: str) -> str:
    """Without case, the marks at its edges, or the way a number is set: `$1,200.00` is `1200`."""
    text = " ".join(plain(answer).casefold().replace("−", "-").replace("–", "-").split())
    text = _EDGES.sub("", text) or text
    text = _CURRENCY.sub("", _OPTION.sub(r"\1", text))
    if _IN_THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    return text.rstrip("0").rstrip(".") if _DECIMAL.fullmatch(text) else text


def chosen(model: HookedModel, prompts: Prompts, question: Question, label: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The prompts with their answers, and a row for each choice of each."""
    logprobs = scoring.answer_logprobs(model, prompts.answered, label).reshape(len(prompts.table), -1)
    table = prompts.table.assign(answer=[question.choices[best] for best in logprobs.argmax(axis=1)])
    answers = table[_KEYS].merge(pd.DataFrame({"choice": question.choices}), how="cross")
    answers["logprob"] = logprobs.ravel()
    answers["chosen"] = answers["choice"] == table["answer"].repeat(len(question.choices)).array
    if question.answer:
        return table.assign(correct=table["answer"] == table["right"]), answers
    return table.drop(columns="right"), answers


def _matched(pattern: regex.Pattern[str], reply: str) -> str:
    match = pattern.search(reply)
    if not match:
        return ""
    return next((group for group in match.groups() if group is not None), match[0]).strip()


def written(model: HookedModel, prompts: Prompts, question: Question, label: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The prompts with their greedy replies, and a row for the answer in each."""

    def write(indices: Sequence[int]) -> work.Step:
        with work.using(work.Runner()):  # a step is one process's
            own = [prompts.tokens[index] for index in indices]
            found = generation.complete(model, own, max_new_tokens=question.max_new_tokens)
        return work.as_step([[index, reply.text, reply.finished] for index, reply in zip(indices, found, strict=True)])

    order = sorted(range(len(prompts.tokens)), key=lambda index: len(prompts.tokens[index]))
    parts = [order[start : start + _PROMPTS_A_STEP] for start in range(0, len(order), _PROMPTS_A_STEP)]
    steps = work.steps(label, parts, write, key=prompts.tokens)
    _, replies, finished = zip(*sorted(row for step in steps for row in work.from_step(step)), strict=True)
    table = prompts.table.assign(reply=replies, finished=finished)
    table["answer"] = [_matched(question.pattern, reply) for reply in replies]
    table["correct"] = table["answer"].map(comparable) == table["right"].map(comparable)
    return table, table[_KEYS].assign(choice=table["answer"], logprob=float("nan"), chosen=True)
