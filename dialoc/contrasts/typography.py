"""Typography that can give a sentence's side away, and its removal."""

import unicodedata
from collections.abc import Callable
from dataclasses import replace

import regex

from dialoc.contrasts.pairs import Contrast
from dialoc.contrasts.provenance import extended
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.text import APOSTROPHES, DASHES, INVISIBLE, normalise_text, quotation_marks, words

NORMALISATION = "NFC; no quotation marks or invisible marks; plain apostrophes, dashes, ellipses and single spaces"


def _has(pattern: str) -> Callable[[str], object]:
    return regex.compile(pattern).search


# What `normalise` removes, and then what it leaves because it may be spelling.
REMOVABLE: dict[str, Callable[[str], object]] = {
    "begins with a straight quote": _has('^"'),
    "straight double quotes": _has('"'),
    "curly or angled quotes": lambda text: any(not text[place].isascii() for place in quotation_marks(text)),
    "straight single quotes": lambda text: any(text[place] == "'" for place in quotation_marks(text)),
    "curly apostrophes": _has(f"[{APOSTROPHES}]"),
    "long dashes": _has(f"[{DASHES}]"),
    "an ellipsis character": _has("…"),
    "a space at an edge": _has(r"^\s|\s$"),
    "double spaces": _has(r"\s\s"),
    "a no-break or other special space": _has(r"[^\S ]"),
    "a space before punctuation": _has(r"\s[.,!?;:،؟]"),
    "invisible or bidi marks": _has(f"[{INVISIBLE}]"),
    "not NFC": lambda text: not unicodedata.is_normalized("NFC", text),
}
KEPT: dict[str, Callable[[str], object]] = {
    "apostrophes": lambda text: any("'" in word for word in words(text)),
    "no final punctuation": _has(r"\w\s*$"),
    "begins in lower case": lambda text: text.lstrip()[:1].islower(),
    "Arabic vowel marks": _has("[\u064b-\u0652]"),
    "Arabic-Indic digits": _has("[\u0660-\u0669\u06f0-\u06f9]"),
}


def normalise(contrast: Pairs) -> Contrast:
    """The contrast without typographic shortcuts, on both sides alike. The step is added to its provenance.

    Args:
        contrast: A `Contrast`, a list of pairs of strings, or a DataFrame.
    """
    contrast = as_contrast(contrast)
    pairs = [replace(p, text_a=normalise_text(p.text_a), text_b=normalise_text(p.text_b)) for p in contrast]
    changed = sum(new != old for new, old in zip(pairs, contrast, strict=True))
    step = {"normalisation": NORMALISATION, "pairs_changed": changed}
    return Contrast(contrast.name, pairs, extended(contrast.provenance, step))
