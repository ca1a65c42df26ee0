"""The control for a variety: the other side with typing errors."""

import random
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import cycle, islice, pairwise

from rapidfuzz.distance import Levenshtein

from dialoc import files
from dialoc.contrasts.text import is_word, pieces

_ROUNDS_OF_ANY_EDIT = 20  # after these only insertions, since other edits stop adding distance to a garbled text
_ATTEMPTS = 10
_MOST_ERRORS_A_LETTER = 3


def _chunks(text: str) -> list[str]:
    """Words, marks and the spaces between them."""
    cuts = sorted({0, len(text), *(edge for span in pieces(text) for edge in span)})
    return [text[start:end] for start, end in pairwise(cuts)]


def _stretches(text_a: str, text_b: str) -> Iterator[tuple[str, int]]:
    """Side a in parts, each with its edit distance from what b has there. A part may be empty."""
    a, b = _chunks(text_a), _chunks(text_b)
    for _, from_a, to_a, from_b, to_b in SequenceMatcher(None, a, b, autojunk=False).get_opcodes():
        stretch = "".join(a[from_a:to_a])
        yield stretch, Levenshtein.distance(stretch, "".join(b[from_b:to_b]))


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


def _alphabet(text: str) -> list[str]:
    return [character for character in text.lower() if character.isalpha()] or list("abcdefghijklmnopqrstuvwxyz")


def _garbled(text_a: str, text_b: str, generator: random.Random) -> str:
    texts, distances = zip(*_stretches(text_a, text_b), strict=True)
    parts, wanted = [list(text) for text in texts], Levenshtein.distance(text_a, text_b)
    letters, garbled, rounds = _alphabet(text_a), text_a, 0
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
    """Side a with as many errors as the edits that would make it side b.

    The errors fall where the sides differ, and use the text's own letters. They depend on no other pair.
    """
    generator = random.Random(files.digest([seed, text_a, text_b]))
    for _ in range(_ATTEMPTS):
        garbled = _garbled(text_a, text_b, generator)
        if garbled != text_b and garbled.strip():
            break
    return garbled


def ever_more_typos(text: str, other: str, seed: int) -> list[str]:
    """The text as it is, with one error, with one more, and so on. None of them is `other`.

    The words that `other` lacks get the errors in turn. If it only adds words, all of the text's do.
    """
    generator, chunks = random.Random(files.digest([seed, text, other])), _chunks(text)
    steps = SequenceMatcher(None, chunks, _chunks(other), autojunk=False).get_opcodes()
    differing = {place for tag, start, end, _, _ in steps if tag != "equal" for place in range(start, end)}
    words = [place for place, chunk in enumerate(chunks) if is_word(chunk)]
    targets = [place for place in words if place in differing] or words
    generator.shuffle(targets)
    most = _MOST_ERRORS_A_LETTER * sum(len(chunks[place]) for place in targets)
    parts, letters, doses = [list(chunk) for chunk in chunks], _alphabet(text), [text]
    for place in islice(cycle(targets), most):
        _mistype(parts[place], letters, generator, may_remove=len(parts[place]) > 1)
        doses.append("".join(map("".join, parts)))
    return [dose for dose in dict.fromkeys(doses) if dose != other]
