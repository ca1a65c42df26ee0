"""Log-probabilities of chosen tokens at chosen places. A beginning that several sentences share is run once."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from dialoc import work
from dialoc.errors import first_line
from dialoc.models.beginnings import Beginning
from dialoc.models.engine import READOUT_ROWS, Engine
from dialoc.models.layout import Row, Tokens, forked, padded, shared_prefix, slot_paths
from dialoc.models.self_check import check_same, may_be_the_layout

log = logging.getLogger(__name__)

Query = tuple[int, int]  # a position in the sentence, and a token that might follow it
_Filled = tuple[list[int], int]  # the sentences of a row, and its width
_WORTH_SHARING = 0.9  # of the tokens, padding included
_MOST_ANSWER_SLOTS = 256  # in a row; past this, attention costs more than running the prompt again


def every_token(sentence: Tokens, first: int = 1) -> list[Query]:
    """The queries that score a sentence's own tokens, from the one at `first` on."""
    return [(position - 1, sentence[position]) for position in range(first, len(sentence))]


def _by_prompt(sentences: Sequence[Tokens], prompts: Sequence[int], indices: Sequence[int]) -> Iterator[_Filled]:
    """The sentences that have one prompt. Sorting puts those that begin alike next to each other."""

    def prompt_of(index: int) -> list[int]:
        return list(sentences[index][: prompts[index]])

    in_order = sorted(indices, key=lambda index: (prompt_of(index), list(sentences[index])))
    for prompt, together in groupby(in_order, prompt_of):
        first, *others = together
        members, width = [first], len(sentences[first])
        for index in others:
            new = len(sentences[index]) - shared_prefix(sentences[index], sentences[members[-1]])
            if width + new > len(prompt) + _MOST_ANSWER_SLOTS:
                yield members, width
                members, width, new = [], 0, len(sentences[index])
            members.append(index)
            width += new
        yield members, width


