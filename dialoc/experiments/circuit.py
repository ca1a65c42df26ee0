"""`dialoc circuit`"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from dialoc.contrasts import Contrast
from dialoc.errors import check_positive
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.command import run_analysis
from dialoc.running.context import Context
from dialoc.running.explaining import CaseSettings, on_cases


@dataclass(frozen=True, kw_only=True)
class Settings(CaseSettings):
    """Finds the heads and neurons that make a model keep to a variety, or give one side's answer.

    With several contrasts, it also says how much of each one's shift the others' circuits recover.
    """

    component: tuple[Literal["head", "neuron"], ...] = ("head", "neuron")
    """What to search: attention heads, the MLPs' neurons, or both."""
    top: int = 16
    """How many leaders of each kind to patch singly."""


def _analyse(settings: Settings, contrasts: Sequence[Contrast], context: Context) -> None:
    from dialoc.circuits.circuit import write
    from dialoc.circuits.search import confirm, rank

    model, circuits = context.model(), []
    rankings = [rank(model, contrast, component=settings.component, **settings.of_cases) for contrast in contrasts]
    for ranked in rankings:
        others = [other.circuit for other in rankings if other is not ranked]
        circuits.append(confirm(model, ranked, others, settings.top, settings.seed))
    write(context.run, circuits)


def prepare(settings: Settings) -> Experiment:
    check_positive(top=settings.top)
    return on_cases(settings, partial(_analyse, settings))


ANALYSIS = Analysis(
    name="circuit",
    purpose="find the heads and neurons that make a model keep to a variety",
    settings=Settings,
    prepare=prepare,
    view="dialoc.circuits.view",
    method_version=3,
)
main = partial(run_analysis, ANALYSIS)

if __name__ == "__main__":
    main()
