"""`dialoc task`"""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from dialoc.contrasts import Contrast
from dialoc.contrasts.cells import field_inputs
from dialoc.contrasts.labels import best_readings
from dialoc.contrasts.questions import Question
from dialoc.contrasts.templates import TEXT
from dialoc.errors import DialocError
from dialoc.running import inputs
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.command import run_analysis
from dialoc.running.context import Context
from dialoc.running.grouping import GroupSettings
from dialoc.running.settings import Switch, Usable

log = logging.getLogger(__name__)
_QUESTION = ("template", "choices", "answer", "pattern", "max_new_tokens", "shots", "shots_in", "normalise_length")


@dataclass(frozen=True, kw_only=True)
class Settings(GroupSettings):
    """Asks the same questions in both varieties, and tests whether the model answers differently.

    With --choices and no --answer it is a matched-guise study: which choices does each variety make likelier?
    """

    by_content = GroupSettings.by_content | {"answer", "label_base"}

    contrast: tuple[str, ...] = ()
    """Files (JSONL, JSON, CSV, TSV, xlsx) or starter sets. A file's contrast is named by its stem."""
    limit: int | None = Usable(200)
    """Use only the first N pairs of each contrast. The default draws usable ones from the whole file."""
    answer: str | None = None
    """The column of right answers. If the sides have their own, the columns are ANSWER_a and ANSWER_b."""
    choices: tuple[str, ...] = ()
    """The answer is the one with the highest summed log-probability. Without these, it is generated."""
    template: tuple[str, ...] = (TEXT,)
    """One or more prompts, in which {text} marks the sentence's place. Here and in a choice, {NAME} is the pair's
    column NAME, or its side's NAME_a or NAME_b."""
    pattern: str | None = None
    """A regular expression that finds the answer in a generated reply: its first group, or else all of it. By default
    the reply's first line."""
    max_new_tokens: int = 64
    """The longest generated reply."""
    label_base: Literal[0, 1] | None = None
    """Labels are the choices' numbers, counted from this. By default the one reading that fits the file."""
    shots: int = 0
    """How many pairs to put before each prompt, with their answers. They are not tested."""
    shots_in: Literal["same", "a"] = "same"
    """Whether those are in the prompt's own variety, or always in side a."""
    normalise_length: Switch = False
    """Divide each choice's log-probability by its characters."""

    def unused(self) -> set[str]:
        return {"protocol", *["max_new_tokens"] * bool(self.choices), *["shots_in"] * (not self.shots)}


def _label_base(settings: Settings, name: str, taken: Contrast) -> Any:
    """The rows that were taken may leave open what the whole file settles."""
    if settings.label_base is not None or not (settings.answer and settings.choices):
        return settings.label_base
    readings = best_readings(taken, settings.answer, settings.choices)
    if len(readings) > 1:
        readings = best_readings(inputs.read_contrast(name), settings.answer, settings.choices)
    if len(readings) > 1 or readings == ["text"]:
        return None
    log.info("%s: the labels count the choices, so %s stands for %s.", taken.name, readings[0], settings.choices[0])
    return readings[0]


def prepare(settings: Settings) -> Experiment:
    if not settings.contrast:
        raise DialocError("A task needs --contrast: a file of questions, or of sentences to put into a --template.")
    question = Question.checked(**settings.pick(*_QUESTION, "label_base"))
    contrasts = inputs.contrasts_for(settings)
    bases = list(map(partial(_label_base, settings), settings.contrast, contrasts))
    asked = [(contrast, replace(question, label_base=base)) for contrast, base in zip(contrasts, bases, strict=True)]
    read = {"answers": [each.right_answers(contrast) for contrast, each in asked]} if settings.answer else {}
    read |= field_inputs(contrasts, question.wordings) | settings.group_inputs(contrasts)

    def check(context: Context) -> None:
        from dialoc.behaviour.prompts import prompts_for

        encoder = context.encoder()
        for contrast, each in asked:
            prompts_for(contrast, each, encoder, context.source.max_positions, settings.max_tokens, settings.seed)

    def analyse(context: Context) -> None:
        from dialoc import behaviour

        options, run = settings.pick(*_QUESTION, "by", "seed", "max_tokens"), context.run
        found = [
            behaviour.task(context.model(), contrast, label_base=each.label_base, **options) for contrast, each in asked
        ]
        run.record_results(found, "skipped")
        run.write_table("answers", *(each.to_frame() for each in found))
        run.write_results(found, "prompts", *["by_group"] * bool(settings.by))
        run.write_table("scores", *(each.summary() for each in found))

    return Experiment(settings, contrasts, analyse, check, read)


ANALYSIS = Analysis(
    name="task",
    purpose="ask the same questions in both varieties: does the model answer differently?",
    settings=Settings,
    prepare=prepare,
    view="dialoc.behaviour.task_view",
    method_version=3,
)
main = partial(run_analysis, ANALYSIS)

if __name__ == "__main__":
    main()
