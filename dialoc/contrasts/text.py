"""The words of a text, and its form without typography."""

import re
import unicodedata

import regex

QUOTES = '"“”„‟«»‹›'
APOSTROPHES = "‘’‚‛ʼ´`"
DASHES = "‐‑‒–—―−"
# Joiners (U+200C, U+200D) are left alone: some scripts spell with them.
INVISIBLE = "\u00ad\u061c\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\u2066\u2067\u2068\u2069\ufeff"
_PLAIN = str.maketrans(
    dict.fromkeys(QUOTES + INVISIBLE, "") | dict.fromkeys(APOSTROPHES, "'") | dict.fromkeys(DASHES, "-") | {"…": "..."}
)
WORD = regex.compile(r"\w+")  # unlike in `re`, this takes in vowel signs and other marks


def words(text: str) -> list[str]:
    return WORD.findall(unicodedata.normalize("NFC", text).casefold())


def normalise_text(text: str) -> str:
    plain = " ".join(unicodedata.normalize("NFC", text.translate(_PLAIN)).split())
    return re.sub(r" (?=[.,!?;:،؟])", "", plain)
