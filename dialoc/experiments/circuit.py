"""`dialoc circuit`"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from dialoc.contrasts.questions import rival_answers
from dialoc.contrasts.templates import TEXT, checked_templates
from dialoc.errors import DialocError, check_positive
from dialoc.running import inputs
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.command import run_analysis
from dialoc.running.context import Context
from dialoc.running.settings import ContrastSettings, Usable


@dataclass(frozen=True, kw_only=True)
class Settings(ContrastSettings):
    """Finds the heads and neurons that make a model keep to a variety, or give one side's answer.

    With several contrasts, it also says how much of each one's shift the others' circuits recover.
    """

    by_content = ContrastSettings.by_content | {"answers"}

    limit: int | None = Usable(200)
    """Use only the first N pairs of each contrast. The default draws usable ones from the whole file."""
    at: Literal["cue", "answer"] = "cue"
    """A choice between two forms after another pair's sentence, or your own answers to each sentence."""
    component: tuple[Literal["head", "neuron"], ...] = ("head", "neuron")
    """What to search: attention heads, the MLPs' neurons, or both."""
    top: int = 16
    """How many leaders of each kind to patch singly."""
    cues: int = 4
    """For --at cue: how many other pairs to put before each pair's choice."""
    answers: tuple[str, str] | None = None
    """For --at answer: side a's answer and side b's, for all pairs. By default the columns answer_a and answer_b."""
    template: str = TEXT
    """For --at answer: the prompt, in which {text} marks the sentence's place."""

    def unused(self) -> set[str]:
        return {"protocol", "cues"} if self.at == "answer" else {"protocol"}


def prepare(settings: Settings) -> Experiment:
    check_positive(top=settings.top, cues=settings.cues)
    at_answers = settings.at == "answer"
    if not at_answers and (settings.answers or settings.template != TEXT):
        raise DialocError("--answers and --template need --at answer.")
    if settings.remote:
        raise DialocError("A circuit needs gradients, which --remote does not give.")
    checked_templates(settings.template)
    contrasts = inputs.contrasts_for(settings)
    answers = {"answers": [rival_answers(own, settings.answers) for own in contrasts]} if at_answers else {}

    def check(context: Context) -> None:
        from dialoc.causal.answers import answer_cases

        limits = context.source.max_positions, settings.max_tokens
        for contrast in contrasts if at_answers else ():
            answer_cases(contrast, settings.answers, settings.template, context.encoder(), *limits)

    def analyse(context: Context) -> None:
        from dialoc.circuits.circuit import write
        from dialoc.circuits.search import confirm, rank

        model = context.model()
        options = settings.pick("at", "component", "answers", "template", "cues", "seed", "max_tokens")
        rankings = [rank(model, contrast, **options) for contrast in contrasts]
        circuits = []
        for ranked in rankings:
            others = [other.circuit for other in rankings if other is not ranked]
            circuits.append(confirm(model, ranked, others, settings.top, settings.seed))
        write(context.run, circuits)

    return Experiment(settings, contrasts, analyse, check, answers)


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
