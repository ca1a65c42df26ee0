"""`dialoc geometry`"""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dialoc.errors import DialocError, check_index
from dialoc.running import inputs
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.command import run_analysis
from dialoc.running.context import Context
from dialoc.running.settings import ChatSettings, CorpusSettings, Switch, Usable

if TYPE_CHECKING:
    from dialoc.contrasts import Corpus


@dataclass(frozen=True, kw_only=True)
class Settings(CorpusSettings, ChatSettings):
    """Measures how far each variety of a parallel corpus lies from an anchor, and how compactly it is encoded."""

    by_content = CorpusSettings.by_content | {"scores"}

    limit: int | None = Usable(200)
    """Use only the first N rows. The default draws rows that are filled in from the whole corpus."""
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


def _taken(corpus: "Corpus", settings: Settings) -> tuple["Corpus", int | None]:
    """The rows to measure, and the place among them of --sentence, which counts the rows of the whole corpus."""
    filled = [all(map(str.strip, row)) for row in zip(*corpus.columns.values(), strict=True)]
    rows, how = inputs.rows_to_take(corpus.ids, filled, settings.rows, None, settings.seed)
    if settings.sentence is not None:
        check_index("sentence", settings.sentence, len(corpus if isinstance(settings.limit, Usable) else rows))
        rows = sorted({*rows, settings.sentence})
    taken = replace(corpus.take(rows), provenance={**corpus.provenance, inputs.TAKEN: how})
    return taken, None if settings.sentence is None else rows.index(settings.sentence)


def prepare(settings: Settings) -> Experiment:
    from dialoc.contrasts.readers.scores import read_scores
    from dialoc.contrasts.varieties import groups

    corpus = inputs.read_corpus(settings)
    if settings.corpus in groups() and not settings.varieties:  # a pivot such as English is no variety of the group
        pivot = groups()[settings.corpus].pivot
        corpus = replace(corpus, columns={name: texts for name, texts in corpus.columns.items() if name != pivot})
    corpus, drawn_row = _taken(corpus, settings)
    anchor = corpus.column(settings.anchor) if settings.anchor else corpus.dominant
    if settings.probe_tokens and settings.probe_tokens < 10:
        raise DialocError("--probe-tokens must be 0, or at least 10.")
    scores = read_scores(settings.scores, corpus, anchor) if settings.scores else {}
    if settings.scores and len(scores.keys() - {anchor}) < 3:
        raise DialocError(f"{settings.scores} must score at least 3 varieties of the corpus besides {anchor}.")

    def analyse(context: Context) -> None:
        from dialoc import probes
        from dialoc.activations import capture

        # One more from each sentence makes up for the first tokens and outliers among them.
        tokens = math.ceil(settings.probe_tokens / len(corpus)) + 1 if settings.probe_tokens else 0
        options = settings.pick("protocol", "seed", "max_tokens")
        acts = capture(context.model(), corpus, tokens=tokens, store=not settings.no_store, **options)
        context.run.record |= {"anchor": anchor, "skipped": {corpus.name: acts.skipped}}
        row = drawn_row
        if row is not None:
            if reason := acts.skipped.get(corpus.ids[row]):
                raise DialocError(f"--sentence {settings.sentence} is skipped: it is {reason}.")
            row -= sum(row_id in acts.skipped for row_id in corpus.ids[:row])
        measured = probes.geometry(acts, anchor=anchor, sentence=row, seed=settings.seed)
        context.run.write_table("distances", measured.distances)
        context.run.write_table("trajectories", measured.trajectories)
        context.run.write_table("norms", acts.to_frame())
        if scores:
            context.run.write_table("correlations", measured.correlations(scores))
        if settings.probe_tokens:
            coded = probes.codelengths(acts, anchor=anchor, most_tokens=settings.probe_tokens, seed=settings.seed)
            context.run.write_table("codelengths", coded.table)
            context.run.write_table("angles", coded.angles)

    others: dict[str, Any] = {"scores": scores} if scores else {}
    if anchor != next(iter(corpus.columns)):  # DIALOC_VARIETIES can change which variety is dominant
        others["anchor"] = anchor
    return Experiment(settings, [corpus], analyse, inputs=others)


ANALYSIS = Analysis(
    name="geometry",
    purpose="distances, codelengths and angles in a many-way corpus",
    settings=Settings,
    prepare=prepare,
    view="dialoc.probes.geometry_view",
    method_version=5,
)
main = partial(run_analysis, ANALYSIS)

if __name__ == "__main__":
    main()
