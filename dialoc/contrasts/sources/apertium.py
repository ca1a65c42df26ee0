"""Minimal pairs from Apertium's rule-based translation (D1), by the local program or an APy server."""

import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dialoc import files
from dialoc.contrasts.pairs import Contrast, Pair
from dialoc.contrasts.provenance import extended
from dialoc.contrasts.sources import network
from dialoc.contrasts.sources.journal import answered
from dialoc.contrasts.sources.sentences import Sentences, as_sentences
from dialoc.errors import DialocError, first_line, unknown

MAX_SENTENCE_BYTES = 3500  # APy cuts a request into pieces of 4,096 bytes, in mid-sentence if it must
_SERVER_BATCH_BYTES = 900  # and under load into pieces of 1,000 characters
_PROGRAM_BATCH_BYTES = 50_000
_PROGRAM_TIMEOUT_SECONDS = 600
_END = "1234567890"  # closes each request, since APy truncates with status 200
# Apertium marks the words it fails on with * # @. Real ones travel as private-use characters, which it
# passes through, and so do whole addresses.
_FIRST_STAND_IN = 0xF0000
_PROTECTED = re.compile(r"https?://\S*[^\s.,)]|[\w.+-]+@[\w-]+(?:\.[\w-]+)+|[*#@\U000F0000-\U000FFFFD]")


@dataclass(frozen=True)
class _Engine:
    translate: Callable[[str], str]
    batch_bytes: int
    identity: dict[str, Any]


def _run(*arguments: str, text: str = "") -> str:
    try:
        done = subprocess.run(arguments, input=text.encode(), capture_output=True, timeout=_PROGRAM_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise DialocError(f"{arguments[0]} gave no answer in {_PROGRAM_TIMEOUT_SECONDS} s.") from None
    if done.returncode:
        raise DialocError(f"{' '.join(arguments)} failed: {first_line(Exception(done.stderr.decode()))}")
    return done.stdout.decode()


def _package(pair: str) -> str:
    return "apertium-" + "-".join(sorted(code.partition("_")[0] for code in pair.split("-")))


def _program(pair: str) -> _Engine:
    install = f"On Debian or Ubuntu: sudo apt install apertium {_package(pair)} (or see `apt search apertium-`)."
    if shutil.which("apertium") is None:
        raise DialocError(f"The program apertium is not installed. {install} Or use an APy --server.")
    if pair not in (modes := _run("apertium", "-l").split()):
        raise DialocError(f"{unknown('Apertium pair', pair, modes)} To install a pair: {install}")
    identity = {"apertium": _run("apertium", "-V").strip(), "pair": pair}
    mode = Path(str(shutil.which("apertium"))).resolve().parents[1] / "share/apertium/modes" / f"{pair}.mode"
    if mode.exists():  # a pair states no version, so its data files stand for one
        data = sorted(set(re.findall(r"'(/[^']+)'", mode.read_text())))
        identity["pair_data_sha256"] = files.digest([files.file_digest(Path(p)) for p in data if Path(p).is_file()])
    return _Engine(lambda text: _run("apertium", "-u", pair, text=text), _PROGRAM_BATCH_BYTES, identity)


def _server(url: str, pair: str) -> _Engine:
    url = network.endpoint(url, "", given="/translate")
    listed = network.answer(network.request("GET", network.endpoint(url, "/listPairs")), "responseData")
    try:
        pairs = [f"{entry['sourceLanguage']}-{entry['targetLanguage']}" for entry in listed]
    except (TypeError, KeyError):
        raise DialocError(f"{network.public(url)} lists no language pairs, so it is not an APy server.") from None
    if pair not in pairs:
        raise DialocError(
            f"{network.public(url)}: {unknown('Apertium pair', pair, pairs)} "
            f"The server's keeper can install {_package(pair)}."
        )

    def translate(text: str) -> str:
        form = {"q": text, "langpair": pair.replace("-", "|"), "format": "txt", "markUnknown": "yes"}
        response = network.request("POST", network.endpoint(url, "/translate"), data=form)
        return str(network.answer(response, "responseData", "translatedText"))

    return _Engine(translate, _SERVER_BATCH_BYTES, {"server": network.public(url), "pair": pair})


def _translated(engine: _Engine, sentences: Sequence[str]) -> list[str]:
    held: list[str] = []

    def hold(match: re.Match[str]) -> str:
        held.append(match[0])
        return chr(_FIRST_STAND_IN + len(held) - 1)

    # Words move across a single line break, but never across a blank line.
    sent = [_PROTECTED.sub(hold, sentence) for sentence in sentences]
    answer = re.sub("[*#@]", "", engine.translate("\n\n".join([*sent, _END]) + "\n"))
    *got, end = [part.strip() for part in answer.strip().split("\n\n")]
    if end != _END or len(got) != len(sent) or not all(got):
        raise DialocError(
            f"Apertium's answer was cut off or garbled: {len(sent)} sentences went in, from "
            f"{sentences[0][:40]!r}, and {sum(map(bool, got))} came back whole."
        )
    restore = dict(enumerate(held, _FIRST_STAND_IN))
    for sentence, before, after in zip(sentences, sent, got, strict=True):
        if sorted(c for c in before if ord(c) in restore) != sorted(c for c in after if ord(c) in restore):
            raise DialocError(f"Apertium lost a symbol of {sentence!r}. Leave that sentence out.")
    return [text.translate(restore) for text in got]


def build_apertium(sentences: Sentences | Sequence[str], pair: str, *, server: str | None = None) -> Contrast:
    """Pairs each sentence, in order, with its translation by a mode such as `nob-nno`.

    A sentence that does not change is kept; analyses skip and count it.

    Args:
        sentences: From `read_sentences` or `wikipedia_sentences`, or a list of strings.
        pair: An Apertium mode.
        server: The address of an APy server, in place of the local program.
    """
    sentences = as_sentences(sentences)
    if not re.fullmatch(r"\w+-\w+", pair):
        raise DialocError(f"An Apertium pair is two codes with a hyphen between, such as nob-nno, not {pair!r}.")
    sizes = [len(text.encode()) for text in sentences.texts]
    if max(sizes) > MAX_SENTENCE_BYTES:
        raise DialocError(
            f"Sentence {sizes.index(max(sizes)) + 1} has {max(sizes):,} bytes, over the limit of "
            f"{MAX_SENTENCE_BYTES:,}. Put one sentence on each line."
        )
    engine = _server(server, pair) if server else _program(pair)
    batches: list[list[str]] = []
    room = 0
    for text, size in zip(sentences.texts, sizes, strict=True):
        if size > room:
            batches.append([])
            room = engine.batch_bytes
        batches[-1].append(text)
        room -= size + 2
    translations = answered("Translating", engine.identity, batches, lambda some: _translated(engine, some))
    source, target = pair.split("-")
    rows = zip(sentences.texts, translations, strict=True)
    pairs = [Pair(a, b, "", source, target, f"apertium {pair}") for a, b in rows]
    return Contrast(pair, pairs, extended(sentences.provenance, engine.identity))
