"""Pairs as questions: how they are asked, and the answers in their other columns."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import regex

from dialoc.contrasts.cells import field_names, fields_of, no_column, plain, with_fields
from dialoc.contrasts.labels import BothAnswers, in_columns, labels_in, options_of, right_choices
from dialoc.contrasts.pairs import Contrast
from dialoc.contrasts.templates import checked_templates, fields_in
from dialoc.errors import DialocError, check_choice, check_positive

log = logging.getLogger(__name__)
_FIRST_LINE = r"\S.*"


def checked_choices(choices: Sequence[str]) -> list[str]:
    """As they were typed, since a leading space or line break is part of what is scored."""
    if isinstance(choices, str) or len(choices) < 2:
        raise DialocError(f"It takes at least two choices or answers, not {choices!r}.")
    texts = [plain(choice) for choice in choices]
    for number, text in enumerate(texts):
        if not text:
            raise DialocError("A choice or answer cannot be empty.")
        if text in texts[:number]:
            raise DialocError(f"The answer {text!r} stands twice. Answers must differ.")
    return [choice if isinstance(choice, str) else text for choice, text in zip(choices, texts, strict=True)]


def rival_answers(contrast: Contrast, answers: Sequence[str] | None) -> BothAnswers:
    """The two answers to set against each other: those given, or each pair's `answer_a` and `answer_b`."""
    if answers is not None:
        if len(both := checked_choices(answers)) != 2:
            raise DialocError(f"Patching takes two answers, side a's and side b's, and not {len(both)}.")
        return {pair.id: (both[0], both[1]) for pair in contrast}
    found = in_columns(contrast, "answer_a", "answer_b")
    if not found:
        raise no_column(
            contrast, "answers in the columns answer_a and answer_b", " Add those, or give --answers A B for all."
        )
    for pair in contrast:
        if pair.id in found and not pair.defect and len(set(found[pair.id])) == 1:
            raise DialocError(f"In {contrast.name}, pair {pair.id} has {found[pair.id][0]!r} as both of its answers.")
    return found


@dataclass(frozen=True)
class Question:
    """How every pair is asked, and how the answer is read."""

    templates: list[str]
    choices: list[str]  # none: the answer is generated
    pattern: regex.Pattern[str]
    answer: str | None = None  # the column of right answers
    max_new_tokens: int = 1
    label_base: Literal[0, 1] | None = None
    shots: int = 0
    shots_in: Literal["same", "a"] = "same"
    normalise_length: bool = False

    def __post_init__(self) -> None:
        check_positive(max_new_tokens=self.max_new_tokens)
        check_choice("variety of the shots", self.shots_in, ("same", "a"))
        if not (self.choices or self.answer):
            raise DialocError("A task needs --answer, the column of right answers, or --choices, or both.")
        if self.label_base not in (None, 0, 1) or self.shots < 0:
            raise DialocError("--label-base is 0 or 1, and --shots is 0 or more.")
        if (self.label_base is not None or self.normalise_length) and not (self.choices and self.answer):
            raise DialocError("--label-base and --normalise-length need both --answer and --choices.")
        if self.shots and not self.answer:
            raise DialocError("--shots shows right answers, so it needs --answer.")

    @classmethod
    def checked(
        cls, template: str | Sequence[str], choices: Sequence[str], pattern: str | None, **others: Any
    ) -> "Question":
        if len(choices) and pattern is not None:
            raise DialocError("--pattern reads a generated answer, and with --choices nothing is generated.")
        try:
            compiled = regex.compile(pattern or _FIRST_LINE)
        except regex.error as error:
            raise DialocError(f"The pattern {pattern!r} is not a regular expression: {error}.") from None
        listed = checked_choices(choices) if len(choices) else []
        return cls(checked_templates(template), listed, pattern=compiled, **others)

    @property
    def wordings(self) -> list[str]:
        return [*self.templates, *self.choices]

    def check_fields(self, contrast: Contrast) -> None:
        """Other braces stay text. But a choice that is nothing else is surely a mistyped column."""
        known = {"text", *field_names(contrast, self.wordings)}
        for choice in self.choices:
            if [choice.strip()] == [f"{{{name}}}" for name in fields_in(choice) if name not in known]:
                raise no_column(contrast, f"column for the choice {choice}", " A backslash before it keeps it as text.")
        by_side = ((fields_of(pair, side) for side in "ab") for pair in with_fields(contrast, self.choices))
        if not self.answer and any(options_of(self.choices, a) != options_of(self.choices, b) for a, b in by_side):
            raise DialocError("Without --answer, both sides need the same choices, or unlike texts would be compared.")
        for name in dict.fromkeys(name for wording in self.wordings for name in fields_in(wording)):
            if name not in known and name.isidentifier() and len(name) > 1:
                log.warning("%s has no column %s, so {%s} stays text.", contrast.name, name, name)

    def right_answers(self, contrast: Contrast) -> BothAnswers | None:
        """With choices, each is one of them as it was typed."""
        if not self.answer:
            return None
        if self.choices:
            return right_choices(contrast, self.answer, self.choices, self.label_base)
        return labels_in(contrast, self.answer)
