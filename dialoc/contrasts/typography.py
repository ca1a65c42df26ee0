"""Typography that can give a sentence's side away, and its removal."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import replace

import regex

from dialoc.contrasts.pairs import Contrast
from dialoc.contrasts.provenance import extended

_QUOTES = '"“”„‟«»‹›'
_APOSTROPHES = "‘’‚‛ʼ´`"
_DASHES = "‐‑‒–—―−"
# Joiners (U+200C, U+200D) are left alone: some scripts spell with them.
_INVISIBLE = "\u00ad\u061c\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\u2066\u2067\u2068\u2069\ufeff"
_PLAIN = str.maketrans(
    dict.fromkeys(_QUOTES + _INVISIBLE, "")
    | dict.fromkeys(_APOSTROPHES, "'")
    | dict.fromkeys(_DASHES, "-")
    | {"…": "..."}
)
WORD = regex.compile(r"\w+")  # unlike in `re`, this takes in vowel signs and other marks
NORMALISATION = "NFC; no double quotes or invisible marks; plain apostrophes, dashes, ellipses and single spaces"


def _has(pattern: str) -> Callable[[str], object]:
    return re.compile(pattern).search


# What `normalise` removes, and then what it leaves because it may be spelling.
REMOVABLE: dict[str, Callable[[str], object]] = {
    "begins with a straight quote": _has('^"'),
    "straight double quotes": _has('"'),
    "curly or angled quotes": _has(f"[{_QUOTES[1:]}]"),
    "curly apostrophes": _has(f"[{_APOSTROPHES}]"),
    "long dashes": _has(f"[{_DASHES}]"),
    "an ellipsis character": _has("…"),
    "a space at an edge": _has(r"^\s|\s$"),
    "double spaces": _has(r"\s\s"),
    "a no-break or other special space": _has(r"[^\S ]"),
    "a space before punctuation": _has(r"\s[.,!?;:،؟]"),
    "invisible or bidi marks": _has(f"[{_INVISIBLE}]"),
    "not NFC": lambda text: not unicodedata.is_normalized("NFC", text),
}
KEPT: dict[str, Callable[[str], object]] = {
    "no final punctuation": _has(r"\w\s*$"),
    "begins in lower case": lambda text: text.lstrip()[:1].islower(),
    "Arabic vowel marks": _has("[\u064b-\u0652]"),
    "Arabic-Indic digits": _has("[\u0660-\u0669\u06f0-\u06f9]"),
}


def words(text: str) -> list[str]:
    return WORD.findall(unicodedata.normalize("NFC", text).casefold())


def normalise_text(text: str) -> str:
    plain = " ".join(unicodedata.normalize("NFC", text.translate(_PLAIN)).split())
    return re.sub(r" (?=[.,!?;:،؟])", "", plain)


def normalise(contrast: Contrast) -> Contrast:
    """The contrast without typographic shortcuts, on both sides alike. The step is added to its provenance."""
    pairs = [replace(p, text_a=normalise_text(p.text_a), text_b=normalise_text(p.text_b)) for p in contrast]
    changed = sum(new != old for new, old in zip(pairs, contrast, strict=True))
    step = {"normalisation": NORMALISATION, "pairs_changed": changed}
    return Contrast(contrast.name, pairs, extended(contrast.provenance, step))
