"""Which of a choice's two words the model prefers. Each is scored whole, so that `de` gains nothing from `dei`."""

import math
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from dialoc.contrasts.text import running, shows_its_end
from dialoc.cues.choices import Choice, WordChoice
from dialoc.models import scoring
from dialoc.models.engine import Engine
from dialoc.models.layout import Tokens

Asked = tuple[WordChoice, Choice | None]  # None: with no cue


class Scores(NamedTuple):
    m: float  # at the first token in which the sides part
    lead: float  # the log-probability of b's word less that of a's. NaN if a word outgrows the model's context


class _Text(NamedTuple):
    ids: Tokens
    queries: list[scoring.Query]
    prompt: int


def _ended(model: Engine, facing: WordChoice, sentences: Sequence[Tokens]) -> list[_Text]:
    """The text up to the end of each word, scored from where the two part."""
    cut, both = len(commonprefix(list(map(list, sentences)))), (facing.word_a, facing.word_b)
    if not cut or not model.can_hold(*sentences):
        return []
    ends = [[(len(ids) - 1, scoring.WORD_END)] * shows_its_end(word) for ids, word in zip(sentences, both, strict=True)]
    return [_Text(ids, scoring.every_token(ids, cut) + end, cut) for ids, end in zip(sentences, ends, strict=True)]


def _forms(model: Engine, facing: WordChoice, choice: Choice | None) -> list[_Text]:
    texts = [facing.start + word for word in (facing.word_a, facing.word_b)]
    if choice:
        return _ended(model, facing, model.encoder.unfinished([choice.lead + text for text in texts]))
    return _ended(model, facing, [model.encoder.scored(text)[0] for text in texts])


def _values(model: Engine, texts: Mapping[Any, _Text], label: str) -> dict[Any, np.ndarray]:
    sentences, queries, prompts = zip(*texts.values(), strict=True) if texts else ((), (), ())
    return dict(zip(texts, scoring.logprobs(model, sentences, queries, label, prompts), strict=True))


def _lead(of_a: np.ndarray, of_b: np.ndarray) -> float:
    """A word with nothing to score begins the other, in a script without spaces. It has what that one leaves."""
    total_a, total_b = (
        word.sum() if len(word) else np.log(max(-np.expm1(other.sum()), 1e-30))
        for word, other in ((of_a, of_b), (of_b, of_a))
    )
    return float(total_b - total_a)


def score_words(model: Engine, asked: Sequence[Asked], label: str) -> dict[Asked, Scores]:
    """The words and the first tokens are read in one pass, in which they share the cue and the start."""
    texts: dict[tuple[Asked, str], _Text] = {}
    for facing, choice in dict.fromkeys(asked):
        parts = dict(zip("ab", _forms(model, facing, choice), strict=False))
        if choice:
            length = len(choice.context)
            parts["m"] = _Text(choice.context, [(length - 1, token) for token in choice.tokens], length)
        texts |= {((facing, choice), part): text for part, text in parts.items()}
    values = _values(model, texts, label)
    return {
        key: Scores(
            float(np.diff(values[key, "m"])[0]) if (key, "m") in values else math.nan,
            _lead(values[key, "a"], values[key, "b"]) if (key, "a") in values else math.nan,
        )
        for key in asked
    }


class Writing(NamedTuple):
    """A choice that the model meets in its own text: in a chat, in its reply."""

    facing: WordChoice
    prompt: str
    written: str = ""  # what it has already written before the choice's sentence


def leads_in_writing(model: Engine, asked: Sequence[Writing], label: str) -> np.ndarray:
    """`Scores.lead` for each."""
    texts: dict[tuple[Writing, int], _Text] = {}
    for each in asked:
        answers = [running(each.written, each.facing.start + word) for word in (each.facing.word_a, each.facing.word_b)]
        sentences = [model.encoder.answered(each.prompt, answer)[0] for answer in answers]
        texts |= {(each, side): text for side, text in enumerate(_ended(model, each.facing, sentences))}
    values = _values(model, texts, label)
    return np.array([_lead(values[each, 0], values[each, 1]) if (each, 0) in values else math.nan for each in asked])
