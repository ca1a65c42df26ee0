"""`dialoc gap`"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dialoc.contrasts import Contrast
from dialoc.errors import DialocError, check_positive
from dialoc.running import inputs
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.command import run_analysis
from dialoc.running.context import Context
from dialoc.running.grouping import GroupSettings
from dialoc.running.settings import Usable

if TYPE_CHECKING:
    import pandas as pd

    from dialoc.behaviour import Gap
    from dialoc.results import Run


@dataclass(frozen=True, kw_only=True)
class Settings(GroupSettings):
    """Measures what side b costs the model, and whether the model keeps to a variety that it has just read.

    Run it first on new data: its summary says whether the other analyses are worth running.
    """

    by_content = GroupSettings.by_content | {"yardstick"}

    limit: int | None = Usable(200)
    """Use only the first N pairs of each contrast. The default draws usable ones from the whole file."""
    cues: int = 4
    """How many other pairs to put before each pair's choice. More give a steadier figure, and take longer."""
    yardstick: str | None = None
    """Paraphrases within side a's variety, whose cost side b must exceed. By default any of the contrasts that has
    that variety's name on both sides, as d3 has for d1 and d2."""
    corpus: str | None = None
    """In place of --contrast: a table with a column for each variety, a variety group, or a published corpus. Every two
    varieties are then a contrast, and the cues of each are crossed with the choices of each."""
    varieties: tuple[str, ...] = ()
    """That corpus's codes or columns. The others are set against its dominant variety, or else the first."""
    corpus_path: Path | None = None
    """Your own copy of a published corpus, in place of a download."""

    def unused(self) -> set[str]:
        return {"protocol"}


def _paraphrases_for(contrast: Contrast, others: list[Contrast]) -> str | None:
    variety = contrast[0].lang_a
    if not variety or variety == contrast[0].lang_b:
        return None
    return next((other.name for other in others if other[0].lang_a == other[0].lang_b == variety), None)


def _middle_case(contrast: Contrast, cases: "pd.DataFrame") -> dict[str, Any]:
    """For the report: the cued choice whose shift is the median."""
    from scipy.special import expit

    case = cases.iloc[(cases["m_b"] - cases["m_a"]).argsort().iloc[len(cases) // 2]]
    texts = {pair.id: [pair.text_a, pair.text_b] for pair in contrast}
    chances = [float(expit(case[margin])) for margin in ("whole_a", "whole_b")]
    return {
        "cue": texts[case.cue_id],
        "choice": texts[case.pair_id],
        "words": [case.word_a, case.word_b],
        "word_chances": chances,
    }


def _write(run: "Run", contrasts: Sequence[Contrast], gaps: Sequence["Gap"]) -> None:
    run.record_results(gaps, "skipped", "passed_over")
    scored = {gap.contrast: gap.cues.dropna(subset=["whole_a", "whole_b"]) for gap in gaps}
    cued = [contrast for contrast in contrasts if len(scored[contrast.name])]
    run.record["cued_cases"] = {contrast.name: _middle_case(contrast, scored[contrast.name]) for contrast in cued}
    run.write_table("gap", *(gap.to_frame() for gap in gaps))
    run.write_table("ratios", *(gap.summary() for gap in gaps))
    run.write_results(gaps, "cues", "words", "rates", "preferences", *["by_group", "groups"] * bool(run.settings["by"]))


def _on_corpus(settings: Settings) -> Experiment:
    if settings.contrast != Settings.contrast or settings.yardstick or settings.by:
        raise DialocError("--corpus takes the place of --contrast, and goes with neither --yardstick nor --by.")
    corpus = inputs.rows_of(inputs.read_corpus(settings), settings)  # type: ignore[arg-type]
    contrasts = list(corpus.every_two().values())

    def analyse(context: Context) -> None:
        from dialoc import behaviour

        found = behaviour.confusion(context.model(), corpus, **settings.pick("cues", "seed", "max_tokens"))
        _write(context.run, contrasts, list(found.gaps.values()))
        context.run.write_table("confusion", found.table)
        context.run.record["variety_names"] = found.names

    return Experiment(settings, contrasts, analyse, inputs={"dominant variety": corpus.dominant})


def prepare(settings: Settings) -> Experiment:
    check_positive(cues=settings.cues)
    if settings.corpus:
        return _on_corpus(settings)
    if settings.varieties or settings.corpus_path:
        raise DialocError("--varieties and --corpus-path need --corpus.")
    names = list(settings.contrast)
    if settings.yardstick and settings.yardstick not in names:
        names.append(settings.yardstick)
    contrasts = inputs.contrasts_for(settings, names)
    given = contrasts[names.index(settings.yardstick)].name if settings.yardstick else None
    yardsticks = {each.name: given or _paraphrases_for(each, contrasts) for each in contrasts if each.name != given}
    grouped = [contrast for contrast in contrasts if contrast.name != given]

    def analyse(context: Context) -> None:
        from dialoc import behaviour

        model, options = context.model(), settings.pick("cues", "seed", "max_tokens")
        alone = {
            contrast.name: behaviour.gap(model, contrast, by=None if contrast.name == given else settings.by, **options)
            for contrast in contrasts
        }
        gaps = [replace(gap, yardstick=alone.get(yardsticks.get(name) or "")) for name, gap in alone.items()]
        _write(context.run, contrasts, gaps)

    read = settings.group_inputs(grouped) | ({"yardstick": given} if given else {})
    return Experiment(settings, contrasts, analyse, inputs=read)


ANALYSIS = Analysis(
    name="gap",
    purpose="does the model know the variety, and what does the variety cost? Start here",
    settings=Settings,
    prepare=prepare,
    view="dialoc.behaviour.gap_view",
    method_version=3,
)
main = partial(run_analysis, ANALYSIS)

if __name__ == "__main__":
    main()
