from .auditing import Audit as Audit, audit as audit
from .corpora import load_corpus as load_corpus, load_hub_corpus as load_hub_corpus, read_aligned as read_aligned
from .corpus import Corpus as Corpus
from .joining import join_tables as join_tables
from .pairs import Contrast as Contrast, Pair as Pair
from .reading import load_contrast as load_contrast
from .sources.apertium import build_apertium as build_apertium
from .sources.chat import ChatEndpoint as ChatEndpoint
from .sources.paraphrase import build_paraphrases as build_paraphrases
from .sources.sentences import (
    Sentences as Sentences,
    read_sentences as read_sentences,
    wikipedia_sentences as wikipedia_sentences,
)
from .sources.words import build_word_pairs as build_word_pairs
from .typography import normalise as normalise
