"""Which rows share a sentence."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from dialoc import files
from dialoc.contrasts.text import normalise_text, plain_text


def linked_groups(
    rows: Sequence[Iterable[str]], documents: Sequence[str] = (), traits: Sequence[Iterable[Hashable]] = ()
) -> list[int]:
    """A number for each row. Rows that share a sentence, a document or a trait, even through other rows, share it."""
    nodes: dict[Hashable, int] = {}
    edges = [(row, row) for row in range(len(rows))]
    for row, texts in enumerate(rows):
        keys: list[Hashable] = [normalise_text(text).casefold() for text in texts if text.strip()]
        keys += [("document", documents[row])] if documents and documents[row] else []
        keys += [("trait", trait) for trait in traits[row]] if traits else []
        edges += [(row, nodes.setdefault(key, row)) for key in keys]
    graph = coo_array((np.ones(len(edges)), tuple(zip(*edges, strict=True))), shape=(len(rows), len(rows)))
    return connected_components(graph, directed=False)[1].tolist()


def sentence_key(text: str) -> str:
    """Recognises a sentence later, without keeping its text."""
    return files.digest(plain_text(text).casefold())[:12]
