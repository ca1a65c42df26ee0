"""The ways to make a contrast file, for `dialoc contrasts` and for a study's [build] tables."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

from dialoc import contrasts
from dialoc.contrasts.pairs import check_output
from dialoc.contrasts.readers.tables import is_table
from dialoc.errors import DialocError, check_positive
from dialoc.running import console
from dialoc.running.settings import Switch


def check_free(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise DialocError(f"{path} exists. Choose another name, or pass --overwrite.")


@dataclass(frozen=True, kw_only=True)
class Output:
    out: Path
    """The .jsonl file to write. Its sources, versions, seed and licence go beside it, in FILE.meta.json."""
    overwrite: Switch = False
    """Replace the file if it exists."""
    limit: int | None = None
    """Take only the first N sentences or pairs."""
    sample: int | None = None
    """Take N usable pairs at random."""
    seed: int = 0
    """Seeds that sample, and every other random choice."""
    names: tuple[str, str] | None = None
    """What to call sides a and b, in place of the names that the source gives them."""
    licence: str | None = None
    """The licence to record, for text of your own."""
    normalise: Switch = False
    """Remove typography that could give the side away, and record that."""

    def build(self) -> "contrasts.Contrast":
        raise NotImplementedError

    def run(self) -> None:
        check_output(self.out)
        check_positive(limit=self.limit, sample=self.sample)
        check_free(self.out, self.overwrite)
        contrast = self.build()[: self.limit]
        contrast = contrast.named(*self.names) if self.names else contrast
        if self.licence:
            contrast = replace(contrast, provenance={**contrast.provenance, "licence": self.licence})
        contrast = contrasts.normalise(contrast) if self.normalise else contrast
        unusable = sum(bool(pair.defect) for pair in contrast)
        if unusable == len(contrast):
            raise DialocError(f"No usable pair: all {unusable} are empty or identical on both sides.")
        if self.sample:
            contrast, unusable = contrast.sample(self.sample, seed=self.seed), 0
        contrast.save(self.out)
        skipped = f" Analyses will skip {unusable:,} that are empty or identical on both sides." * bool(unusable)
        console.out.print(f"Wrote {len(contrast):,} pairs to {self.out}.{skipped}")


@dataclass(frozen=True, kw_only=True)
class FromTable(Output):
    columns: tuple[str, str] | None = None
    """The columns of sides a and b. By name, by number, or in nested JSON by dotted path."""
    header: Literal["auto", "yes", "no"] = "auto"
    """The first row names the columns. --header alone means yes."""
    no_header: Switch = False
    """The first row is a pair. The columns are then 1, 2, ..."""

    @property
    def has_header(self) -> bool | None:
        if self.no_header and self.header == "yes":
            raise DialocError("Give either --header or --no-header.")
        return False if self.no_header else {"auto": None, "yes": True, "no": False}[self.header]


@dataclass(frozen=True, kw_only=True)
class Joining:
    text: str | None = None
    """Of two tables: the column of sentences. By default one called text, sentence, premise, prompt or question."""
    join: str | None = None
    """Of two tables: the column of keys that pairs their rows. By default they pair in order."""


@dataclass(frozen=True, kw_only=True)
class Import(FromTable, Joining):
    """Turns a CSV, TSV, xlsx, JSON or JSONL file into a contrast file; or two, one for each side."""

    file: Positional[Path]
    file_b: Positional[Path | None] = None
    """Side b's own table. The other columns come along: once if the two agree, and else as NAME_a and NAME_b."""
    sheet: str | None = None
    """The sheet of a workbook that has several tables."""
    quotes: Literal["auto", "csv", "literal"] = "auto"
    """Whether quotes wrap cells, as spreadsheets write them, or are plain text."""
    allow_shifted: Switch = False
    """Take a run of rows whose side b belongs to another row's side a, as in a control that is shifted on purpose."""

    def build(self) -> "contrasts.Contrast":
        options: dict[str, Any] = {"sheet": self.sheet, "quotes": self.quotes, "allow_shifted": self.allow_shifted}
        options["header"] = self.has_header
        if self.columns if self.file_b else self.text or self.join:
            raise DialocError("--columns is for one file, and --text and --join are for two.")
        if self.file_b:
            return contrasts.join_tables(self.file, self.file_b, text=self.text, join=self.join, **options)
        return contrasts.load_contrast(self.file, columns=self.columns, **options)


@dataclass(frozen=True, kw_only=True)
class Words(FromTable):
    """Makes pairs that differ in one word, from a word list and any sentences."""

    words: Path
    """A table with each side's words in its first two columns. Its other columns pass on to the pairs."""
    sentences: Path
    """A text file with a sentence a line, in one of the two varieties."""
    per_word: int = 5
    """The most pairs for one row of the list."""

    def build(self) -> "contrasts.Contrast":
        from dialoc.contrasts.word_lists import load_word_pairs

        listed = load_word_pairs(self.words.expanduser(), self.columns, self.has_header)
        sentences = contrasts.read_sentences(self.sentences)
        return contrasts.build_word_pairs(listed, sentences, per_word=self.per_word, seed=self.seed)


