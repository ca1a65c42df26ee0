"""The words and quotation marks of a text in any script, and its form without typography."""

import re
import unicodedata
from functools import reduce
from itertools import accumulate, pairwise

import regex
from icu4py.breakers import CharacterBreaker, WordBreaker

Span = tuple[int, int]

APOSTROPHES = "‘’‚‛ʼ´`"
DASHES = "‐‑‒–—―−"
# Joiners (U+200C, U+200D) are left alone: some scripts spell with them.
INVISIBLE = "\u00ad\u061c\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\u2066\u2067\u2068\u2069\ufeff"
_PLAIN_LETTERS = str.maketrans(dict.fromkeys(INVISIBLE, "") | dict.fromkeys(APOSTROPHES, "'"))
_PLAIN = _PLAIN_LETTERS | str.maketrans(dict.fromkeys('"“”„‟«»‹›', "") | dict.fromkeys(DASHES, "-") | {"…": "..."})

# Unicode counts these as quotation marks, but they serve as apostrophes too.
_SINGLE = "'‘’‚‛＇"
_DOUBLE_QUOTE = regex.compile(rf"(?V1)[\p{{Quotation_Mark}}--[{_SINGLE}]]")
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_ENDS_UNSPACED = regex.compile(rf"[{_UNSPACED}]$")
_LETTER = rf"[\w--[{_UNSPACED}]]"  # one that an apostrophe can follow
_INSIDE = rf"(?:[^{_SINGLE}]|(?<={_LETTER})[{_SINGLE}](?={_LETTER}))+"
# Two marks may be two apostrophes, as in "told 'em we was goin'". So a doubtful pair is no quotation.
_NO_ELISION = r"(?!(?:[a-z]{1,2}|(?i:cause|bout|till?|round))\b)"
_SINGLY_QUOTED = regex.compile(
    rf"""(?xV1) (?<!{_LETTER}) (?:
        [{_SINGLE}] \w+ [{_SINGLE}]
      | [{_SINGLE}] (?=\S) {_INSIDE} (?<=\p{{P}}) [{_SINGLE}]
      | [‘‚‛] {_NO_ELISION} {_INSIDE} [{_SINGLE}]
      | [{_SINGLE}] {_NO_ELISION} (?=\S) {_INSIDE} (?<=\S) [{_SINGLE}] (?=\p{{P}}|$)
    ) (?!{_LETTER})"""
)
_SENTENCE_END = regex.compile(r"[\p{Sentence_Terminal}…][\p{Quotation_Mark})\]\s\p{Cf}]*$")
_WORDLIKE = regex.compile(r"[\p{L}\p{N}]")
# Thai and its neighbours have no space between words, but do have one between sentences.
_SET_CLOSE = regex.compile(r"(?V1)[\p{Han}\p{Hiragana}\p{Katakana}[\p{P}&&[\p{ea=W}\p{ea=F}]]]")
_CLOSES = regex.compile(r"[\p{Terminal_Punctuation}\p{Pe}](?!\w)")
_OPENS = regex.compile(r"(\p{Ps}|<[^\s<>/]+>)$")  # a bracket, or a tag such as <answer>
_SHORTEST_STEM = 4
_SURROGATE = re.compile("[\ud800-\udfff]")


def _spans(breaker: type[WordBreaker | CharacterBreaker], text: str) -> list[Span]:
    segments = breaker(_SURROGATE.sub("\ufffd", text), "en")
    return list(pairwise(accumulate(map(len, segments), initial=0)))


def characters(text: str) -> list[Span]:
    """Where each character stands, as a reader counts them: a letter with its marks is one."""
    return _spans(CharacterBreaker, text)


def quotation_marks(text: str) -> set[int]:
    """Their positions. Single marks count only in pairs, since one alone is an apostrophe."""
    double = {match.start() for match in _DOUBLE_QUOTE.finditer(text)}
    return double.union(*({match.start(), match.end() - 1} for match in _SINGLY_QUOTED.finditer(text)))


def is_word(piece: str) -> bool:
    return bool(_WORDLIKE.search(piece))


def pieces(text: str) -> list[Span]:
    """Where the words and the marks of punctuation stand.

    Words are ICU's, which has dictionaries for the scripts without spaces. It keeps an apostrophe inside a word,
    and here one at a word's edge, as in gon' or 'em, is kept too.
    """
    spans = [(start, end) for start, end in _spans(WordBreaker, text) if not text[start:end].isspace()]
    apostrophes = {start for start, end in spans if text[start:end] in ("'", "’")}
    if not apostrophes:
        return spans
    apostrophes -= quotation_marks(text)
    joined = spans[:1]
    for start, end in spans[1:]:
        last_start, last_end = joined[-1]
        closes = start in apostrophes and text[start - 1].isalpha()
        opens = last_start in apostrophes and last_end == last_start + 1 and text[start].isalpha()
        if last_end == start and (closes or opens):
            joined[-1] = (last_start, end)
        else:
            joined.append((start, end))
    return joined


def words(text: str) -> list[str]:
    """In lower case, and without typography."""
    found = (text[start:end] for start, end in pieces(text))
    return [unicodedata.normalize("NFC", word.translate(_PLAIN_LETTERS)).casefold() for word in found if is_word(word)]


def is_same_word(first: str, second: str) -> bool:
    """For copying: `colours` would give `colour` away."""
    shorter, longer = (first, second) if len(first) <= len(second) else (second, first)
    return shorter == longer or (len(shorter) >= _SHORTEST_STEM and longer.startswith(shorter))


def shows_its_end(word: str) -> bool:
    """Whether a space or a mark must follow it. In Chinese or Thai, the next word may."""
    return not _ENDS_UNSPACED.search(word)


def spaced(text: str) -> str:
    """With a space between words that touch, for tools that split at spaces."""
    word_spans = [span for span in pieces(text) if is_word(text[slice(*span)])]
    cuts = [start for (_, end), (start, _) in pairwise(word_spans) if start == end]
    return " ".join(text[start:end] for start, end in pairwise([0, *cuts, len(text)]))


def separator(before: str, after: str) -> str:
    """What stands between two texts as running text: a space, unless one is there or the script has none."""
    if not (before and after) or before[-1].isspace() or after[0].isspace():
        return ""
    touches = _SET_CLOSE.search(before[-1] + after[0]) or _OPENS.search(before) or _CLOSES.match(after)
    return "" if touches else " "


def running(*texts: str) -> str:
    """One after the other, as running text."""
    return reduce(lambda before, after: before + separator(before, after) + after, texts, "")


def ends_sentence(text: str) -> bool:
    return bool(_SENTENCE_END.search(text))


def plain_text(text: str) -> str:
    """Stored keys of sentences are made from this form, so it must stay as it is."""
    plain = " ".join(unicodedata.normalize("NFC", text.translate(_PLAIN)).split())
    return re.sub(r" (?=[.,!?;:،؟])", "", plain)


def normalise_text(text: str) -> str:
    while True:  # taking away one pair of marks can bring another together
        marks = quotation_marks(text)
        unquoted = "".join(character for place, character in enumerate(text) if place not in marks) if marks else text
        before, text = text, plain_text(unquoted)
        if text == before:
            return text
