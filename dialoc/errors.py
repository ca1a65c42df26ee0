"""The one exception that stands for a user's mistake, and helpers that word it."""

from collections.abc import Iterable
from difflib import get_close_matches


class DialocError(Exception):
    """A mistake in the user's input or set-up. The message names the cause, the place and the remedy."""


def unknown(kind: str, name: str, known: Iterable[str]) -> DialocError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    spellings = {option.casefold(): option for option in known}
    nearest = get_close_matches(name.casefold(), spellings, n=1, cutoff=0.5)
    message = f"Unknown {kind} {name!r}."
    if nearest:
        message += f" Did you mean {spellings[nearest[0]]!r}?"
    if spellings and (len(spellings) <= 12 or not nearest):
        shown = list(spellings.values())
        message += f" Known: {', '.join(shown[:30])}{', ...' if len(shown) > 30 else '.'}"
    return DialocError(message)


def check_choice(kind: str, name: str, known: Iterable[str]) -> None:
    if name not in (known := list(known)):
        raise unknown(kind, name, known)


def check_index(kind: str, index: int, count: int) -> None:
    if not 0 <= index < count:
        raise DialocError(f"{kind.capitalize()} {index} is out of range: there are {kind}s 0 to {count - 1}.")


def check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value > 0:
            raise DialocError(f"{name} (--{name.replace('_', '-')}) must be above 0, not {value}.")


def first_line(error: BaseException) -> str:
    """A library's error, cut to what fits in one of our messages."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)
