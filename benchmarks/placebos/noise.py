"""Five kinds of side b that no real model can know as a variety. The errors are made without dialoc's own."""

import random
import re
from collections.abc import Callable
from functools import partial
from string import ascii_lowercase

import dialoc
from dialoc import Contrast

Respell = Callable[[str], str]
_WORD = re.compile("[A-Za-z]{3,}")
_MOST_WORDS = 0.7
_VOWELS = ["a", "e", "i", "o", "u", "y", "aa", "ae", "ei", "ie", "oa", "oe", "ou", "uu"]
_CONSONANTS = {"b": "p", "c": "k", "d": "t", "f": "v", "g": "k", "k": "q", "p": "b", "s": "z", "t": "d", "w": "v"}
_RULES = 24


def _typist(generator: random.Random) -> Respell:
    def mistype(word: str) -> str:
        place, letter = generator.randrange(1, len(word) - 1), generator.choice(ascii_lowercase)
        before, here, following, rest = word[:place], word[place], word[place + 1], word[place + 2 :]
        middles = [following, following + here, letter + following, here + letter + following]
        return before + generator.choice([middle for middle in middles if middle != here + following]) + rest

    return mistype


def _speller(generator: random.Random) -> Respell:
    """A made-up spelling: it has rules, and writes a word in the same way wherever it stands."""
    rules = [(old, new) for old in "aeiou" for new in _VOWELS if new != old]
    rules += [(old, new) for old, like in _CONSONANTS.items() for new in (like, old + old, old + "h")]
    rules = generator.sample(rules, _RULES)

    def respell(word: str) -> str:
        fitting = [(old, new) for old, new in rules if old in word[1:]]
        if not fitting:
            return word + "e"
        old, new = random.Random(word.lower()).choice(fitting)
        return word[0] + word[1:].replace(old, new, 1)

    return respell


def _respelt(make: Callable[[random.Random], Respell], is_heavy: bool, pairs: int, seed: int) -> Contrast:
    generator = random.Random(seed)
    respell = make(generator)

    def side_b(text: str) -> str:
        starts = [match.start() for match in _WORD.finditer(text)]
        chosen = generator.sample(starts, round(_MOST_WORDS * len(starts)) if is_heavy else 1)
        return _WORD.sub(lambda match: respell(match[0]) if match.start() in chosen else match[0], text)

    texts = dialoc.load_contrast("spelling").sample(pairs, seed=seed).texts_a
    return Contrast("noise", [(text, side_b(text)) for text in texts])


# Each takes the number of pairs and a seed.
KINDS: dict[str, Callable[[int, int], Contrast]] = {
    "one typing error": partial(_respelt, _typist, False),
    "typing errors in most words": partial(_respelt, _typist, True),
    "a made-up spelling of one word": partial(_respelt, _speller, False),
    "a made-up spelling of most words": partial(_respelt, _speller, True),
    "paraphrases": lambda pairs, seed: dialoc.load_contrast("d3").sample(pairs, seed=seed),
}
