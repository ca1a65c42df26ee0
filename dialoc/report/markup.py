"""Text as HTML: users' words stay text, differences are marked, and terms link to the glossary."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import count

import regex
from markupsafe import Markup, escape

from dialoc.contrasts.text import pieces
from dialoc.contrasts.varieties import variety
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


class Links:
    """The page's links to the glossary. Each has a way back, since the page has no script to remember the place."""

    def __init__(self) -> None:
        self.uses: dict[str, list[int]] = {}
        self._numbers = count(1)

    def to(self, term: str, text: str) -> Markup:
        self.uses.setdefault(term, []).append(number := next(self._numbers))
        return Markup('<a class="term" id="use-{0}" href="#back-{0}">{1}</a>').format(number, text)

    def prose(self, text: str, links: bool = True) -> Markup:
        """One of dialoc's sentences, in which a user's right-to-left name must not reorder the numbers around it."""
        text, parts, linked, end = without_overrides(text), [], set[str](), 0
        for match in _SPECIAL.finditer(text):
            kind, shown = str(match.lastgroup), escape(match[0])
            if kind == "turned":
                shown = Markup("<bdi>{}</bdi>").format(shown)
            elif links and kind not in linked:
                linked.add(kind)
                shown = self.to(_TERMS[int(kind[4:])], shown)
            parts += [escape(text[end : match.start()]), shown]
            end = match.end()
        return Markup("").join([*parts, escape(text[end:])])


def _language_tag(name: str, may_be_a_code: bool) -> str:
    from babel import Locale
    from babel.core import get_global

    known, languages = variety(name), Locale("en").languages
    if "madar" in known.codes:  # their codes are cities'
        return "ar"
    by_name = {spelt.casefold(): code for code, spelt in languages.items()}
    code = known.code if known.codes else by_name.get(name.replace("_", " ").casefold(), name * may_be_a_code)
    language, *rest = regex.split("[-_]", code)
    language = (
        get_global("language_aliases").get(language, language).partition("_")[0] if len(language) > 2 else language
    )
    is_tag = (known.codes or language in languages) and all(
        regex.fullmatch(r"[A-Za-z]{2,4}|\d{3}", part) for part in rest
    )
    return "-".join([language, *rest]) if is_tag else ""


def language_tags(names: Sequence[str]) -> tuple[str, str]:
    """For a contrast's sides. Empty says that it is not known: beside `us`, `uk` is not Ukrainian."""
    if len(names) != 2:
        return "", ""
    are_codes = all(_language_tag(name, True) for name in names)
    return _language_tag(names[0], are_codes), _language_tag(names[1], are_codes)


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
