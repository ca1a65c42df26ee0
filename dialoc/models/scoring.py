"""Log-probabilities of chosen tokens at chosen places. A beginning that several sentences share is run once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from dialoc import work
from dialoc.fast_paths import FastPath
from dialoc.models.beginnings import Beginning
from dialoc.models.engine import Engine
from dialoc.models.layout import Row, Tokens, forked, padded, plan_batches, shared_prefix, slot_paths
from dialoc.models.tokens import word_enders

Query = tuple[int, int]  # a position in the sentence, and a token that might follow it
WORD_END = -1  # in the place of a query's token: any that ends the word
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
        self._call, self._longest_checked = object(), 0
        lengths = [len(sentence) for sentence in sentences]
        unasked = [ids[: min(own, default=(0, 0))[0]] for ids, own in zip(sentences, queries, strict=True)]
        self._beginning = Beginning(model, unasked, max(lengths))
        self._rests = [sentence[len(self._beginning) :] for sentence in sentences]
        self._rest_prompts = [prompt - len(self._beginning) for prompt in prompts]
        rows = self._rows(range(len(sentences)))
        # A cached token takes less memory than one that is run, but each row has its own copy.
        passes = plan_batches([width + len(self._beginning) // 4 for _, width in rows], model.batch_tokens)
        slots = sum(len(own) * rows[own[0]][1] for own in passes)
        cause = model.why_alone(max(lengths)) or "a recording is active" * model.is_recording
        cause = cause or "the texts have too little in common" * (slots >= _WORTH_SHARING * sum(lengths))
        refusal = model.refusals.of_masks_after_caches if self._beginning else model.refusals.of_masks
        self._path = FastPath("scoring", ("shared rows", "a row for each text"), refusal, cause)
        shared_plan = [[index for row in own for index in rows[row][0]] for own in passes]
        self.plan = model.plan(lengths) if cause else shared_plan

    def _rows(self, indices: Sequence[int]) -> list[_Filled]:
        groups = _by_prompt(self._rests, self._rest_prompts, indices)
        # A hook that counts from the end would treat a token differently in each prompt that shared it.
        return list(groups) if self._model.hooked else _packed(self._rests, groups, self._model.d_model)

    def _check_alone(self, index: int, final: Tensor) -> None:
        """A canary cannot show that the mask itself is wrong. Only a long sentence shows a misplaced window."""
        sentence = self._sentences[index]
        if not self._longest_checked or self._longest_checked <= self._model.attention_reach < len(sentence):
            batch = padded([sentence], prompts=[self._prompts[index]])
            self._model.check_same(final, self._model.final_residual(batch, lambda x: x[0, -1].clone()), [sentence])
            self._longest_checked = len(sentence)

    def _in_shared_rows(self, indices: list[int]) -> tuple[Tensor, dict[int, list[int]]]:
        members = [own for own, _ in self._rows(indices)]
        rows = [Row([self._rests[n] for n in own], [], [self._rest_prompts[n] for n in own]) for own in members]
        batch, inputs = replace(forked(rows, [], self._model.n_layers, share=True), live=None), {}
        if self._beginning:
            batch = self._beginning.before(batch)
            inputs = {"past_key_values": self._beginning.cache(len(rows)), "use_cache": True}
        hidden = self._model.final_residual(batch, inputs=inputs)
        self._model.check_same(hidden[:, -1], batch.at_ends(hidden)[:, 0], [self._sentences[own[0]] for own in members])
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
    return [row[: len(own)] for row, own in zip(values, queries, strict=True)]


def token_bits(model: Engine, texts: Iterable[str], label: str) -> dict[str, Float[np.ndarray, " token"]]:
    """By text, what each of its tokens costs, the first included. A text that is too long for the model is left out."""
    encoded = {text: model.encoder.scored(text) for text in texts}
    fitting = {text: scored for text, scored in encoded.items() if model.can_hold(scored[0])}
    sentences, queries = [ids for ids, _ in fitting.values()], [every_token(*scored) for scored in fitting.values()]
    found = logprobs(model, sentences, queries, label)
    return {text: -nats / math.log(2) for text, nats in zip(fitting, found, strict=True)}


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
