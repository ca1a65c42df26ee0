"""Readers for the published parallel corpora. Each takes the source's own variety codes."""

import gzip
import re
import tarfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dialoc import files
from dialoc.contrasts import varieties
from dialoc.contrasts.provenance import file_source
from dialoc.contrasts.sources import network
from dialoc.contrasts.sources.hub import hub_configs, hub_rows
from dialoc.errors import DialocError, check_choice, first_line, unknown

_GITHUB = "https://raw.githubusercontent.com"
URLS = {
    "flores": "https://dl.fbaipublicfiles.com/nllb/flores200_dataset.tar.gz",
    "ntrex": f"{_GITHUB}/MicrosoftTranslator/NTREX/8561f6a622db9edad1217683e5c83daefd8bb2bf",
    "tatoeba": f"{_GITHUB}/Helsinki-NLP/Tatoeba-Challenge/master/data/release",
    "frmt": f"{_GITHUB}/google-research/google-research/master/frmt/dataset",
}
FLORES_SHA256 = "b8b0b76783024b85797e5cc75064eb83fc5288b41e9654dabc7be6ae944011f6"
_TATOEBA_RELEASE = "v2023-09-26"
# Where FLORES+ differs from FLORES-200.
_FLORES_PLUS_CODES = {
    "apc_Arab": "apc_Arab_nort3139",
    "ajp_Arab": "apc_Arab_sout3123",
    "zho_Hans": "cmn_Hans",
    "zho_Hant": "cmn_Hant",
}


@dataclass
class Part:
    """One split of a source: columns in the order of the codes asked for."""

    columns: list[list[str]]
    sources: list[dict[str, Any]]
    ids: list[str] = field(default_factory=list)
    documents: list[str] = field(default_factory=list)


def _lines(path: Path) -> list[str]:
    if path.suffix != ".gz":
        return files.split_lines(files.read_text(path))
    try:
        with gzip.open(path) as file:
            data = file.read(files.MAX_INPUT_BYTES + 1)
    except (OSError, EOFError) as error:
        raise DialocError(f"{path} is not a whole gzip file ({first_line(error)}).") from None
    files.check_size(f"{path}, unpacked,", len(data))
    return files.split_lines(files.decode(data, path))


def _tab_rows(path: Path, width: int) -> list[list[str]]:
    """These corpora use no quoting: a `"` is text."""
    rows = {number: line.split("\t") for number, line in enumerate(_lines(path), 1) if line.strip()}
    for number, cells in rows.items():
        if len(cells) != width:
            raise DialocError(f"{path}, line {number}: {len(cells)} tab-separated fields, where {width} belong.")
    return list(rows.values())


def _by_name(folder: Path, pattern: str) -> dict[str, Path]:
    """The files under `folder` whose names match, by the pattern's group."""
    paths = [folder] if folder.is_file() else sorted(folder.rglob("*"))
    return {match[1]: path for path in paths if (match := re.fullmatch(pattern, path.name))}


def _joined(tables: Sequence[Mapping[str, str]], sources: list[dict[str, Any]]) -> Part:
    shared = [key for key in tables[0] if all(key in table for table in tables)]
    unmatched = len(set().union(*tables)) - len(shared)
    sources = sources + ([{"rows_without_a_match": unmatched}] if unmatched else [])
    return Part([[table[key] for key in shared] for table in tables], sources, shared)


def _downloaded(source: str, name: str, code: str) -> Path:
    try:
        return network.download(f"{URLS[source]}/{name}")
    except network.NotFound as error:
        raise DialocError(f"{error} {unknown(f'{source} code', code, varieties.known_codes(source))}") from None