def _packed(sentences: Sequence[Tokens], groups: Iterator[_Filled], d_model: int) -> list[_Filled]:
    """Several prompts to a row."""
    usual = min(max(d_model // 4, 96), 256)  # attention costs more for each slot as a row widens
    rows: list[_Filled] = []
    for added, needed in groups:
        members, width = rows[-1] if rows else ([], 0)
        grown = width + needed - (shared_prefix(sentences[added[0]], sentences[members[-1]]) if members else 0)
        if members and grown <= max(usual, len(sentences[members[0]]) + usual // 2):
            rows[-1] = (members + added, grown)
        else:
            rows.append((added, needed))
    return rows


class _Scorer:
    """Shares rows for as long as they pass their checks, and from then on gives each sentence its own."""

    def __init__(
        self, model: Engine, sentences: Sequence[Tokens], queries: Sequence[Sequence[Query]], prompts: Sequence[int]
    ) -> None:
        self._model, self._sentences, self._queries, self._prompts = model, sentences, queries, prompts
        self._most_queries = max(map(len, queries))
        self._call, self._longest_checked = object(), 0
        lengths = [len(sentence) for sentence in sentences]
        unasked = [ids[: min(own, default=(0, 0))[0]] for ids, own in zip(sentences, queries, strict=True)]
        self._beginning = Beginning(model, unasked, max(lengths))
        self._rests = [sentence[len(self._beginning) :] for sentence in sentences]
        self._rest_prompts = [prompt - len(self._beginning) for prompt in prompts]
        rows = self._rows(range(len(sentences)))
        # A cached token takes less memory than one that is run, but each row has its own copy.
        passes = model.plan([width + len(self._beginning) // 4 for _, width in rows])
        slots = sum(len(own) * rows[own[0]][1] for own in passes)
        self._shares = not (model.has_raw_hooks or model.is_recording) and slots < _WORTH_SHARING * sum(lengths)
        shared_plan = [[index for row in own for index in rows[row][0]] for own in passes]
        self.plan = shared_plan if self._shares else model.plan(lengths)

    def _rows(self, indices: Sequence[int]) -> list[_Filled]:
        groups = _by_prompt(self._rests, self._rest_prompts, indices)
        # A hook that counts from the end would treat a token differently in each prompt that shared it.
        return list(groups) if self._model.hooked else _packed(self._rests, groups, self._model.d_model)

    def _check_alone(self, index: int, final: Tensor) -> None:
        """A canary cannot show that the mask itself is wrong. Only a long sentence shows a misplaced window."""
        sentence = self._sentences[index]
        if not self._longest_checked or self._longest_checked <= self._model.attention_reach < len(sentence):
            batch = padded([sentence], prompts=[self._prompts[index]])
            check_same(self._model.dtype, final, self._model.final_residual(batch, lambda x: x[0, -1].clone()))
            self._longest_checked = len(sentence)

    def _in_shared_rows(self, indices: list[int]) -> tuple[Tensor, dict[int, list[int]]]:
        members = [own for own, _ in self._rows(indices)]
        rows = [Row([self._rests[n] for n in own], [], [self._rest_prompts[n] for n in own]) for own in members]
        batch, inputs = replace(forked(rows, [], self._model.n_layers, share=True), live=None), {}
        if self._beginning:
            batch = self._beginning.before(batch)
            inputs = {"past_key_values": self._beginning.cache(len(rows)), "use_cache": True}
        hidden = self._model.final_residual(batch, inputs=inputs)
        check_same(self._model.dtype, hidden[:, -1], batch.at_ends(hidden)[:, 0])
        places, cached = {}, [-1] * len(self._beginning)
        for number, (own, row) in enumerate(zip(members, rows, strict=True)):
            for index, path in zip(own, slot_paths(row.sentences, share=True), strict=True):
                places[index] = cached + [number * hidden.shape[1] + slot for slot in path]
        hidden, longest = hidden.flatten(0, 1), max(indices, key=lambda index: len(self._sentences[index]))
        self._check_alone(longest, hidden[places[longest][-1]])
        return hidden, places

    def _in_own_rows(self, indices: list[int]) -> tuple[Tensor, dict[int, list[int]]]:
        finals: list[Tensor] = []
        places: dict[int, list[int]] = {}
        for rows in self._model.plan([len(self._sentences[index]) for index in indices]):
            own = [indices[row] for row in rows]
            prompts = [self._prompts[index] for index in own]
            batch = padded([self._sentences[index] for index in own], own, call=self._call, prompts=prompts)
            slots = sum(map(len, finals)) + torch.arange(batch.ids.numel()).view_as(batch.ids)
            places |= dict(zip(own, slots.tolist(), strict=True))
            finals.append(self._model.final_residual(batch).flatten(0, 1))
        return torch.cat(finals), places

    def _finals(self, indices: list[int]) -> tuple[Float[Tensor, "slot d_model"], dict[int, list[int]]]:
        """The last block's output, and where in it each sentence's tokens lie."""
        if self._shares:
            try:
                return self._in_shared_rows(indices)
            except Exception as error:
                if not may_be_the_layout(error):
                    raise
                self._shares = False
                log.info("This model cannot share a row (%s), so each sentence is run whole.", first_line(error))
        return self._in_own_rows(indices)

    def __call__(self, indices: list[int]) -> work.Step:
        hidden, places = self._finals(indices)
        asked = [(places[index][position], token) for index in indices for position, token in self._queries[index]]
        slots, tokens = torch.tensor(asked, dtype=torch.long).reshape(-1, 2).T
        distinct, which = slots.unique(return_inverse=True)
        answers = torch.empty(len(asked), dtype=torch.float64)
        for start in range(0, len(distinct), READOUT_ROWS):
            logits = self._model.readout(hidden[distinct[start : start + READOUT_ROWS]])
            own = (which >= start) & (which < start + READOUT_ROWS)
            rows = which[own] - start
            answers[own] = logits[rows, tokens[own]].cpu().double() - logits.logsumexp(dim=-1)[rows].cpu().double()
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
) -> list[Float[np.ndarray, " query"]]:
    """For each sentence, the log-probability in nats of each of its queries, under the active hooks.

    `prompts` says how many of each sentence's tokens are its prompt. Hooks see the rest as generated tokens.
    """
    if not sentences:
        return []
    model.check_lengths(sentences)
    scorer = _Scorer(model, sentences, queries, prompts or [len(sentence) for sentence in sentences])
    key = [sentences, queries, *([prompts] if prompts else [])]
    values = work.in_batches(label, scorer.plan, scorer, key=key)["values"]
    return [row[: len(own)] for row, own in zip(values, queries, strict=True)]


def answer_logprobs(model: Engine, answered: Sequence[tuple[Tokens, int]], label: str) -> Float[np.ndarray, " answer"]:
    """The summed log-probability of each answer. Each comes as `Encoder.answered` gives it.

    An answer's last token is predicted and never run, so answers of one token need only their prompt.
    """
    if model.is_recording:  # a recording has an entry for each text, with all of its tokens
        queries_of = [every_token(ids, first) for ids, first in answered]
        each = logprobs(model, [ids for ids, _ in answered], queries_of, label, [first for _, first in answered])
        return np.array([own.sum() for own in each])
    asked: dict[tuple[tuple[int, ...], int], list[Query]] = {}
    spans = []
    for ids, first in answered:
        queries = asked.setdefault((tuple(ids[:-1]), first), [])
        spans.append(slice(len(queries), len(queries) + len(ids) - first))
        queries += every_token(ids, first)
    sentences, prompts = [ids for ids, _ in asked], [first for _, first in asked]
    found = dict(zip(asked, logprobs(model, sentences, list(asked.values()), label, prompts), strict=True))
    return np.array(
        [found[tuple(ids[:-1]), first][own].sum() for (ids, first), own in zip(answered, spans, strict=True)]
    )
