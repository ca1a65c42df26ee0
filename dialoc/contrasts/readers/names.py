"""What people call their columns."""

import re
import unicodedata
from functools import cache

import regex

from dialoc.contrasts.text import ends_sentence, words

_REMARK_WORDS = """
note notes comment comments remark remarks merknad merknader kommentar kommentare anmerkung anmerkungen notat
nota notas commentaire remarque 备注 備註 備考 ملاحظات ملاحظة หมายเหตุ टिप्पणी
"""
_COLUMN_WORDS = """
text texts sentence sentences utterance phrase word words prompt standard standardized dialect dialectal variety
variant version original translation paraphrase rewrite rewritten source target reference spelling language column
side simplified traditional american british formal informal vernacular colloquial normalized transcription
answer label question premise choice option clean corrupt col speech speaker spoken written mål bre ame
tekst setning omsetjing oversettelse dialekt bokmål nynorsk satz übersetzung mundart hochdeutsch plattdeutsch texto
frase tradução dialeto dialecto traducción texte dialecte traduction teks kalimat terjemahan текст перевод диалект
原文 译文 譯文 句子 文本 方言 简体 繁体 簡體 繁體 普通话 普通話 標準語 共通語 표준어 방언
النص الجملة الترجمة اللهجة لهجة الفصحى فصحى العامية عامية वाक्य अनुवाद बोली मानक ภาษา ประโยค ถิ่น ភាសា
"""
REMARK_WORDS, COLUMN_WORDS = frozenset(_REMARK_WORDS.split()), frozenset(_COLUMN_WORDS.split())
_HAN_NAME = regex.compile(
    r"\p{Han}{1,3}(?<![说說电電讲講对對笑的实實废廢会會句成词詞])[语語话話弁]"
)  # a place, and "speech"
_OTHER_CODES = {"a", "b", "x", "y", "src", "tgt", "trg", "std", "us", "gb", "msa", "aae", "sae"}
# The languages in which a language's name is known.
_LOCALES = ("en", "de", "es", "fr", "pt", "nb", "nn", "fi", "cs", "id", "ru", "ar", "hi", "th", "km", "ja", "ko", "zh")
_SHORTEST_NAME = 4  # in Latin letters; shorter names of languages are mostly common words too


def column_key(name: str) -> str:
    """`Text A`, ` text_a ` and `TEXT-A` name one column."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def name_words(name: str) -> list[str]:
    """`text_nb` and `sentence1` are two words each."""
    return words(re.sub(r"_|(?<=\D)(?=\d)", " ", name))


@cache
def language_names() -> frozenset[str]:
    from babel import Locale

    locales = [Locale.parse(code) for code in (*_LOCALES, "zh_Hant")]
    names = (name.casefold() for locale in locales for name in locale.languages.values())
    return frozenset(name for name in names if len(name) >= _SHORTEST_NAME or not name.isascii())


def _is_code(cell: str) -> bool:
    """As nb, EN or pt-BR. "Ja" and "No" are written as words."""
    from babel import Locale

    from dialoc.contrasts.varieties import variety

    match = re.fullmatch(r"([a-z]{1,3}|[A-Z]{1,3})([-_][A-Za-z]{2,4})?", cell)
    if match is None:
        return False
    code = match[1].lower()
    return code in _OTHER_CODES or code in Locale("en").languages or bool(variety(cell).codes)


def reads_as_name(cell: str) -> bool:
    """Whether the cell is a language's code, or most of its words name a language or a kind of column."""
    in_cell = name_words(cell)
    if not in_cell or ends_sentence(cell):
        return False
    needed = 1 if len(in_cell) <= 2 else len(in_cell) // 2 + 1
    if sum(word in COLUMN_WORDS for word in in_cell) >= needed or _is_code(cell) or _HAN_NAME.fullmatch(cell):
        return True
    return sum(word in COLUMN_WORDS or word in language_names() for word in in_cell) >= needed


def names_remarks(name: str) -> bool:
    return not REMARK_WORDS.isdisjoint(name_words(name))
