"""The report, and the plain answers that it shares with the terminal."""

import tomllib
from pathlib import Path

PROSE, WORKS = (
    tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))
    for name in ("prose.toml", "citations.toml")
)
QUESTIONS: list[str] = PROSE["questions"]
GLOSSARY: dict[str, dict[str, str]] = PROSE["glossary"]
