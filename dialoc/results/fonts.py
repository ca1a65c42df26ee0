"""Fonts for the characters that matplotlib's own font lacks."""

import logging
import unicodedata
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

log = logging.getLogger(__name__)

_BOXES = "Last Resort High-Efficiency"  # ships with matplotlib, and draws a box for any character


def _installed() -> list[str]:
    """Plain sans-serif fonts first. Matplotlib's own list would lack those installed since it was made."""

    def rank(path: str) -> tuple[bool, bool, str]:
        name = Path(path).stem.lower()
        return any(style in name for style in ("bold", "italic", "oblique", "light", "thin")), "sans" not in name, name

    return sorted(font_manager.findSystemFonts(), key=rank)


def _lacking(font: FT2Font, characters: frozenset[str]) -> frozenset[str]:
    return frozenset(character for character in characters if not font.get_char_index(ord(character)))


def _fonts() -> Iterator[tuple[str, FT2Font]]:
    for path in _installed():
        try:
            font = FT2Font(path)
        except (OSError, RuntimeError):
            continue
        if font.scalable and "emoji" not in font.family_name.lower():  # coloured ones cannot be drawn
            yield path, font


@cache
def _families_for(characters: frozenset[str]) -> list[str]:
    """Cached, so that figures with the same labels warn once."""
    families = []
    for path, font in _fonts():
        if (still := _lacking(font, characters)) != characters:
            font_manager.fontManager.addfont(path)
            families.append(font.family_name)
            characters = still
        if not characters:
            return families
    script = unicodedata.name(max(characters), "unnamed").split()[0]
    font_name, package = (
        ("CJK", "cjk") if script in ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "FULLWIDTH") else (script.title(), "core")
    )
    log.warning(
        "No installed font has %r, so the figure shows boxes. Install Noto Sans %s (on Debian or Ubuntu: "
        "sudo apt install fonts-noto-%s), and draw it again, with --overwrite for a run.",
        " ".join(sorted(characters)[-5:]),
        font_name,
        package,
    )
    return [*families, _BOXES]


def cover(drawing: Artist) -> None:
    """Gives every text in a figure or axes further fonts, as far as its characters need them."""
    texts = drawing.findobj(Text)
    used = {character for text in texts for character in text.get_text() if not character.isascii()}
    visible = frozenset(character for character in used if unicodedata.category(character) != "Cf")
    default = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    if lacking := _lacking(default, visible):
        families = _families_for(lacking)
        for text in texts:
            if not lacking.isdisjoint(text.get_text()):
                text.set_fontfamily([*text.get_fontfamily(), *families])
                text.set_fontweight("normal")  # a further font may have no bold
