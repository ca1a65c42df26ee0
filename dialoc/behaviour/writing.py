"""Which variety does the model write: with no cue, after side a, and after side b?"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from dialoc.behaviour import reply_counts
from dialoc.behaviour.drift import DISTANCES, DRIFT, drift as drift_of
from dialoc.behaviour.group_claims import group_findings
from dialoc.behaviour.group_view import draw_forest
from dialoc.behaviour.groups import no_groups
from dialoc.behaviour.reply_claims import reply_findings
from dialoc.behaviour.reply_prompts import CUE_KINDS, CuedPrompt, cued_prompts
from dialoc.behaviour.reply_view import draw_shares
from dialoc.contrasts.cells import groups_of
from dialoc.contrasts.filler import own_filler
from dialoc.contrasts.marks import Marks, is_broken, try_counter
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.sources.sentences import Texts, texts_of
from dialoc.contrasts.text import words as words_of
from dialoc.contrasts.word_lists import Words, as_word_list
from dialoc.cues.choices import CUES
from dialoc.cues.following import cued_cases
from dialoc.errors import DialocError, check_positive
from dialoc.models import HookedModel, generation
from dialoc.models.pairs import MAX_TOKENS, tokenize_pairs
from dialoc.results import Finding, Result
from dialoc.results.sides import Sides, languages_of

_REPLIES = ["prompt_id", "cue", "reply", "marks_a", "marks_b", "words_a", "words_b", "broken", "prompt", "cue_id"]
_REPLIES += ["unit", "cue_unit"]
_PROMPTS_A_ROUND = 48


@dataclass(frozen=True, eq=False)
class Replies(Result):
    """A mark is a word of a reply that belongs to one side only."""

    contrast: str
    replies: pd.DataFrame  # prompt_id, cue, reply, marks_a, marks_b, words_a, words_b, broken, prompt
    rates: pd.DataFrame  # cue, rate, low, high, marks: b's share of the marks
    test: pd.DataFrame  # one row: the counter's check, and the rise of that share with real and with evened cues
    drift: pd.DataFrame  # tokens, rate_a, rate_b, shift, low, high, evened, holds
    skipped: dict[str, str]
    languages: tuple[str, ...] = ()
    by_group: pd.DataFrame = field(default_factory=no_groups)  # group, value, low, high: the rise after its cues

    def to_frame(self) -> pd.DataFrame:
        return self.by_contrast("replies")

    def _draw(self, axes: Axes) -> None:
        if len(self.by_group):
            draw_forest(axes, self.by_group)
        else:
            draw_shares(axes, self.rates, Sides.of(self.contrast, self.languages)[:2])

    def _findings(self) -> Iterable[Finding]:
        yield from reply_findings(self.by_contrast, {self.contrast: Sides.of(self.contrast, self.languages)})
        yield from group_findings(self.by_contrast("by_group"))


def _round(
    model: HookedModel, prompts: dict[int, CuedPrompt], marks: Marks, label: str, sampling: dict[str, Any]
) -> list[tuple[Any, ...]]:
    """A prompt's versions are sampled with the same noise, so that their replies differ less by chance."""
    tokens: dict[tuple[int, str], list[int]] = {}
    for number, prompt in prompts.items():
        encoded = {(number, text): model.encoder.prompt(text) for text in prompt.texts.values()}
        if model.can_hold(*([*ids, *[0] * sampling["max_new_tokens"]] for ids in encoded.values())):
            tokens |= encoded
    draws = [number for number, _ in tokens]
    written = generation.complete(model, list(tokens.values()), draws=draws, kept_as=label, **sampling)
    replies, rows = dict(zip(tokens, written, strict=True)), []
    for number in dict.fromkeys(draws):
        unit, cue, texts = prompts[number]
        copyable = {word for text in texts.values() for word in words_of(text)}  # the same after every cue
        for kind, text in texts.items():
            reply = replies[number, text].text
            found = marks.found(reply, copyable)
            counted = *map(len, found), *map(", ".join, found), is_broken(reply)
            rows.append((number, kind, reply, *counted, text, cue.shown.pair.id, unit, cue.shown.unit))
    return rows


