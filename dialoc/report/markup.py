"""Text as HTML: users' words stay text, differences are marked, and terms link to the glossary."""

from difflib import SequenceMatcher

import regex
from markupsafe import Markup, escape

from dialoc.contrasts.text import pieces
from dialoc.report import GLOSSARY
from dialoc.results.sides import without_overrides

_RIGHT_TO_LEFT = r"[\p{Bidi_Class=R}\p{Bidi_Class=AL}]"
_TERMS = [term for term, about in GLOSSARY.items() if about["pattern"]]
_SPECIAL = regex.compile(
    "|".join(
        [
            rf"(?P<turned>{_RIGHT_TO_LEFT}(?:[\p{{M}}\p{{Cf}} ]*{_RIGHT_TO_LEFT})*\p{{M}}*)",
            *(rf"(?<![\w-])(?P<term{n}>{GLOSSARY[term]['pattern']})(?![\w-])" for n, term in enumerate(_TERMS)),
        ]
    ),
    regex.IGNORECASE,
)


def anchor(term: str) -> str:
    return "term-" + regex.sub(r"\W+", "-", term).strip("-")


def prose(text: str, links: bool = True, *, used: set[str]) -> Markup:
    """One of dialoc's sentences, in which a user's right-to-left name must not reorder the numbers around it.

    The terms that it links are added to `used`.
    """
    text, parts, linked, end = without_overrides(text), [], set[str](), 0
    for match in _SPECIAL.finditer(text):
        kind, shown = str(match.lastgroup), escape(match[0])
        if kind == "turned":
            shown = Markup("<bdi>{}</bdi>").format(shown)
        elif links and kind not in linked:
            linked.add(kind)
            used.add(_TERMS[int(kind[4:])])
            shown = Markup('<a class="term" href="#{}">{}</a>').format(anchor(_TERMS[int(kind[4:])]), shown)
        parts += [escape(text[end : match.start()]), shown]
        end = match.end()
    return Markup("").join([*parts, escape(text[end:])])


def _with_marks(text: str, spans: list[tuple[int, int]]) -> Markup:
    parts, end = [], 0
    for start, stop in spans:
        parts += [escape(text[end:start]), Markup("<mark>{}</mark>").format(text[start:stop])]
        end = stop
    return Markup("").join([*parts, escape(text[end:])])


def marked(text_a: str, text_b: str) -> tuple[Markup, Markup]:
    """Both sentences, with the words that the other lacks marked."""
    texts, spans = (text_a, text_b), (pieces(text_a), pieces(text_b))
    words = [[text[start:end] for start, end in of_text] for text, of_text in zip(texts, spans, strict=True)]
    differing: tuple[list[tuple[int, int]], ...] = [], []
    for kind, *bounds in SequenceMatcher(None, *words, autojunk=False).get_opcodes():  # type: ignore[call-overload]
        for side, (first, stop) in enumerate([bounds[:2], bounds[2:]]):
            if kind != "equal" and stop > first:
                differing[side].append((spans[side][first][0], spans[side][stop - 1][1]))
    return _with_marks(text_a, differing[0]), _with_marks(text_b, differing[1])
