"""Source sentences for building a contrast."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import regex
import sentencex

from dialoc import files, work
from dialoc.contrasts.provenance import read_provenance, save_with_record
from dialoc.contrasts.sources.hub import hub_rows
from dialoc.contrasts.text import words as words_of
from dialoc.contrasts.varieties import source_code
from dialoc.errors import DialocError, check_positive

log = logging.getLogger(__name__)

_ENDS_A_SENTENCE = regex.compile(r"[\p{Sentence_Terminal}\p{Thai}\p{Lao}]$")  # Thai and Lao use no full stop
_SAMPLING = "shuffled among the first articles of a few of the dump's files, and so not a random sample of all"


@dataclass(frozen=True)
class Sentences:
    texts: Sequence[str]
    provenance: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.texts:
            raise DialocError("There are no sentences.")
        for number, text in enumerate(self.texts, 1):
            if not text.strip() or "\n" in text or "\r" in text:
                raise DialocError(f"Sentence {number} is empty or holds a line break: {text[:60]!r}")

    def save(self, path: str | Path) -> None:
        """Writes a sentence a line, and the provenance beside it."""
        save_with_record(Path(path), self.texts, self.provenance)


def as_sentences(sentences: Sentences | Sequence[str]) -> Sentences:
    return sentences if isinstance(sentences, Sentences) else Sentences(list(sentences))


def read_sentences(path: str | Path) -> Sentences:
    """A UTF-8 text file with a sentence a line. Blank lines, and spaces at the edges, are left out.

    Args:
        path: The file.
    """
    path = Path(path)
    texts = [text for line in files.split_lines(files.read_text(path)) if (text := line.replace("\r", " ").strip())]
    if not texts:
        raise DialocError(f"{path} holds no sentence.")
    return Sentences(texts, read_provenance(path))


Texts = Sentences | Sequence[str] | str | Path


def texts_of(given: Texts) -> list[str]:
    """A lone string is a file's name."""
    given = read_sentences(given) if isinstance(given, str | Path) else given
    return [text.strip() for text in (given.texts if isinstance(given, Sentences) else given) if text.strip()]


def lead_sentence(article: str, language: str) -> str:
    paragraph = article.strip().partition("\n")[0]
    splitter_language = {"no": "nb"}.get(language, language)
    return " ".join(next(iter(sentencex.segment(splitter_language, paragraph)), "").split())


def wikipedia_sentences(
    language: str,
    count: int,
    *,
    seed: int = 0,
    words: tuple[int, int] = (8, 30),
    snapshot: str = "20231101",
    dataset: str = "wikimedia/wikipedia",
) -> Sentences:
    """The first sentences of Wikipedia articles. They come from near the start of the dump's files, not from all of it.

    Args:
        language: The Wikipedia's code, such as no or nn.
        count: How many sentences.
        seed: Seeds the order in which articles are streamed.
        words: The fewest and the most words in a sentence.
        snapshot: The date of the dump.
        dataset: The data set on the hub that holds the dumps.
    """
    check_positive(count=count)
    language = source_code(language, "wikipedia")
    config = f"{snapshot}.{language}"
    texts: dict[str, None] = {}
    with closing(hub_rows(dataset, config, "train", ["text"], shuffle_seed=seed)) as articles:  # type: ignore[type-var]
        leads = (lead_sentence(text, language) for (text,) in articles)
        fitting = (s for s in leads if words[0] <= len(words_of(s)) <= words[1] and _ENDS_A_SENTENCE.search(s))
        for _ in work.track("Reading Wikipedia", range(count)):
            text = next((sentence for sentence in fitting if sentence not in texts), None)
            if text is None:
                raise DialocError(
                    f"{dataset} {config} has only {len(texts)} lead sentences of {words[0]} to {words[1]} words."
                )
            texts[text] = None
    log.info("The sentences are %s.", _SAMPLING)
    provenance = {
        "sources": [{"dataset": dataset, "config": config, "words": list(words), "sampling": _SAMPLING}],
        "versions": {name: version(name) for name in ("datasets", "sentencex")},
        "seed": seed,
        "licence": "CC BY-SA 4.0, Wikipedia's contributors",
    }
    return Sentences(list(texts), provenance)
