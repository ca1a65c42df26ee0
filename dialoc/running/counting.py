"""What the commands that count marks in free text share."""

from dataclasses import dataclass
from pathlib import Path

from dialoc.contrasts.word_lists import WordList, as_word_list
from dialoc.pins import pinned
from dialoc.running.settings import ContrastSettings, Usable


@dataclass(frozen=True, kw_only=True)
class CountingSettings(ContrastSettings):
    by_content = ContrastSettings.by_content | {"words"}

    limit: int | None = Usable(200)
    """Use only the first N pairs of each contrast. The default draws usable ones from the whole file."""
    words: Path | None = None
    """A table with each side's words in its first two columns. Beside the pairs' own, they mark a text's variety."""

    def word_list(self) -> WordList:
        return pinned(as_word_list, self.words or ())

    def word_inputs(self) -> dict[str, WordList]:
        return {"word list": self.word_list()} if self.words else {}
