"""`dialoc geometry`"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from dialoc import files
from dialoc.errors import DialocError, check_index
from dialoc.experiments import console
from dialoc.experiments.settings import CorpusSettings, Switch

if TYPE_CHECKING:
    from dialoc.experiments.driver import Experiment
    from dialoc.models.sources import ModelSource
    from dialoc.results import Run


@dataclass(frozen=True, kw_only=True)
class Settings(CorpusSettings):
    """Measures how far each variety of a parallel corpus lies from an anchor, and how compactly it is encoded."""

    limit: int | None = 200
    """Use only the first N rows."""
    anchor: str | None = None
    """The variety to measure from; by default the dominant one, or else the first."""
    scores: Path | None = None
    """A table with the columns `variety` and `score` (or the scores.csv of `evaluate`), to correlate with distance."""
    probe_tokens: int = 1000
    """The most tokens of each variety for the variational probes. 0 leaves them out."""
    sentence: int | None = None
    """Draw the trajectories of this row, counted from 0, instead of the mean of all."""
    no_store: Switch = False
    """Neither read nor write the activation store."""


def prepare(settings: Settings) -> "Experiment":
    from dialoc.contrasts import load_corpus
    from dialoc.contrasts.scores import read_scores
    from dialoc.contrasts.varieties import groups
    from dialoc.experiments import driver

    corpus = load_corpus(settings.corpus, settings.varieties, path=settings.corpus_path)[: settings.limit]
    if settings.corpus in groups() and not settings.varieties:  # a pivot such as English is no variety of the group
        pivot = groups()[settings.corpus].pivot
        corpus = replace(corpus, columns={name: texts for name, texts in corpus.columns.items() if name != pivot})
    anchor = corpus.column(settings.anchor) if settings.anchor else corpus.dominant
    if settings.probe_tokens and settings.probe_tokens < 10:
        raise DialocError("--probe-tokens must be 0, or at least 10.")
    if settings.sentence is not None:
        check_index("sentence", settings.sentence, len(corpus))
    data = driver.described(corpus)
    scores = read_scores(settings.scores, corpus, anchor) if settings.scores else {}
    if settings.scores:
        if len(scores.keys() - {anchor}) < 3:
            raise DialocError(f"{settings.scores} must score at least 3 varieties of the corpus besides {anchor}.")
        data["scores"] = {"sha256": files.digest(scores), "rows": len(scores), "provenance": {}}

    def analyse(source: "ModelSource", run: "Run") -> None:
        from dialoc import probes
        from dialoc.activations import capture

        # One more from each sentence makes up for the first tokens and outliers among them.
        each = settings.probe_tokens and -(-settings.probe_tokens // len(corpus)) + 1
        acts = capture(
            driver.model_for(source, settings),
            corpus,
            protocol=settings.protocol,
            tokens=each,
            seed=settings.seed,
            store=not settings.no_store,
            max_tokens=settings.max_tokens,
        )
        run.record |= {"anchor": anchor, "skipped": {corpus.name: acts.skipped}}
        row = settings.sentence
        if row is not None:
            if reason := acts.skipped.get(corpus.ids[row]):
                raise DialocError(f"--sentence {row} is skipped: it is {reason}.")
            row -= sum(row_id in acts.skipped for row_id in corpus.ids[:row])
        measured = probes.geometry(acts, anchor=anchor, sentence=row, seed=settings.seed)
        run.write_table("distances", measured.distances)
        run.write_table("trajectories", measured.trajectories)
        run.write_table("norms", acts.to_frame())
        if scores:
            run.write_table("correlations", measured.correlations(scores))
        if settings.probe_tokens:
            coded = probes.codelengths(acts, anchor=anchor, most_tokens=settings.probe_tokens, seed=settings.seed)
            run.write_table("codelengths", coded.table)
            run.write_table("angles", coded.angles)

    return driver.Experiment("geometry", settings, data, analyse)


def main(arguments: list[str] | None = None) -> None:
    console.execute_experiment("geometry", Settings, prepare, arguments)


if __name__ == "__main__":
    main()
