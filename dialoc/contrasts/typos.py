"""A control for a variety: side a with typing errors, as many as the edits that would make it side b."""

import random
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import pairwise

from rapidfuzz.distance import Levenshtein

from dialoc import files
from dialoc.contrasts.text import pieces

_ROUNDS_OF_ANY_EDIT = 20  # after these only insertions, since other edits stop adding distance to a garbled text
_ATTEMPTS = 10


def _chunks(text: str) -> list[str]:
    """Words, marks and the spaces between them."""
    cuts = sorted({0, len(text), *(edge for span in pieces(text) for edge in span)})
    return [text[start:end] for start, end in pairwise(cuts)]


def _stretches(text_a: str, text_b: str) -> Iterator[tuple[str, int]]:
    """Side a in parts, each with its edit distance from what b has there. A part may be empty."""
    a, b = _chunks(text_a), _chunks(text_b)
    for _, from_a, to_a, from_b, to_b in SequenceMatcher(None, a, b, autojunk=False).get_opcodes():
        own = "".join(a[from_a:to_a])
        yield own, Levenshtein.distance(own, "".join(b[from_b:to_b]))


def _mistype(part: list[str], letters: list[str], generator: random.Random, may_remove: bool) -> None:
    """Replaces, drops or adds one letter. Digits and marks stay, since they often hold what a question asks."""
    places = [place for place, character in enumerate(part) if character.isalpha()]
    edit = generator.choice(["replace", "drop", "add"]) if places and may_remove else "add"
    place = generator.choice(places) if places else len(part)
    if edit == "drop":
        del part[place]
    elif edit == "replace":
        part[place] = generator.choice(letters)
    else:
        part.insert(place, generator.choice(letters))


def _garbled(text_a: str, text_b: str, generator: random.Random) -> str:
    texts, distances = zip(*_stretches(text_a, text_b), strict=True)
    parts, wanted = [list(text) for text in texts], Levenshtein.distance(text_a, text_b)
    letters = [character for character in text_a.lower() if character.isalpha()] or list("abcdefghijklmnopqrstuvwxyz")
    garbled, rounds = text_a, 0
    # One edit adds at most 1 to the distance, so this cannot overshoot.
    while missing := wanted - Levenshtein.distance(text_a, garbled):
        # Each part gets errors in step with its own distance. Drawn freely, they would spare some differing words.
        owed = [
            max(0, n - Levenshtein.distance(text, "".join(part)))
            for n, text, part in zip(distances, texts, parts, strict=True)
        ]
        counts = owed if any(owed) else distances
        for part in generator.sample(parts, min(missing, sum(counts)), counts=counts):
            _mistype(part, letters, generator, may_remove=rounds < _ROUNDS_OF_ANY_EDIT)
        garbled, rounds = "".join(map("".join, parts)), rounds + 1
    return garbled


def with_typos(text_a: str, text_b: str, seed: int) -> str:
    """The errors fall where the sides differ, and use the text's own letters. They depend on no other pair."""
    generator = random.Random(files.digest([seed, text_a, text_b]))
    for _ in range(_ATTEMPTS):
        garbled = _garbled(text_a, text_b, generator)
        if garbled != text_b and garbled.strip():
            break
    return garbled