def _flores(codes: Sequence[str], path: Path | None, split: str) -> Part:
    path = path or network.download(URLS["flores"], FLORES_SHA256)
    metadata, pattern = f"metadata_{split}.tsv", rf"([^.]+\.{split}|metadata_{split}\.tsv)"
    wanted = [*(f"{code}.{split}" for code in codes), metadata]
    if path.is_dir():
        present: Iterable[str] = (found := _by_name(path, pattern))
        lines = {name: _lines(found[name]) for name in wanted if name in found}
        sources = [file_source(found[name]) for name in lines]
    else:
        present, lines, sources = (names := []), {}, [file_source(path)]
        try:
            with tarfile.open(path, "r|*") as archive:
                for member in archive:
                    names.append(name := Path(member.name).name)
                    if name in wanted and (file := archive.extractfile(member)):
                        files.check_size(member.name, member.size)
                        lines[name] = files.split_lines(files.decode(file.read(), member.name))
        except (tarfile.TarError, EOFError) as error:
            raise DialocError(f"{path} is not a whole FLORES archive ({first_line(error)}).") from None
    for code in codes:
        check_choice("FLORES code", code, [Path(name).stem for name in present if name.endswith(f".{split}")])
    documents = [line.split("\t")[0] for line in lines.get(metadata, [])[1:]]
    return Part([lines[name] for name in wanted[:-1]], sources, documents=documents)


def _flores_plus(codes: Sequence[str], path: Path | None, split: str) -> Part:
    dataset = str(path or "openlanguagedata/flores_plus")
    if not _FLORES_PLUS_CODES.keys().isdisjoint(codes):
        present = hub_configs(dataset)  # an older copy has the older codes
        codes = [code if code in present else _FLORES_PLUS_CODES.get(code, code) for code in codes]
    tables = [{str(key): text for key, text in hub_rows(dataset, code, split, ["id", "text"])} for code in codes]
    return _joined(tables, [{"dataset": path.name if path else dataset, "configs": list(codes)}])


def _ntrex(codes: Sequence[str], path: Path | None, split: str) -> Part:
    if path is None:
        names = {code: f"newstest2019-{'src' if code == 'eng' else 'ref'}.{code}.txt" for code in codes}
        found = {code: _downloaded("ntrex", f"NTREX-128/{name}", code) for code, name in names.items()}
        index: Path | None = network.download(f"{URLS['ntrex']}/DOCUMENT_IDS.tsv")
    else:
        found = _by_name(path, r"newstest2019-(?:src|ref)\.(.+)\.txt")
        index = next((p for folder in (path, path.parent) if (p := folder / "DOCUMENT_IDS.tsv").exists()), None)
    for code in codes:
        check_choice("NTREX code", code, found)
    if index is None:
        raise DialocError(f"{path} lacks DOCUMENT_IDS.tsv, which keeps a document on one side of a split.")
    paths = [found[code] for code in codes]
    return Part([_lines(each) for each in paths], [file_source(each) for each in paths], documents=_lines(index))


def _macrolanguage(language: str) -> str:
    """Tatoeba files a language under it: `nob` and `nno` are both `nor`."""
    from iso639 import Lang, is_language

    macro = Lang(pt3=language).macro() if is_language(language, "pt3") else None
    return macro.pt3 if macro else language


def _tatoeba(codes: Sequence[str], path: Path | None, split: str) -> Part:
    if len(codes) != 2:
        raise DialocError(f"Tatoeba comes in pairs of languages, not {len(codes)}.")
    languages = [code.partition("_")[0] for code in codes]
    own_pair, pair = ("-".join(sorted(each)) for each in (languages, map(_macrolanguage, languages)))
    if path is None:
        name = f"{split}/{_TATOEBA_RELEASE}/tatoeba-{split}-{_TATOEBA_RELEASE}.{pair}.txt.gz"
        known = varieties.known_codes("tatoeba")
        path = _downloaded("tatoeba", name, next((code for code in codes if code not in known), pair))
    elif path.is_dir():
        found = _by_name(path, rf"tatoeba-{split}-.*\.(\w+-\w+)\.txt(?:\.gz)?")
        pair = own_pair if own_pair in found else pair
        check_choice("Tatoeba pair", pair, found)
        path = found[pair]
    rows = _tab_rows(path, 4)
    labels = sorted({label for row in rows for label in row[:2]})
    # A bare language means its only script. With several in the file, the user must say which.
    exact = []
    for code in codes:
        scripts = [label for label in labels if label.partition("_")[0] == code]
        exact.append(scripts[0] if len(scripts) == 1 else code)
        check_choice("Tatoeba code", exact[-1], labels)
    texts = [{row[0]: row[2], row[1]: row[3]} for row in rows if set(row[:2]) == set(exact)]
    return Part([[row[code] for row in texts] for code in exact], [file_source(path)])


