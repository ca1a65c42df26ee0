"""Minimal pairs from a list of words and any sentences."""

import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from dialoc import files
from dialoc.contrasts.pairs import Contrast, Pair
from dialoc.contrasts.provenance import extended
from dialoc.contrasts.sources.sentences import Sentences, as_sentences
from dialoc.contrasts.text import pieces
from dialoc.contrasts.word_lists import forms_in
from dialoc.errors import DialocError, check_positive

log = logging.getLogger(__name__)
_RESEGMENTED = 2  # in a script without spaces, a word may fall into more pieces in a sentence than alone


class _Form(NamedTuple):
    entry: int
    text: str  # as it is listed
    is_of_b: bool


class _Match(NamedTuple):
    start: int
    end: int
    form: _Form


def _key(text: str) -> str:
    """Not case-folded, since `ß` against `ss` is a spelling."""
    return " ".join(unicodedata.normalize("NFC", text).replace("’", "'").lower().split())


def _forms(entries: Sequence[Pair]) -> dict[str, _Form]:
    """A form that is listed on both sides is side a's, and one that is listed twice is its first row's."""
    found: dict[str, _Form] = {}
    for is_of_b in (False, True):
        for number, entry in enumerate(entries):
            for text in forms_in(entry.text_b if is_of_b else entry.text_a):
                found.setdefault(_key(text), _Form(number, text, is_of_b))
    return found


def _matches(text: str, forms: Mapping[str, _Form], longest: int) -> Iterator[_Match]:
    """Whole words or phrases. Of two that begin in one place, the longer."""
    spans, done = pieces(text), 0
    for number, (start, _) in enumerate(spans):
        ends = [end for _, end in spans[number : number + longest] if _key(text[start:end]) in forms]
        if ends and start >= done:
            done = ends[-1]
            yield _Match(start, done, forms[_key(text[start:done])])


def _in_case_of(written: str, listed: str, new: str) -> str:
    """`written` is `listed` as it stands in the sentence."""
    if written == listed:
        return new
    if written.isupper() and len(written) > 1:
        return new.upper()
    if written.istitle() and " " in written:
        return " ".join(word[:1].upper() + word[1:] for word in new.split(" "))
    return new[:1].upper() + new[1:] if written[:1].isupper() else new.lower() if written.islower() else new


def _rewritten(text: str, matches: Sequence[_Match], number: int, entry: Pair) -> str:
    """With that entry's word in the other side's form."""
    for start, end, form in reversed(matches):
        if form.entry == number:
            new = forms_in(entry.text_a if form.is_of_b else entry.text_b)[0]
            text = text[:start] + _in_case_of(text[start:end], form.text, new) + text[end:]
    return text


def build_word_pairs(
    words: Contrast, sentences: Sentences | Sequence[str], *, per_word: int = 5, seed: int = 0
) -> Contrast:
    """Makes pairs that differ in one listed word. Each sentence is used once, for its rarest word that needs one.

    Args:
        words: The list, as from `load_contrast`. Its other columns pass on to the pairs, beside `word_a` and `word_b`.
        sentences: Any text in one of the two varieties. A sentence with a listed word of the other is left out.
        per_word: The most pairs for one row of the list.
        seed: Chooses among a word's sentences.
    """
    check_positive(per_word=per_word)
    source = as_sentences(sentences)
    entries = [entry for entry in words if forms_in(entry.text_a) and forms_in(entry.text_b) and not entry.defect]
    forms = _forms(entries)
    longest = max((len(pieces(form)) for form in forms), default=0) + _RESEGMENTED
    matches = {text: list(_matches(text, forms, longest)) for text in dict.fromkeys(source.texts)}
    uses = Counter(match.form.is_of_b for found in matches.values() for match in found)
    is_in_b = uses[True] > uses[False]
    mixed = [text for text, found in matches.items() if any(match.form.is_of_b != is_in_b for match in found)]
    log.info("The sentences are in side %s. %d with a word of the other side are left out.", "ab"[is_in_b], len(mixed))
    matches |= dict.fromkeys(mixed, [])
    holding = defaultdict(list)
    for text in sorted(filter(matches.__getitem__, matches), key=lambda text: files.digest([seed, text])):
        for number in {match.form.entry for match in matches[text]}:
            holding[number].append(text)
    used: dict[str, int] = {}
    for number in sorted(holding, key=lambda number: (len(holding[number]), number)):
        used |= dict.fromkeys([text for text in holding[number] if text not in used][:per_word], number)
    if not used:
        raise DialocError(f"No word of {words.name} stands in the {len(matches):,} sentences.")
    log.info("%d of the %d listed words have a sentence.", len(set(used.values())), len(entries))

    def pair_of(text: str) -> Pair:
        entry = entries[used[text]]
        other = _rewritten(text, matches[text], used[text], entry)
        text_a, text_b = (other, text) if is_in_b else (text, other)
        columns = {**entry.columns, "word_a": entry.text_a, "word_b": entry.text_b}
        return replace(entry, text_a=text_a, text_b=text_b, id="", columns=columns)

    sources = [*source.provenance.get("sources", []), *words.provenance.get("sources", [])]
    step = {"words": words.name, "per_word": per_word, "seed": seed}
    provenance = extended({**source.provenance, "sources": sources}, step)
    return Contrast(words.name, [pair_of(text) for text in matches if text in used], provenance)
