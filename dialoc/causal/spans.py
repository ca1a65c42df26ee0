"""A case's five spans: the sentence `before` its first difference, its differing `word`s, its `rest`, the `start` of
the text that follows it, and the `last` token."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import accumulate, pairwise
from os.path import commonprefix
from typing import Any

from dialoc.causal.cases import LAST, Case, Cases, Stretch
from dialoc.contrasts import Pair
from dialoc.contrasts.cells import fields_of
from dialoc.contrasts.templates import filled
from dialoc.contrasts.text import pieces
from dialoc.contrasts.typos import with_typos
from dialoc.cues.choices import choices_after
from dialoc.models import HookedModel
from dialoc.models.layout import Sentence
from dialoc.models.tokens import token_pieces

SPANS = ("before", "word", "rest", "start", LAST)
_NO_SENTENCE = "Q0Q"  # it ends as no sentence does, and so shows which tokens come after the sentence


def word_edges(tokenizer: Any, ids: Sentence) -> list[int]:
    """The positions at which a word or a mark begins, and the end."""
    texts = token_pieces(tokenizer, ids) if ids else []
    inside = {place for start, end in pieces("".join(texts)) for place in range(start + 1, end)}
    ends = accumulate(map(len, texts))
    return sorted({0, len(ids), *(n + 1 for n, end in enumerate(ends) if texts[n] and end not in inside)})


def spans_between(tokenizer: Any, target: Sentence, source: Sentence, after: int) -> dict[str, list[Stretch]]:
    """The last `after` tokens of both follow the sentence. Its words are aligned, whatever their number."""
    sentences = [ids[: len(ids) - max(after, 1)] for ids in (target, source)]
    edges = [word_edges(tokenizer, ids) for ids in sentences]
    a, b = ([ids[start:end] for start, end in pairwise(cuts)] for ids, cuts in zip(sentences, edges, strict=True))
    same = len(commonprefix([a, b]))  # type: ignore[arg-type]
    spans: dict[str, list[Stretch]] = {"before": [(range(edges[0][same]),) * 2], "word": [], "rest": []}
    for tag, *bounds in SequenceMatcher(None, a[same:], b[same:], autojunk=False).get_opcodes():
        from_a, to_a, from_b, to_b = (edges[n // 2][same + int(bound)] for n, bound in enumerate(bounds))
        spans["rest" if tag == "equal" else "word"].append((range(from_a, to_a), range(from_b, to_b)))
    return spans | {"start": [(range(len(sentences[0]), len(target) - 1), range(len(sentences[1]), len(source) - 1))]}


def _with_spans(model: HookedModel, case: Case, typos: str, context_of: Callable[[str], Sentence]) -> Case:
    def between(source: Sentence) -> dict[str, list[Stretch]]:
        after = len(commonprefix([ids[::-1] for ids in (case.target, source, without_sentence)]))  # type: ignore[misc]
        return spans_between(model.tokenizer, case.target, source, after)

    without_sentence, null = context_of(_NO_SENTENCE), context_of(typos)
    null = null if model.can_hold(null + case.answer_a + case.answer_b) else ()
    return replace(case, spans=between(case.source), null_source=null, null_spans=between(null) if null else {})


def with_spans(model: HookedModel, cases: Cases, pairs: Sequence[Pair], template: str, seed: int) -> Cases:
    """Cases at cues or at answers, of these pairs. Their null is now side a with typing errors."""
    by_id: Mapping[str, Pair] = {pair.id: pair for pair in pairs}

    def spanned(case: Case, row: Any) -> Case:
        pair = by_id[row.cue_id] if "cue_id" in cases.table else case.pair

        def after_cue(text: str) -> Sentence:
            found = choices_after(model.encoder, [pair.text_a, pair.text_b, text], case.pair)
            return found[-1].context if found else ()

        def prompt(text: str) -> Sentence:
            ids, length = model.encoder.answered(filled(template, fields_of(pair, "a") | {"text": text}), row.word_a)
            return tuple(ids[:length])

        def before_answer(text: str) -> Sentence:
            return prompt(text) + case.target[len(prompt(pair.text_a)) :]

        typos = with_typos(pair.text_a, pair.text_b, seed)
        return _with_spans(model, case, typos, after_cue if "cue_id" in cases.table else before_answer)

    return replace(cases, rows=list(map(spanned, cases.rows, cases.table.itertuples())))
