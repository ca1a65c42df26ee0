"""Loading a parallel corpus by name, from the hub, or from the user's files."""

import logging
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

from dialoc import files
from dialoc.contrasts.corpus import Corpus
from dialoc.contrasts.provenance import file_source
from dialoc.contrasts.readers.columns import variety_columns
from dialoc.contrasts.readers.memory import refusing_for_size
from dialoc.contrasts.readers.tables import is_table, read_table
from dialoc.contrasts.reading import STARTERS, load_contrast
from dialoc.contrasts.shifts import check_in_step
from dialoc.contrasts.sources.hub import hub_rows
from dialoc.contrasts.sources.published import SOURCES
from dialoc.contrasts.varieties import groups, members, source_code
from dialoc.errors import DialocError, check_choice, unknown

log = logging.getLogger(__name__)
MAX_HUB_ROWS = 1_000_000


def _published(name: str, codes: Sequence[str], path: Path | None, split: str | None) -> Corpus:
    source, known = SOURCES[name], groups()
    codes = [member for code in codes for member in (members(known[code], source.codes) if code in known else [code])]
    native = [source_code(code, source.codes) for code in codes]
    if len(set(native)) < max(2, len(native)):
        raise DialocError(f"Name two or more different varieties of {name}, or a group, with --varieties.")
    if split:
        check_choice(f"split of {name}", split, source.splits + source.other_splits)
    if path and not path.exists():
        raise DialocError(f"{path}: no such file or folder.")
    columns: dict[str, list[str]] = {code: [] for code in codes}
    ids, documents, held_out = [], [], []
    sources: list[dict[str, Any]] = []
    for each in [split] if split else source.splits:
        part = source.read(native, path, each)
        sized = dict(zip(codes, part.columns, strict=True)) | ({"documents": part.documents} if part.documents else {})
        size = len(Corpus(f"{name} {each}", sized))  # refuses unequal lengths
        for code, column in zip(codes, part.columns, strict=True):
            columns[code] += column
        ids += [f"{each}-{key}" for key in part.ids or range(1, size + 1)]
        documents += part.documents or [""] * size
        held_out += [not split and len(source.splits) > 1 and each == source.splits[-1]] * size
        sources += [entry | {"corpus": name, "split": each} for entry in part.sources]
    if unmatched := sum(entry.get("rows_without_a_match", 0) for entry in sources):
        log.warning("%s: left out %d rows that not every variety has.", name, unmatched)
    if not ids:
        raise DialocError(f"{name} has no row in which all of {', '.join(codes)} stand.")
    return Corpus(
        name, columns, ids, documents, held_out, {"sources": sources, "licence": source.licence}, source.codes
    )


def _from_file(name: str, codes: Sequence[str]) -> Corpus:
    if name not in STARTERS:
        path = Path(name).expanduser()
        table = read_table(path, codes or ("text_a", "text_b"))
        if table.find("text_a") is None:
            chosen = [table.index(code) for code in codes] or variety_columns(table)
            if len(chosen) < 2:
                raise DialocError(f"{path} needs a column of text for each of two or more varieties.")
            columns = {table.title(column): table.texts(column) for column in chosen}
            check_in_step(columns, table.where)
            return Corpus(
                path.stem,
                columns,
                documents=table.labels("document"),
                provenance={"sources": [file_source(path)]},
            )
    contrast = load_contrast(name)
    labels = list(codes) or [contrast[0].lang_a, contrast[0].lang_b]
    if codes and len(set(codes)) != 2:
        raise DialocError(f"{name} is a contrast, so --varieties takes two names: one for each side.")
    if not all(labels) or labels[0] == labels[1]:
        labels = ["a", "b"]
    sides = [contrast.texts_a, contrast.texts_b]
    if labels == [contrast[0].lang_b, contrast[0].lang_a]:
        sides.reverse()
    ids, documents = [pair.id for pair in contrast], [pair.document for pair in contrast]
    return Corpus(contrast.name, dict(zip(labels, sides, strict=True)), ids, documents, provenance=contrast.provenance)


def load_corpus(
    name: str | Path,
    varieties: Sequence[str] = (),
    *,
    path: str | Path | None = None,
    split: str | None = None,
) -> Corpus:
    """Loads a parallel corpus.

    Args:
        name: A published corpus, a variety group, a starter set, or a table with a column for each variety.
        varieties: The columns to take: dialoc's codes, the source's, or a group's name.
        path: Your own copy of a published corpus, in place of a download.
        split: One of the publisher's splits, such as dev.
    """
    name, copy = str(name), Path(path).expanduser() if path else None
    if name in SOURCES:
        return _published(name, varieties, copy, split)
    if name in groups():
        return _published(groups()[name].source, varieties or [name], copy, split)
    if name not in STARTERS and not Path(name).suffix:
        raise DialocError(f"{unknown('corpus', name, [*SOURCES, *groups(), *STARTERS])} Or give a file's path.")
    if copy or split:
        raise DialocError(f"A path and a split apply only to a published corpus, and {name} is not one.")
    with refusing_for_size(Path(name).expanduser()):
        return _from_file(name, varieties)


def read_aligned(paths: Mapping[str, str | Path]) -> Corpus:
    """Reads text files in which line N of each says the same.

    Args:
        paths: The files, by variety.
    """
    if tables := [path for path in paths.values() if is_table(Path(path))]:
        raise DialocError(f"{tables[0]} is a table, and not lines of text. Open two tables with `join_tables`.")
    columns = {code: files.split_lines(files.read_text(Path(path))) for code, path in paths.items()}
    for lines in columns.values():
        while len(lines) > min(map(len, columns.values())) and not lines[-1].strip():
            lines.pop()
    corpus = Corpus("aligned files", columns, provenance={"sources": [file_source(Path(p)) for p in paths.values()]})
    check_in_step(columns, lambda row: f"{' and '.join(map(str, paths.values()))}, line {row + 1}")
    return corpus


def load_hub_corpus(
    dataset: str,
    columns: Sequence[str],
    *,
    config: str | None = None,
    split: str = "train",
    limit: int | None = None,
) -> Corpus:
    """Takes columns of any data set on the Hugging Face hub.

    Args:
        dataset: Its id.
        columns: One for each variety. `translation.en` names a field in a column.
        config: The data set's configuration.
        split: Its split.
        limit: Takes only this many rows from the start.
    """
    rows = list(islice(hub_rows(dataset, config, split, columns), min(limit or MAX_HUB_ROWS + 1, MAX_HUB_ROWS + 1)))
    if len(rows) > MAX_HUB_ROWS:
        raise DialocError(f"{dataset} is over the limit of {MAX_HUB_ROWS:,} rows. Take fewer with --limit.")
    for number, row in enumerate(rows, 1):
        if not all(isinstance(cell, str | None) for cell in row):
            raise DialocError(f"{dataset}, row {number}: the columns {', '.join(columns)} must hold text.")
    texts = {column.rpartition(".")[2]: [row[n] or "" for row in rows] for n, column in enumerate(columns)}
    if len(texts) < len(columns):
        texts = {column: [row[n] or "" for row in rows] for n, column in enumerate(columns)}
    provenance = {
        "sources": [{"dataset": dataset, "config": config, "split": split, "columns": list(columns)}],
        "versions": {"datasets": version("datasets")},
        "licence": "see the data set's card",
    }
    return Corpus(Path(dataset).name, texts, provenance=provenance)
