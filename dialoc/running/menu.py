"""Choosing a subcommand, with nothing slow imported."""

import sys
from collections.abc import Mapping

from dialoc.errors import unknown


def choose(program: str, purposes: Mapping[str, str], arguments: list[str] | None) -> tuple[str, list[str]]:
    """The subcommand and its arguments. Exits after the help, or on an unknown name."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help"):
        listing = "\n".join(f"  {command:12}{purpose}" for command, purpose in purposes.items())
        print(f"usage: {program} COMMAND [--help] ...\n\n{listing}")
        sys.exit(0)
    if name not in purposes:
        sys.exit(f"error: {unknown('command', name, purposes)}")
    return name, rest
