"""A model's answers to a task's prompts: chosen by log-probability, or written and then matched."""

import pandas as pd
import regex

from dialoc.behaviour.prompts import Prompts
from dialoc.contrasts.questions import Question, plain
from dialoc.models import generation, scoring
from dialoc.models.hooked import HookedModel

_KEYS = ["pair_id", "side", "template"]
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
    found = generation.complete(model, prompts.tokens, max_new_tokens=question.max_new_tokens, kept_as=label)
    replies = [reply.text for reply in found]
    table = prompts.table.assign(reply=replies, finished=[reply.finished for reply in found])
    table["answer"] = [_matched(question.pattern, reply) for reply in replies]
    table["correct"] = table["answer"].map(comparable) == table["right"].map(comparable)
    return table, table[_KEYS].assign(choice=table["answer"], logprob=float("nan"), chosen=True)
