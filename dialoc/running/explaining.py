"""What `patching`, `circuit` and `route` share: the cases that they explain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from dialoc.contrasts import Contrast
from dialoc.contrasts.cells import field_inputs
from dialoc.contrasts.questions import rival_answers
from dialoc.contrasts.templates import TEXT, checked_templates
from dialoc.errors import DialocError, check_positive
from dialoc.running.analysis import Experiment
from dialoc.running.context import Context
from dialoc.running.inputs import contrasts_for
from dialoc.running.settings import ContrastSettings, Usable


@dataclass(frozen=True, kw_only=True)
class CaseSettings(ContrastSettings):
    by_content = ContrastSettings.by_content | {"answers"}

    limit: int | None = Usable(200)
    """Use only the first N pairs of each contrast. The default draws usable ones from the whole file."""
    at: Literal["cue", "answer"] = "cue"
    """A choice between two forms after another pair's sentence, or your own answers to each sentence."""
    cues: int = 4
    """For --at cue: how many other pairs to put before each pair's choice."""
    per_half: int | None = None
    """The most pairs to take in each of the two halves. The test of the cue still has them all."""
    answers: tuple[str, str] | None = None
    """For --at answer: side a's answer and side b's, for all pairs. By default the columns answer_a and answer_b."""
    template: str = TEXT
    """For --at answer: the prompt, in which {text} marks the sentence's place."""

    def unused(self) -> set[str]:
        return {"protocol", "cues"} if self.at == "answer" else {"protocol"}

    @property
    def of_cases(self) -> dict[str, Any]:
        return self.pick("at", "answers", "template", "cues", "per_half", "seed", "max_tokens")


def on_answers(settings: Any, contrasts: Sequence[Contrast], analyse: Callable[[Context], None]) -> Experiment:
    """`settings` has `answers` and `template`."""
    template = settings.template or TEXT
    answers = [rival_answers(contrast, settings.answers) for contrast in contrasts]

    def check(context: Context) -> None:
        from dialoc.causal.answers import answer_cases

        limits = context.source.max_positions, settings.max_tokens
        for contrast in contrasts:
            answer_cases(contrast, settings.answers, template, context.encoder(), *limits)

    return Experiment(settings, contrasts, analyse, check, {"answers": answers} | field_inputs(contrasts, [template]))


def on_cases(settings: CaseSettings, analyse: Callable[[Sequence[Contrast], Context], None]) -> Experiment:
    check_positive(cues=settings.cues, per_half=settings.per_half)
    at_answers = settings.at == "answer"
    if not at_answers and (settings.answers or settings.template != TEXT):
        raise DialocError("--answers and --template need --at answer.")
    if settings.remote:
        raise DialocError("A circuit needs gradients, which --remote does not give.")
    checked_templates(settings.template)
    contrasts = contrasts_for(settings)
    return (on_answers if at_answers else Experiment)(settings, contrasts, partial(analyse, contrasts))