@dataclass(frozen=True, kw_only=True)
class FromSentences(Output):
    sentences: Path | None = None
    """A text file with a sentence a line."""
    wikipedia: str | None = None
    """Or lead sentences from this language's Wikipedia, such as no or nn: 200, or --limit."""

    def source(self) -> "contrasts.Sentences":
        if self.wikipedia and not self.sentences:
            return contrasts.wikipedia_sentences(self.wikipedia, self.limit or 200, seed=self.seed)
        if self.sentences and not self.wikipedia:
            sentences = contrasts.read_sentences(self.sentences)
            return replace(sentences, texts=sentences.texts[: self.limit])
        raise DialocError("Give either --sentences FILE or --wikipedia LANGUAGE.")


@dataclass(frozen=True, kw_only=True)
class Apertium(FromSentences):
    """Pairs each sentence with its rule-based translation: minimal pairs of two varieties."""

    pair: str
    """An Apertium mode, such as nob-nno. `apertium -l` lists them."""
    server: str | None = None
    """An APy server, such as https://apertium.org/apy, in place of the local program."""

    def build(self) -> "contrasts.Contrast":
        return contrasts.build_apertium(self.source(), self.pair, server=self.server)


@dataclass(frozen=True, kw_only=True)
class Paraphrase(FromSentences):
    """Pairs each sentence with a chat model's paraphrase in the same language."""

    language: str
    """The sentences' language, as a code that dialoc knows or a name for the prompt."""
    model: str
    """The model's name at --server; without one, a local alias, hub id or folder."""
    server: str | None = None
    """An OpenAI-compatible address, such as http://localhost:11434/v1."""
    key_variable: str | None = None
    """The environment variable that holds the server's key. Without it, only OpenAI gets one: OPENAI_API_KEY."""
    temperature: float = 0.7
    max_new_tokens: int = 256

    def build(self) -> "contrasts.Contrast":
        sentences = self.source()
        sampling: dict[str, Any] = {"temperature": self.temperature, "max_new_tokens": self.max_new_tokens}
        if self.server:
            chat: Any = contrasts.ChatEndpoint(self.server, self.model, self.key_variable, **sampling)
        else:
            from dialoc.models import LocalChat

            chat = LocalChat(self.model, **sampling)
        return contrasts.build_paraphrases(sentences, chat, language=self.language, seed=self.seed)


@dataclass(frozen=True, kw_only=True)
class Parallel(Output, Joining):
    """Takes two varieties of a parallel corpus."""

    varieties: tuple[str, str]
    """Sides a and b: variety codes, or with --dataset the column names."""
    corpus: str | None = None
    """flores, flores-plus, ntrex, tatoeba, frmt, madar, a variety group, or a table's file."""
    corpus_path: Path | None = None
    """Your own copy of that corpus, in place of a download."""
    files: tuple[Path, Path] | None = None
    """Or two line-aligned text files, or two tables."""
    dataset: str | None = None
    """Or a data set on the Hugging Face hub."""
    config: str | None = None
    """That data set's configuration."""
    split: str | None = None
    """One of the publisher's splits, such as dev."""
    part: Literal["all", "train", "test"] = "all"
    """One side of a seeded split that shares no sentence or document."""

    def build(self) -> "contrasts.Contrast":
        if sum(map(bool, (self.corpus, self.files, self.dataset))) != 1:
            raise DialocError("Give one of --corpus, --files and --dataset.")
        if self.varieties[0] == self.varieties[1]:
            raise DialocError("--varieties takes two different names.")
        if self.files and (self.text or self.join or any(map(is_table, self.files))):
            joined = contrasts.join_tables(*self.files, text=self.text, join=self.join).named(*self.varieties)
            if self.part != "all":
                raise DialocError("--part splits a corpus. Two tables are taken whole.")
            return joined
        if self.files:
            corpus = contrasts.read_aligned(dict(zip(self.varieties, self.files, strict=True)))
        elif self.dataset:
            limit = self.limit if self.part == "all" else None
            corpus = contrasts.load_hub_corpus(
                self.dataset, self.varieties, config=self.config, split=self.split or "train", limit=limit
            )
        else:
            corpus = contrasts.load_corpus(str(self.corpus), self.varieties, path=self.corpus_path, split=self.split)
        if self.part != "all":
            corpus = corpus.split(seed=self.seed)[self.part == "test"]
            corpus = replace(corpus, provenance={**corpus.provenance, "part": self.part, "seed": self.seed})
        return corpus.contrast(*corpus.columns)


@dataclass(frozen=True, kw_only=True)
class WikipediaSentences:
    """Writes Wikipedia lead sentences to a text file, a sentence a line."""

    wikipedia: str
    """The language, such as no or nn."""
    out: Path
    overwrite: Switch = False
    limit: int = 200
    """How many sentences."""
    words: tuple[int, int] = (8, 30)
    """The fewest and the most words in a sentence."""
    seed: int = 0

    def run(self) -> None:
        check_free(self.out, self.overwrite)
        contrasts.wikipedia_sentences(self.wikipedia, self.limit, seed=self.seed, words=self.words).save(self.out)
        console.out.print(f"Wrote {self.limit:,} sentences to {self.out}.")


BUILDERS = {
    "apertium": Apertium,
    "paraphrase": Paraphrase,
    "parallel": Parallel,
    "words": Words,
    "sentences": WikipediaSentences,
}
