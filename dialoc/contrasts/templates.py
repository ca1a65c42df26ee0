"""Templates, and the prompts that they make of a sentence."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self

from dialoc.contrasts.text import Span
from dialoc.errors import DialocError

TEXT = "{text}"
_FIELD = re.compile(r"""(?P<slashes>\\*)\{(?P<name>[^{}\\:"]+)\}""")
_FIELD_OR_BREAK = re.compile(rf"{_FIELD.pattern}|\\(?P<kept>\\*)n")


class Prompt(str):
    """A text with stretches in which a special token's name stands for that token. In any other text it is letters."""

    naming: tuple[Span, ...]

    def __new__(cls, text: str, naming: Iterable[Span] | None = None) -> Self:
        """By default all of it may name them."""
        prompt = super().__new__(cls, text)
        prompt.naming = ((0, len(text)),) if naming is None else tuple(naming)
        return prompt

    def may_name(self, span: Span) -> bool:
        return any(start <= span[0] and span[1] <= end for start, end in self.naming)


def joined(*parts: str) -> Prompt:
    naming, passed = [], 0
    for part in parts:
        naming += [(passed + start, passed + end) for start, end in getattr(part, "naming", ())]
        passed += len(part)
    return Prompt("".join(parts), naming)


def without_last_spaces(text: str) -> Prompt:
    """A space belongs to the token after it."""
    return Prompt(text.rstrip(" "), getattr(text, "naming", ()))


def fields_in(wording: str) -> list[str]:
    """The names in braces that no backslash escapes."""
    return [match["name"] for match in _FIELD.finditer(wording) if len(match["slashes"]) % 2 == 0]


def checked_templates(templates: str | Sequence[str]) -> list[str]:
    templates = list(dict.fromkeys([templates] if isinstance(templates, str) else templates))
    if not templates:
        raise DialocError(f"Give at least one template. {TEXT} alone is the sentence as it is.")
    for template in templates:
        if "text" not in fields_in(template):
            raise DialocError(f"The template {template!r} has no {TEXT}, which marks the sentence's place.")
    return templates


def _parts(wording: str, cells: Mapping[str, str], special: re.Pattern[str]) -> Iterator[str]:
    """What the user typed comes as a `Prompt`, and a cell as it is."""
    done = 0
    for match in special.finditer(wording):
        yield Prompt(wording[done : match.start()])
        done, name = match.end(), match["name"]
        if name is None:
            yield Prompt(f"{match['kept']}n" if match["kept"] else "\n")
            continue
        slashes, is_escaped = divmod(len(match["slashes"]), 2)
        yield Prompt("\\" * slashes)
        yield Prompt(f"{{{name}}}") if is_escaped or name not in cells else cells[name]
    yield Prompt(wording[done:])


def filled(template: str, cells: Mapping[str, str]) -> Prompt:
    r"""`{NAME}` is that cell, and `\n` a line break. A further backslash before either keeps it as it is."""
    whole = joined(*_parts(template, cells, _FIELD_OR_BREAK))
    spans: list[Span] = []
    for start, end in whole.naming:  # a special token's name may lie across two of the parts
        spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, end))
    return Prompt(whole, spans)


def filled_choice(choice: str, cells: Mapping[str, str]) -> str:
    return "".join(_parts(choice, cells, _FIELD))


def escaped(wording: str, *, is_template: bool) -> str:
    """The template or choice that reads as just these characters, but for a template's `{text}`."""

    def escape(match: re.Match[str]) -> str:
        if match["name"] is None:
            return f"\\{match[0]}"
        return match["slashes"] + "\\" * (not is_template or match["name"] != "text") + match[0]

    return (_FIELD_OR_BREAK if is_template else _FIELD).sub(escape, wording)
