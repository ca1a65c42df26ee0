"""The same questions in both varieties: does the model answer differently?"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import pandas as pd
from matplotlib.axes import Axes

from dialoc.behaviour import answering
from dialoc.behaviour.group_claims import group_findings
from dialoc.behaviour.group_view import draw_forest
from dialoc.behaviour.groups import by_group, mean_of, no_groups
from dialoc.behaviour.prompts import prompts_for
from dialoc.behaviour.task_claims import strongest_choice, task_findings
from dialoc.behaviour.task_scores import accuracy_table, beside_mean, guise_table, log_ratios, pair_scores
from dialoc.behaviour.task_view import draw_task
from dialoc.contrasts.cells import groups_of
from dialoc.contrasts.questions import Question
from dialoc.contrasts.reading import Pairs, as_contrast
from dialoc.contrasts.templates import TEXT
from dialoc.contrasts.varieties import side_names
from dialoc.models.hooked import HookedModel
from dialoc.models.pairs import MAX_TOKENS, report_skipped
from dialoc.results import Finding, Result
from dialoc.results.frames import labelled


@dataclass(frozen=True)
class Answers(Result):
    """A side is `a`, `b`, or `typos`: side a with typing errors."""

    contrast: str
    names: tuple[str, str]  # of the two sides
    table: pd.DataFrame  # pair_id, side, template, choice, logprob, chosen
    prompts: pd.DataFrame  # pair_id, template, side, prompt, answer; where they apply, right, correct and reply
    skipped: dict[str, str]
    seed: int = 0
    by_group: pd.DataFrame = field(default_factory=no_groups)  # group, value, low, high

    def summary(self) -> pd.DataFrame:
        """The accuracies and their tests; or with no right answers, each choice's log-ratio between the sides.

        The first rows are over all templates. If there are several, each one's own follow.
        """
        if "correct" in self.prompts:
            table = accuracy_table(self.prompts, self.seed)
        else:
            table = guise_table(self.prompts, self.table, self.seed)
        sums = self.prompts.groupby("side")[["edits", "characters"]].sum()
        table["edit_rate"] = sums.loc["b", "edits"] / sums.loc["a", "characters"]
        return labelled(table, contrast=self.contrast, name_a=self.names[0], name_b=self.names[1])

    def _draw(self, axes: Axes) -> None:
        if len(self.by_group):
            draw_forest(axes, self.by_group)
        else:
            draw_task(axes, self.summary())

    def _findings(self) -> Iterable[Finding]:
        yield from task_findings(self.summary())
        yield from group_findings(self.by_contrast("by_group"))


def _by_group(found: Answers, by: str, groups: Mapping[str, str]) -> pd.DataFrame:
    if "correct" in found.prompts:
        scores = pair_scores(found.prompts)
        measure, changes = "accuracy", [scores[side] - scores["a"] for side in ("b", "typos")]
    else:
        choice = strongest_choice(found.summary()).choice
        measure, changes = "guise", [beside_mean(log_ratios(found.table, side))[choice] for side in ("b", "typos")]
    rows = pd.DataFrame({"above": changes[0], "typos": changes[1], "below": 1}).dropna(subset="above")
    rows = rows.assign(unit=found.prompts.groupby("pair_id")["unit"].first(), group=pd.Series(groups))
    return by_group(rows, by, measure, (mean_of("above"), mean_of("typos")), found.seed)


def task(
    model: HookedModel,
    contrast: Pairs,
    *,
    answer: str | None = None,
    choices: Sequence[str] = (),
    template: str | Sequence[str] = TEXT,
    pattern: str | None = None,
    max_new_tokens: int = 64,
    label_base: Literal[0, 1] | None = None,
    shots: int = 0,
    shots_in: Literal["same", "a"] = "same",
    normalise_length: bool = False,
    by: str | None = None,
    seed: int = 0,
    max_tokens: int = MAX_TOKENS,
) -> Answers:
    """Asks every pair in both varieties, and as a control in side a with typing errors.

    Args:
        model: The model, with any active hooks, and inside `model.chat()` if it should be asked as a chat model.
        contrast: A `Contrast`, a list of pairs of strings, or a DataFrame.
        answer: The column of right answers. With `choices` and without this, it is a matched-guise study.
        choices: The answer is the one with the highest summed log-probability. Without any, it is generated.
        template: One or several, in which `{text}` marks the sentence's place. Here and in a choice, `{NAME}` is the
            pair's column NAME, or its side's NAME_a or NAME_b.
        pattern: A regular expression whose first group, or else whole match, is a generated reply's answer. By
            default the reply's first line.
        max_new_tokens: The longest generated reply.
        label_base: Labels are the choices' numbers, counted from this. By default the one reading that fits them all.
        shots: How many pairs to put before each prompt, with their answers. They are not tested.
        shots_in: Whether those are in the "same" variety as the prompt, or always in side "a".
        normalise_length: Divides each choice's log-probability by its characters.
        by: A column that puts each pair in a group. Each group then has its own difference between the sides.
        seed: Seeds the shots, the typing errors and the tests.
        max_tokens: Longer pairs are skipped and counted.
    """
    options: dict[str, Any] = {"answer": answer, "max_new_tokens": max_new_tokens, "label_base": label_base}
    options |= {"shots": shots, "shots_in": shots_in, "normalise_length": normalise_length}
    contrast, question = as_contrast(contrast), Question.checked(template, choices, pattern, **options)
    groups = groups_of(contrast, by) if by else {}
    prompts = prompts_for(contrast, question, model.encoder, model.max_positions, max_tokens, seed)
    report_skipped(contrast.name, prompts.skipped, len(contrast) - len(prompts.skipped))
    ask = answering.chosen if question.choices else answering.written
    asked, answers = ask(model, prompts, question, f"Asking {contrast.name}")
    names = side_names(contrast[0].lang_a, contrast[0].lang_b)
    found = Answers(contrast.name, names, answers, asked, prompts.skipped, seed)
    return replace(found, by_group=_by_group(found, by, groups)) if by else found
