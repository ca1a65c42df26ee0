"""The report, and the plain answers that it shares with the terminal."""

import tomllib
from pathlib import Path

PROSE = tomllib.loads(Path(__file__).with_name("prose.toml").read_text(encoding="utf-8"))
QUESTIONS: list[str] = PROSE["questions"]
GLOSSARY: dict[str, dict[str, str]] = PROSE["glossary"]