def _frmt(codes: Sequence[str], path: Path | None, split: str) -> Part:
    for code in codes:
        check_choice("FRMT code", code, ("pt-BR", "pt-PT", "en"))
    local = _by_name(path, r"(pt_.*\.tsv)") if path else {}
    regions: dict[str, dict[str, str]] = {"pt-BR": {}, "pt-PT": {}, "en": {}}
    sources = []
    for bucket in ("lexical", "entity", "random"):
        for region in ("pt-BR", "pt-PT"):
            name = f"pt_{bucket}_{split}_en_{region}.tsv"
            if path and name not in local:
                raise DialocError(f"{path} lacks the FRMT file {name}.")
            file = local[name] if path else network.download(f"{URLS['frmt']}/{bucket}_bucket/{name}")
            sources.append(file_source(file))
            for english, portuguese in _tab_rows(file, 2):
                regions[region].setdefault(english, portuguese)
                regions["en"][english] = english
    part = _joined([regions[code] for code in codes], sources)
    return Part(part.columns, part.sources)


def _madar(codes: Sequence[str], path: Path | None, split: str) -> Part:
    if path is None:
        raise DialocError("MADAR is given out by registration only. Pass your copy's folder as --corpus-path.")
    found = {name.replace("'", ""): file for name, file in _by_name(path, r"MADAR\.corpus\.(.+)\.tsv").items()}
    tables = []
    for code in codes:
        check_choice("MADAR city", code, found)
        header, *rows = [line.split("\t") for line in _lines(found[code]) if line.strip()]
        if header != ["sentID.BTEC", "split", "lang", "sent"] or not any(row[3:] and row[3] for row in rows):
            raise DialocError(f"{found[code]} needs text under the header sentID.BTEC, split, lang, sent.")
        # Every split's name contains "test", so it must match whole.
        label = f"corpus-6-test-corpus-26-{split}"
        tables.append({row[0]: row[3] for row in _tab_rows(found[code], 4) if row[1] == label})
    return _joined(tables, [file_source(found[code]) for code in codes])


@dataclass(frozen=True)
class Source:
    read: Callable[[Sequence[str], Path | None, str], Part]
    codes: str  # the key of its codes in varieties.toml
    splits: tuple[str, ...]  # loaded by default; where there are several, the last is the publisher's test set
    licence: str
    other_splits: tuple[str, ...] = ()


_FLORES_LICENCE = "CC BY-SA 4.0; NLLB Team 2022. Its keepers ask that it not be republished as plain text"
SOURCES = {
    "flores": Source(_flores, "flores", ("dev", "devtest"), _FLORES_LICENCE),
    "flores-plus": Source(_flores_plus, "flores", ("dev", "devtest"), _FLORES_LICENCE),
    "ntrex": Source(_ntrex, "ntrex", ("test",), "CC BY-SA 4.0; Federmann, Kocmi and Xin 2022"),
    "tatoeba": Source(
        _tatoeba, "tatoeba", ("test",), "CC BY-NC-SA 4.0; Tiedemann 2020, Tatoeba's contributors", ("dev",)
    ),
    "frmt": Source(_frmt, "frmt", ("exemplars", "dev", "test"), "CC BY-SA 3.0; Riley et al. 2023"),
    "madar": Source(_madar, "madar", ("train", "dev", "test"), "MADAR's own licence; Bouamor et al. 2018"),
}
