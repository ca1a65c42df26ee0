"""What can be asked of a comparison of remedies. It is checked before a model loads."""

from collections.abc import Sequence
from pathlib import Path

from dialoc.errors import DialocError, check_choice

KINDS = ("prompt", "examples", "bias", "vector", "heads", "lora")
VARIETY = "{variety}"


def check_wishes(kinds: Sequence[str], names: Sequence[str], instruction: str, samples: int) -> None:
    for kind in kinds or [""]:
        check_choice("remedy", kind, KINDS)
    if names and (isinstance(names, str) or len(names) != 2 or len({name.strip() for name in names} - {""}) != 2):
        raise DialocError(f"--names takes two different names, side a's and side b's, not {names!r}.")
    if instruction and VARIETY not in instruction:
        raise DialocError(f"--instruction needs {VARIETY} in the name's place, so that its control can name side a.")
    if samples < 0:
        raise DialocError(f"--samples must be 0 or more, not {samples}.")


def check_unused(folder: Path) -> None:
    """For an export, which replaces nothing. So it cannot harm the model that it came from."""
    if folder.is_symlink() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
        raise DialocError(f"{folder} is in the way, and an export replaces nothing. Move it, or export elsewhere.")
