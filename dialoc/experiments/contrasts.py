"""`dialoc contrasts {build,import,audit}`"""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from dialoc import contrasts, files, work
from dialoc.errors import DialocError
from dialoc.running import command, console
from dialoc.running.builds import BUILDERS, Import, check_free
from dialoc.running.menu import choose
from dialoc.running.settings import Switch


@dataclass(frozen=True, kw_only=True)
class Audit:
    """Finds copies, repeats, misaligned rows, and the words and typography that give a side away."""

    contrast: Positional[tuple[str, ...]]
    """Starter sets or files."""
    out: Path | None = None
    """Also write every flagged row, and the tables, to this JSON file."""
    overwrite: Switch = False

    def run(self) -> None:
        if not self.contrast:
            raise DialocError("Name a contrast to audit.")
        if self.out:
            check_free(self.out, self.overwrite)
        audits = {name: contrasts.audit(contrasts.load_contrast(name, allow_shifted=True)) for name in self.contrast}
        for name, audit in audits.items():
            console.out.print("\n  ".join(audit.findings()))
            if (audit.typography["gives_away"] & audit.typography["removable"]).any():
                words = ["dialoc", "contrasts", "import", name, "--normalise", "--out", "NEW.jsonl"]
                console.out.print(f"  To normalise: {shlex.join(words)}")
        if self.out:
            tables = ("problems", "markers", "typography")
            found = {
                name: audit.sizes
                | {"planted_caught": audit.planted_caught}
                | {table: getattr(audit, table).to_dict("records") for table in tables}
                for name, audit in audits.items()
            }
            files.write_json(self.out, {"format_version": 1, "contrasts": found})


def _run(settings: Any) -> None:
    from dialoc.running.progress import ProgressRunner

    with work.using(ProgressRunner()):
        settings.run()


def _with_bare_header(arguments: list[str]) -> list[str]:
    """`--header` takes a value, and tyro has no flag whose value is optional."""
    following = [*arguments[1:], ""]
    bare = [
        word == "--header" and value not in ("auto", "yes", "no")
        for word, value in zip(arguments, following, strict=False)
    ]
    return ["--header=yes" if is_bare else word for word, is_bare in zip(arguments, bare, strict=True)]


def main(arguments: list[str] | None = None) -> None:
    commands: dict[str, Any] = {"import": Import, "audit": Audit}
    purposes = {"build": "Builds a contrast from a source."} | {name: each.__doc__ for name, each in commands.items()}
    name, rest = choose("dialoc contrasts", purposes, arguments)
    if name == "build":
        kind, rest = choose("dialoc contrasts build", {k: str(v.__doc__) for k, v in BUILDERS.items()}, rest)
        command.execute(f"contrasts build {kind}", BUILDERS[kind], _run, _with_bare_header(rest))
    else:
        command.execute(f"contrasts {name}", commands[name], _run, _with_bare_header(rest))


if __name__ == "__main__":
    main()
