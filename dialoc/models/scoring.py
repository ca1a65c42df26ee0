"""Log-probabilities of chosen tokens at chosen places. A beginning that several sentences share is run once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from dialoc import work
from dialoc.models.beginnings import Beginning
from dialoc.models.checked import CheckedPath
from dialoc.models.engine import Engine
from dialoc.models.layout import Tokens, padded
from dialoc.models.packing import Packer, Text
from dialoc.models.tokens import word_enders

Query = tuple[int, int]  # a position in the sentence, and a token that might follow it
WORD_END = -1  # in the place of a query's token: any that ends the word
_USUAL_ROW = 128  # slots


def every_token(sentence: Tokens, first: int = 1) -> list[Query]:
    """The queries that score a sentence's own tokens, from the one at `first` on."""
    return [(position - 1, sentence[position]) for position in range(first, len(sentence))]


def _logits_at(model: Engine, hidden: Tensor, slots: Tensor, tokens: Tensor) -> Float[Tensor, " query"]:
    return model.logits_of(hidden[slots], tokens[:, None])[:, 0].cpu().double()


def _logprobs_at(model: Engine, hidden: Tensor, slots: Tensor, tokens: Tensor) -> Float[Tensor, " query"]:
    distinct, which = slots.unique(return_inverse=True)
    found = torch.empty(2, len(slots), device=hidden.device)  # each query's logit, and its softmax's sum
    for start in range(0, len(distinct), model.readout_rows):
        logits = model.readout(hidden[distinct[start : start + model.readout_rows]])
        is_here = (which >= start) & (which < start + model.readout_rows)
        queries, ends = is_here.nonzero()[:, 0], (is_here & (tokens == WORD_END)).nonzero()[:, 0]
        rows = which[queries] - start
        found[:, queries] = torch.stack([logits[rows, tokens[queries]], logits.logsumexp(dim=-1)[rows]]).to(found)
        if len(ends):
            enders = torch.tensor([token for token in word_enders(model.tokenizer) if token < logits.shape[-1]])
            found[0, ends] = logits[which[ends] - start][:, enders].logsumexp(dim=-1).to(found)
    logit, total = found.cpu().double()
    return logit - total


