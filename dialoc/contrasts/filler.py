"""Filler: text that belongs to both sides of a contrast."""

from dialoc.contrasts.pairs import Contrast
from dialoc.contrasts.reading import load_contrast, starter_folder
from dialoc.contrasts.sources.sentences import read_sentences


def own_filler(contrast: Contrast) -> list[str]:
    """Its identical pairs. The starter set `spelling` has none, and a file of sentences instead."""
    sentences = [
        pair.text_a.strip() for pair in contrast if pair.defect and pair.text_a.strip() and pair.text_b.strip()
    ]
    if not sentences:
        starter = load_contrast("spelling")
        if {*contrast.texts_a, *contrast.texts_b} <= {*starter.texts_a, *starter.texts_b}:
            sentences = list(read_sentences(starter_folder() / "spelling-filler.txt").texts)
    return list(dict.fromkeys(sentences))
