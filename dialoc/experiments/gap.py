"""`dialoc gap`"""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from dialoc.contrasts import Contrast
from dialoc.errors import check_positive
from dialoc.running import inputs
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.command import run_analysis
from dialoc.running.context import Context
from dialoc.running.settings import ContrastSettings, Usable

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True)
class Settings(ContrastSettings):
    """Measures what side b costs the model, and whether the model keeps to a variety that it has just read.

    Run it first on new data: its summary says whether the other analyses are worth running.
    """

    by_content = ContrastSettings.by_content | {"yardstick"}

    limit: int | None = Usable(200)
    """Use only the first N pairs of each contrast. The default draws usable ones from the whole file."""
    cues: int = 4
    """How many other pairs to put before each pair's choice. More give a steadier figure, and take longer."""
    yardstick: str | None = None
    """Paraphrases within side a's variety, whose cost side b must exceed. By default any of the contrasts that has
    that variety's name on both sides, as d3 has for d1 and d2."""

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


def prepare(settings: Settings) -> Experiment:
    check_positive(cues=settings.cues)
    names = list(settings.contrast)
    if settings.yardstick and settings.yardstick not in names:
        names.append(settings.yardstick)
    contrasts = inputs.contrasts_for(settings, names)
    given = contrasts[names.index(settings.yardstick)].name if settings.yardstick else None
    yardsticks = {own.name: given or _paraphrases_for(own, contrasts) for own in contrasts if own.name != given}

    def analyse(context: Context) -> None:
        from dialoc import behaviour

        model, run, options = context.model(), context.run, settings.pick("cues", "seed", "max_tokens")
        alone = {contrast.name: behaviour.gap(model, contrast, **options) for contrast in contrasts}
        gaps = {name: replace(own, yardstick=alone.get(yardsticks.get(name) or "")) for name, own in alone.items()}
        run.record["skipped"] = {name: own.skipped for name, own in gaps.items()}
        run.record["passed_over"] = {name: own.passed_over for name, own in gaps.items()}
        scored = {name: gap.cues.dropna(subset=["whole_a", "whole_b"]) for name, gap in gaps.items()}
        cued = [contrast for contrast in contrasts if len(scored[contrast.name])]
        run.record["cued_cases"] = {contrast.name: _middle_case(contrast, scored[contrast.name]) for contrast in cued}
        run.write_table("gap", *(own.to_frame() for own in gaps.values()))
        run.write_labelled("cues", "contrast", {name: own.cues for name, own in gaps.items()})
        run.write_labelled("words", "contrast", {name: own.words for name, own in gaps.items()})
        run.write_table("ratios", *(own.summary() for own in gaps.values()))
        run.write_table("rates", *(own.rates() for own in gaps.values()))
        run.write_table("preferences", *(own.preferences() for own in gaps.values()))

    return Experiment(settings, contrasts, analyse, inputs={"yardstick": given} if given else {})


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
