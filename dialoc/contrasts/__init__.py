"""Contrast sets and parallel corpora: read, build and audit. Nothing here imports torch."""

from typing import TYPE_CHECKING

from dialoc.contrasts.pairs import Contrast, Pair
from dialoc.contrasts.reading import load_contrast
from dialoc.contrasts.typography import normalise
from dialoc.lazy import keep_old_paths, lazy_names

if TYPE_CHECKING:
    from dialoc.contrasts.auditing import Audit, audit
    from dialoc.contrasts.corpora import load_corpus, load_hub_corpus, read_aligned
    from dialoc.contrasts.corpus import Corpus
    from dialoc.contrasts.sources.apertium import build_apertium
    from dialoc.contrasts.sources.chat import ChatEndpoint
    from dialoc.contrasts.sources.paraphrase import build_paraphrases
    from dialoc.contrasts.sources.sentences import Sentences, read_sentences, wikipedia_sentences

__all__ = [
    "Audit",
    "ChatEndpoint",
    "Contrast",
    "Corpus",
    "Pair",
    "Sentences",
    "audit",
    "build_apertium",
    "build_paraphrases",
    "load_contrast",
    "load_corpus",
    "load_hub_corpus",
    "normalise",
    "read_aligned",
    "read_sentences",
    "wikipedia_sentences",
]

_SOURCES = ["apertium", "hub", "journal", "network", "paraphrase", "published", "sentences"]
keep_old_paths(__name__, f"{__name__}.sources", _SOURCES)
keep_old_paths(__name__, f"{__name__}.readers", ["grids", "scores", "tables"])

__getattr__ = lazy_names(
    __name__,
    apertium=["build_apertium"],
    auditing=["Audit", "audit"],
    corpora=["load_corpus", "load_hub_corpus", "read_aligned"],
    corpus=["Corpus"],
    paraphrase=["ChatEndpoint", "build_paraphrases"],
    sentences=["Sentences", "read_sentences", "wikipedia_sentences"],
)