def _check_prompts(model: HookedModel, prompts: Sequence[str], max_new_tokens: int) -> None:
    model.encoder.check_readable(*prompts)
    for number, text in enumerate(prompts or [""], 1):
        if not model.can_hold([*model.encoder.prompt(text), *[0] * max_new_tokens]):
            what = f"Prompt {number} and its reply" if prompts else "A prompt and its reply"
            raise DialocError(f"{what} need more than the model's {model.max_positions} positions.")


def replies(
    model: HookedModel,
    contrast: Pairs,
    *,
    prompts: Texts = (),
    words: Words = (),
    filler: Texts | None = None,
    marks: int = 60,
    samples: int = 240,
    max_new_tokens: int = 32,
    temperature: float = 1.0,
    drift: int = DISTANCES[-1],
    by: str | None = None,
    cues: int = CUES,
    seed: int = 0,
    max_tokens: int = MAX_TOKENS,
) -> Replies:
    """Samples text with no cue and after each side's sentences, and counts the words that belong to one side only.

    Inside `model.chat()` the model replies, and otherwise it continues the text.

    Args:
        model: The model, with any active hooks.
        contrast: A `Contrast`, a list of pairs of strings, or a DataFrame. Its pairs give the cues and the marks.
        prompts: What follows the cue: a list, or a file with one a line. By default a pair's shared start.
        words: Further marks: pairs of words, or a table with each side's in its first two columns.
        filler: For drift, sentences that belong to both sides. By default the contrast's identical pairs.
        marks: Sampling stops once the replies after a cue hold this many, on average over the two sides.
        samples: Or once this many prompts have been sampled, each after every kind of cue.
        max_new_tokens: The length of a reply.
        temperature: 1 samples the model's own distribution.
        drift: The most tokens of filler to put between a cue and a choice. 0 leaves drift out.
        by: A column that puts each pair in a group. Each group then has the rise after its cues.
        cues: How many pairs' starts each cue is put before, in turn.
        seed: Seeds the sampling, the cues, the typing errors and the tests.
        max_tokens: Longer pairs are skipped and counted.
    """
    check_positive(marks=marks, samples=samples, max_new_tokens=max_new_tokens, temperature=temperature)
    contrast, listed, prompts = as_contrast(contrast), as_word_list(words), list(dict.fromkeys(texts_of(prompts)))
    filler = own_filler(contrast) if filler is None else texts_of(filler)
    _check_prompts(model, prompts, max_new_tokens)
    pairs = tokenize_pairs(model, contrast, max_tokens)
    groups = groups_of(pairs.contrast, by) if by else {}
    counter, check = Marks.fit(pairs.contrast, listed), try_counter(pairs.contrast, listed, seed)
    cued = cued_cases(model, pairs.contrast, cues, seed)
    waiting, rows = islice(enumerate(cued_prompts(cued, prompts)), samples), []
    sampling = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    table = pd.DataFrame(columns=_REPLIES)
    while next_ones := dict(islice(waiting, _PROMPTS_A_ROUND)):
        rows += _round(model, next_ones, counter, f"Writing after {contrast.name}", sampling)
        table = pd.DataFrame(rows, columns=_REPLIES)
        counted = (table["marks_a"] + table["marks_b"]).groupby(table["cue"]).sum()
        # By the two together, so that swapping sides cannot change when it stops. More would not help a blind counter.
        if counted.get("a", 0) + counted.get("b", 0) >= 2 * marks or not check.sees:
            break
    table = table.astype({"marks_a": int, "marks_b": int, "broken": bool})
    distances, why_not = drift_of(cued, filler, counter, drift) if drift > 0 else (pd.DataFrame(columns=DRIFT), "")
    test = {f"counter_{name}": value for name, value in check._asdict().items()} | {"counter_sees": check.sees}
    test |= reply_counts.reply_test(table, seed) | {"drift_left_out": why_not}
    rates = reply_counts.rates(table, CUE_KINDS)
    found = Replies(contrast.name, table, rates, pd.DataFrame([test]), distances, pairs.skipped, languages_of(contrast))
    counted = table if check.sees else table.assign(marks_a=0, marks_b=0)
    return replace(found, by_group=reply_counts.rise_by_group(counted, by, groups, seed)) if by else found
