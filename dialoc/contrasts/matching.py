"""Whether two answers are the same, however each is set."""

import unicodedata

import regex

from dialoc.contrasts.cells import plain

# A decimal point before a digit belongs to the answer. So do signs, brackets and a lone star, as in -x, C# and A*.
_MARKS = r"[\s\p{Quotation_Mark}\p{Terminal_Punctuation}`]|\*{2,}|_{2,}"
_EDGES = regex.compile(rf"^(?:(?!\.\d)(?:{_MARKS}|\* ))+|(?:{_MARKS})+$")
_WRAPPED = regex.compile(r"^([*_])(?P<inside>.+)\1$|^[(\[]?(?P<inside>\w+)[)\]]$")
_CURRENCY = regex.compile(r"\p{Sc} ?(?=-?\.?\d)|(?<=\d) ?\p{Sc}")
_IN_THOUSANDS = regex.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_NUMBER = regex.compile(r"(?![-+]?[1-9]\d{0,2}\.\d{3}$)([-+]?)(?=\.?\d)(0|[1-9]\d*)?(?:\.(\d+))?")  # 5.000 may be 5000
_DECIMAL = regex.compile(r"[-+]?\d+\.\d+")
_IN_ASCII = str.maketrans("−–－٫．٬，", "---..,,")


def _with_ascii_numbers(text: str) -> str:
    return regex.sub(r"\d", lambda digit: str(unicodedata.digit(digit[0], digit[0])), text.translate(_IN_ASCII))


def _bare(answer: str) -> str:
    text = " ".join(_with_ascii_numbers(plain(answer)).casefold().split())
    while (inner := _WRAPPED.sub(r"\g<inside>", _EDGES.sub("", text))) and inner != text:
        text = inner
    return text


def as_number(text: str) -> str | None:
    """In its shortest form and in ASCII digits, if it is nothing but a number."""
    text = _with_ascii_numbers(text.strip())
    if not (match := _NUMBER.fullmatch(text.replace(",", "") if _IN_THOUSANDS.fullmatch(text) else text)):
        return None
    sign, whole, decimals = match.groups("")
    size = f"{whole or 0}.{decimals}".rstrip("0").rstrip(".")
    return f"-{size}" if sign == "-" and size != "0" else size


def comparable(answer: str) -> str:
    """Without case, the marks at its edges, or the way a number is set: `$1,200.00` is `1200`."""
    text = _CURRENCY.sub("", _bare(answer))
    return as_number(text) or text


def is_same_answer(first: str, second: str) -> bool:
    """One may leave out its currency, but they may not name two."""
    currencies = [set(regex.findall(r"\p{Sc}", answer)) for answer in (first, second)]
    both = [comparable(answer) for answer in (first, second)]
    if all(map(_DECIMAL.fullmatch, both)):  # beside another decimal, 1.250 is one too
        both = [answer.lstrip("+").rstrip("0") for answer in both]
    return both[0] == both[1] and (not all(currencies) or currencies[0] == currencies[1])
