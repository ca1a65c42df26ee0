"""The same questions in both varieties: does the model answer differently?"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd
from matplotlib.axes import Axes

from dialoc.behaviour import answering
from dialoc.behaviour.prompts import prompts_for
from dialoc.behaviour.task_claims import task_findings
from dialoc.behaviour.task_scores import accuracy_table, guise_table
from dialoc.behaviour.task_view import draw_task
from dialoc.contrasts.questions import Question
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.templates import TEXT
from dialoc.contrasts.varieties import side_names
from dialoc.models.hooked import HookedModel
from dialoc.models.pairs import MAX_TOKENS, report_skipped
from dialoc.results import Finding, Result


@dataclass(frozen=True)
class Answers(Result):
    """A side is `a`, `b`, or `typos`: side a with typing errors."""

    contrast: str
    names: tuple[str, str]  # of the two sides
    table: pd.DataFrame  # pair_id, side, template, choice, logprob, chosen
    prompts: pd.DataFrame  # pair_id, template, side, prompt, answer; where they apply, right, correct and reply
    skipped: dict[str, str]
    seed: int = 0

    def to_frame(self) -> pd.DataFrame:
        return self.table.assign(contrast=self.contrast)[["contrast", *self.table]]

    def summary(self) -> pd.DataFrame:
        """The accuracies and their tests; or with no right answers, each choice's log-ratio between the sides.

        The first rows are over all templates. If there are several, each one's own follow.
        """
        if "correct" in self.prompts:
            table = accuracy_table(self.prompts, self.seed)
        else:
            table = guise_table(self.prompts, self.table, self.seed)
        about = {"contrast": self.contrast, "name_a": self.names[0], "name_b": self.names[1]}
        sums = self.prompts.groupby("side")[["edits", "characters"]].sum()
        table["edit_rate"] = sums.loc["b", "edits"] / sums.loc["a", "characters"]
        return table.assign(**about)[[*about, *table]]

    def _draw(self, axes: Axes) -> None:
        draw_task(axes, self.summary())

    def _findings(self) -> Iterable[Finding]:
        return task_findings(self.summary())


def task(
    model: HookedModel,
    contrast: Pairs,
    *,
    answer: str | None = None,
    choices: Sequence[str] = (),
    template: str | Sequence[str] = TEXT,
    pattern: str | None = None,
    max_new_tokens: int = 64,
    seed: int = 0,
    max_tokens: int = MAX_TOKENS,
) -> Answers:
    """Asks every pair in both varieties, and as a control in side a with typing errors.

    Args:
        model: The model, with any active hooks, and inside `model.chat()` if it should be asked as a chat model.
        contrast: A `Contrast`, a list of pairs of strings, or a DataFrame.
        answer: The column of right answers. With `choices` and without this, it is a matched-guise study.
        choices: The answer is the one with the highest summed log-probability. Without any, it is generated.
        template: One or several, in which `{text}` marks the sentence's place.
        pattern: A regular expression whose first group, or else whole match, is a generated reply's answer. By
            default the reply's first line.
        max_new_tokens: The longest generated reply.
        seed: Seeds the typing errors and the tests.
        max_tokens: Longer pairs are skipped and counted.
    """
    contrast, question = as_contrast(contrast), Question.checked(template, choices, answer, pattern, max_new_tokens)
    prompts = prompts_for(contrast, question, model.encoder, model.max_positions, max_tokens, seed)
    report_skipped(contrast.name, prompts.skipped, len(contrast) - len(prompts.skipped))
    ask = answering.chosen if question.choices else answering.written
    asked, answers = ask(model, prompts, question, f"Asking {contrast.name}")
    names = side_names(contrast[0].lang_a, contrast[0].lang_b)
    return Answers(contrast.name, names, answers, asked, prompts.skipped, seed)
