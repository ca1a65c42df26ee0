"""Log-probabilities of chosen tokens at chosen places. A beginning that several sentences share is run once."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from dialoc import work
from dialoc.errors import first_line
from dialoc.models.engine import READOUT_ROWS, Engine
from dialoc.models.layout import Row, Tokens, forked, padded, shared_prefix, slot_paths
from dialoc.models.self_check import check_same, may_be_the_layout

log = logging.getLogger(__name__)

Query = tuple[int, int]  # a position in the sentence, and a token that might follow it
_WORTH_SHARING = 0.9  # of the tokens, padding included


def every_token(sentence: Tokens, first: int = 1) -> list[Query]:
    """The queries that score a sentence's own tokens, from the one at `first` on."""
    return [(position - 1, sentence[position]) for position in range(first, len(sentence))]


def _rows(sentences: Sequence[Tokens], indices: Sequence[int], d_model: int) -> list[tuple[list[int], int]]:
    """The sentences and the width of each row. Sorting puts those that begin alike next to each other."""
    usual = min(max(d_model // 4, 96), 256)  # attention costs more for each slot as a row widens
    rows: list[tuple[list[int], int]] = []
    for index in sorted(indices, key=lambda index: list(sentences[index])):
        sentence = sentences[index]
        members, width = rows[-1] if rows else ([], 0)
        grown = width + len(sentence) - (shared_prefix(sentence, sentences[members[-1]]) if members else 0)
        if members and grown <= max(usual, len(sentences[members[0]]) + usual // 2):
            rows[-1] = ([*members, index], grown)
        else:
            rows.append(([index], len(sentence)))
    return rows


class _Scorer:
    """Shares rows for as long as they pass their checks, and from then on gives each sentence its own."""

    def __init__(self, model: Engine, sentences: Sequence[Tokens], queries: Sequence[Sequence[Query]]) -> None:
        self._model, self._sentences, self._queries = model, sentences, queries
        self._most_queries = max(map(len, queries))
        self._call, self._longest_checked = object(), 0
        lengths = [len(sentence) for sentence in sentences]
        rows = _rows(sentences, range(len(sentences)), model.d_model)
        passes = model.plan([width for _, width in rows])
        slots = sum(len(own) * rows[own[0]][1] for own in passes)
        # A hook that counts from the end would treat a shared token differently in each sentence.
        self._shares = not model.hooked and slots < _WORTH_SHARING * sum(lengths)
        shared_plan = [[index for row in own for index in rows[row][0]] for own in passes]
        self.plan = shared_plan if self._shares else model.plan(lengths)

    def _check_alone(self, sentence: Tokens, final: Tensor) -> None:
        """A canary cannot show that the mask itself is wrong. Only a long sentence shows a misplaced window."""
        if not self._longest_checked or self._longest_checked <= self._model.attention_reach < len(sentence):
            alone = self._model.final_residual(padded([sentence]), lambda hidden: hidden[0, -1].clone())
            check_same(self._model.dtype, final, alone)
            self._longest_checked = len(sentence)

    def _in_shared_rows(self, indices: list[int]) -> tuple[Tensor, dict[int, list[int]]]:
        members = [own for own, _ in _rows(self._sentences, indices, self._model.d_model)]
        rows = [Row([self._sentences[index] for index in own], []) for own in members]
        batch = replace(forked(rows, [], self._model.n_layers, share=True), live=None)
        hidden = self._model.final_residual(batch)
        check_same(self._model.dtype, hidden[:, -1], batch.at_ends(hidden)[:, 0])
        places = {}
        for number, (own, row) in enumerate(zip(members, rows, strict=True)):
            for index, path in zip(own, slot_paths(row.sentences, share=True), strict=True):
                places[index] = [number * hidden.shape[1] + slot for slot in path]
        hidden, longest = hidden.flatten(0, 1), max(indices, key=lambda index: len(self._sentences[index]))
        self._check_alone(self._sentences[longest], hidden[places[longest][-1]])
        return hidden, places

    def _in_own_rows(self, indices: list[int]) -> tuple[Tensor, dict[int, list[int]]]:
        batch = padded([self._sentences[index] for index in indices], indices, call=self._call)
        hidden, width = self._model.final_residual(batch), batch.ids.shape[1]
        places = {index: list(range(row * width, (row + 1) * width)) for row, index in enumerate(indices)}
        return hidden.flatten(0, 1), places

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
    model: Engine, sentences: Sequence[Tokens], queries: Sequence[Sequence[Query]], label: str
) -> list[Float[np.ndarray, " query"]]:
    """For each sentence, the log-probability in nats of each of its queries, under the active hooks."""
    if not sentences:
        return []
    model.check_lengths(sentences)
    scorer = _Scorer(model, sentences, queries)
    values = work.in_batches(label, scorer.plan, scorer, key=[sentences, queries])["values"]
    return [row[: len(own)] for row, own in zip(values, queries, strict=True)]
