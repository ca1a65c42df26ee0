"""`dialoc task`"""

from dataclasses import dataclass
from functools import partial

from dialoc.contrasts.questions import Question, right_answers
from dialoc.contrasts.templates import TEXT
from dialoc.errors import DialocError
from dialoc.running import inputs
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.command import run_analysis
from dialoc.running.context import Context
from dialoc.running.settings import ContrastSettings, Usable

_QUESTION = ("template", "choices", "answer", "pattern", "max_new_tokens")


@dataclass(frozen=True, kw_only=True)
class Settings(ContrastSettings):
    """Asks the same questions in both varieties, and tests whether the model answers differently.

    With --choices and no --answer it is a matched-guise study: which choices does each variety make likelier?
    """

    by_content = ContrastSettings.by_content | {"answer"}

    contrast: tuple[str, ...] = ()
    """Files (JSONL, JSON, CSV, TSV, xlsx) or starter sets. A file's contrast is named by its stem."""
    limit: int | None = Usable(200)
    """Use only the first N pairs of each contrast. The default draws usable ones from the whole file."""
    answer: str | None = None
    """The column of right answers. If the sides have their own, the columns are ANSWER_a and ANSWER_b."""
    choices: tuple[str, ...] = ()
    """The answer is the one with the highest summed log-probability. Without these, it is generated."""
    template: tuple[str, ...] = (TEXT,)
    """One or more prompts, in which {text} marks the sentence's place."""
    pattern: str | None = None
    """A regular expression that finds the answer in a generated reply: its first group, or else all of it. By default
    the reply's first line."""
    max_new_tokens: int = 64
    """The longest generated reply."""

    def unused(self) -> set[str]:
        return {"protocol", "max_new_tokens"} if self.choices else {"protocol"}


def prepare(settings: Settings) -> Experiment:
    if not settings.contrast:
        raise DialocError("A task needs --contrast: a file of questions, or of sentences to put into a --template.")
    question = Question.checked(**settings.pick(*_QUESTION))
    contrasts = inputs.contrasts_for(settings)
    answers = [right_answers(own, settings.answer, question.choices) for own in contrasts] if settings.answer else []

    def check(context: Context) -> None:
        from dialoc.behaviour.prompts import prompts_for

        encoder = context.encoder()
        for contrast in contrasts:
            prompts_for(contrast, question, encoder, context.source.max_positions, settings.max_tokens, settings.seed)

    def analyse(context: Context) -> None:
        from dialoc import behaviour

        options, run = settings.pick(*_QUESTION, "seed", "max_tokens"), context.run
        found = {contrast.name: behaviour.task(context.model(), contrast, **options) for contrast in contrasts}
        run.record["skipped"] = {name: own.skipped for name, own in found.items()}
        run.write_table("answers", *(own.to_frame() for own in found.values()))
        run.write_labelled("prompts", "contrast", {name: own.prompts for name, own in found.items()})
        run.write_table("scores", *(own.summary() for own in found.values()))

    return Experiment(settings, contrasts, analyse, check, {"answers": answers} if answers else {})


ANALYSIS = Analysis(
    name="task",
    purpose="ask the same questions in both varieties: does the model answer differently?",
    settings=Settings,
    prepare=prepare,
    view="dialoc.behaviour.task_view",
    method_version=2,
)
main = partial(run_analysis, ANALYSIS)

if __name__ == "__main__":
    main()