class _Scorer:
    """Shares rows for as long as they pass their checks, and from then on gives each sentence its own."""

    def __init__(
        self,
        model: Engine,
        sentences: Sequence[Tokens],
        queries: Sequence[Sequence[Query]],
        prompts: Sequence[int],
        normalised: bool,
    ) -> None:
        self._read = _logprobs_at if normalised else _logits_at
        self._model, self._sentences, self._queries, self._prompts = model, sentences, queries, prompts
        self._most_queries = max(map(len, queries))
        self._call, lengths = object(), list(map(len, sentences))
        firsts = [min(asked, default=(0, 0))[0] for asked in queries]
        unasked = [ids[: min(first, prompt - 1)] for ids, first, prompt in zip(sentences, firsts, prompts, strict=True)]
        self._beginning = Beginning(model, unasked, max(lengths))
        cached = len(self._beginning)
        self._texts = [Text(tuple(ids[cached:]), n - cached) for ids, n in zip(sentences, prompts, strict=True)]
        # A cached token takes less memory than one that is run, but each row has its own copy.
        self._packer = Packer(model.d_model, model.hooked, row_cost=cached // 4)
        budget = model.batch_tokens * _USUAL_ROW // (_USUAL_ROW + self._packer.row_cost)
        cause = model.why_alone(max(lengths)) or "a recording is active" * model.is_recording
        cause = cause or "there is one text" * (len(sentences) == 1)
        refusal = model.refusals.of_masks_after_caches if cached else model.refusals.of_masks
        self._path = CheckedPath(model, "scoring", ("shared rows", "a row for each text"), refusal, cause)
        self.plan = model.plan(lengths) if cause else self._packer.passes([[text] for text in self._texts], budget)

    def _in_shared_rows(self, indices: list[int]) -> tuple[Tensor, dict[int, list[int]]]:
        packed = self._packer.lay_out([self._texts[index] for index in indices])
        (hidden,) = self._path.run_packed(packed, torch.arange(packed.batch.ids.numel()), beginning=self._beginning)
        cached = [-1] * len(self._beginning)
        return hidden, {index: cached + slots for index, slots in zip(indices, packed.slots, strict=True)}

    def _in_own_rows(self, indices: list[int]) -> tuple[Tensor, dict[int, list[int]]]:
        finals: list[Tensor] = []
        places: dict[int, list[int]] = {}
        for rows in self._model.plan([len(self._sentences[index]) for index in indices]):
            numbers = [indices[row] for row in rows]
            prompts = [self._prompts[index] for index in numbers]
            batch = padded([self._sentences[index] for index in numbers], numbers, call=self._call, prompts=prompts)
            slots = sum(map(len, finals)) + torch.arange(batch.ids.numel()).view_as(batch.ids)
            places |= dict(zip(numbers, slots.tolist(), strict=True))
            finals.append(self._model.final_residual(batch).flatten(0, 1))
        return torch.cat(finals), places

    def __call__(self, indices: list[int]) -> work.Step:
        # The last block's output, and where in it each sentence's tokens lie.
        hidden, places = self._path.run(partial(self._in_shared_rows, indices), partial(self._in_own_rows, indices))
        asked = [(places[index][position], token) for index in indices for position, token in self._queries[index]]
        slots, tokens = torch.tensor(asked, dtype=torch.long).reshape(-1, 2).T
        answers = self._read(self._model, hidden, slots, tokens)
        values = np.zeros((len(indices), self._most_queries))
        counts = np.array([len(self._queries[index]) for index in indices])
        values[np.arange(self._most_queries) < counts[:, None]] = answers.numpy()
        return {"values": values}


@torch.no_grad()
def logprobs(
    model: Engine,
    sentences: Sequence[Tokens],
    queries: Sequence[Sequence[Query]],
    label: str,
    prompts: Sequence[int] | None = None,
    *,
    normalised: bool = True,
) -> list[Float[np.ndarray, " query"]]:
    """For each sentence, the log-probability in nats of each of its queries, under the active hooks.

    `prompts` says how many of each sentence's tokens are its prompt. Hooks see the rest as generated tokens.
    Without `normalised` they are logits, which is enough for a difference at one place and reads out far less.
    """
    if not sentences:
        return []
    model.check_lengths(sentences)
    scorer = _Scorer(model, sentences, queries, prompts or [len(sentence) for sentence in sentences], normalised)
    key = [sentences, queries, normalised, *([prompts] if prompts else [])]
    values = work.in_batches(label, scorer.plan, scorer, key=key)["values"]
    return [row[: len(asked)] for row, asked in zip(values, queries, strict=True)]


def token_bits(model: Engine, texts: Iterable[str], label: str) -> dict[str, Float[np.ndarray, " token"]]:
    """By text, what each of its tokens costs, the first included. A text that is too long for the model is left out."""
    encoded = {text: model.encoder.scored(text) for text in texts}
    fitting = {text: scored for text, scored in encoded.items() if model.can_hold(scored[0])}
    sentences, queries = [ids for ids, _ in fitting.values()], [every_token(*scored) for scored in fitting.values()]
    found = logprobs(model, sentences, queries, label)
    return {text: -nats / math.log(2) for text, nats in zip(fitting, found, strict=True)}


def answer_logprobs(model: Engine, answered: Sequence[tuple[Tokens, int]], label: str) -> Float[np.ndarray, " answer"]:
    """The summed log-probability of each answer. Each comes as `Encoder.answered` gives it.

    An answer's last token is predicted and never run, so answers of one token need only their prompt. It may be
    `WORD_END`.
    """
    if model.is_recording:  # a recording has an entry for each text, with all of its tokens
        queries_of = [every_token(ids, first) for ids, first in answered]
        whole = [[token for token in ids if token != WORD_END] for ids, _ in answered]
        each = logprobs(model, whole, queries_of, label, [first for _, first in answered])
        return np.array([answer.sum() for answer in each])
    asked: dict[tuple[tuple[int, ...], int], list[Query]] = {}
    spans = []
    for ids, first in answered:
        queries = asked.setdefault((tuple(ids[:-1]), first), [])
        spans.append(slice(len(queries), len(queries) + len(ids) - first))
        queries += every_token(ids, first)
    sentences, prompts = [ids for ids, _ in asked], [first for _, first in asked]
    found = dict(zip(asked, logprobs(model, sentences, list(asked.values()), label, prompts), strict=True))
    return np.array(
        [found[tuple(ids[:-1]), first][span].sum() for (ids, first), span in zip(answered, spans, strict=True)]
    )
