"""Translation between varieties, with the prompts of When Alignment Hurts, appendix A."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from dialoc.contrasts import Corpus
from dialoc.decoupling.progress import STATE_FILE
from dialoc.errors import DialocError
from dialoc.models.pairs import UNREADABLE, report_skipped

if TYPE_CHECKING:
    from dialoc.models.encoders import Encoder
    from dialoc.models.sources import ModelSource

Route = tuple[str, str]  # the source and the target variety
TRAINED_TO_CHAT = "trained_to_chat"  # in a checkpoint's tokenizer_config.json


def _says_chat(tokenizer: Any) -> bool:
    """By its name, or since dialoc trained it so. An older checkpoint has no mark, but its record beside it."""
    folder = Path(tokenizer.name_or_path)
    is_named = re.search(r"(\b|_)(instruct|chat|it)(\b|_)", folder.name, re.IGNORECASE)
    return bool(is_named or tokenizer.init_kwargs.get(TRAINED_TO_CHAT) or (folder.parent / STATE_FILE).exists())


@dataclass(frozen=True)
class Example:
    prompt: list[int]
    answer: list[int]
    source: range = range(0)  # where the sentence to translate stands in the prompt
    alone: tuple[Sequence[int], ...] = ()  # that sentence and its translation, each as a text of its own

    def span(self, name: str) -> range:
        """The positions of a value of --penalty-tokens, or of one of the two sentences."""
        start, end = len(self.prompt), len(self.prompt) + len(self.answer)
        penalised = {"all": range(end), "not-first": range(1, end), "target": range(start, end)}
        return (penalised | {"source": self.source, "translation": range(start, max(start + 1, end - 1))})[name]


@dataclass(frozen=True)
class Task:
    """Training, validation and test rows that share no sentence, and the directions to translate in."""

    train: Corpus
    validation: Corpus
    test: Corpus
    dominant: str
    pivot: str | None = None
    chat: bool | None = None  # whether a model that has a chat template is given it; None: unless it is a base model

    @classmethod
    def of(
        cls,
        corpus: Corpus,
        *,
        dominant: str | None = None,
        pivot: str | None = None,
        train_pairs: int | None = None,
        test_pairs: int | None = None,
        seed: int = 0,
        chat: bool | None = None,
    ) -> Self:
        """Translates between `dominant` and each other variety in both directions, or from `pivot` into each.

        Both default to those of the corpus's variety group. A tenth of the training pairs validates.
        A chat model is given its template, and a base model plain prompts even if it has one. `chat` overrules that.
        """
        group, codes = corpus.group, {corpus.variety(column).code for column in corpus.columns}
        pivot = pivot or (group.pivot if group and group.pivot in codes else None)
        pivot, dominant = pivot and corpus.column(pivot), corpus.column(dominant) if dominant else corpus.dominant
        if pivot and (pivot == dominant or len(corpus.columns) < 3):
            raise DialocError(f"The pivot {pivot} needs two other varieties beside it, the dominant one among them.")
        fitting, test = corpus.split(train=train_pairs, test=test_pairs, seed=seed)
        if len(fitting) < 5:
            raise DialocError(f"{corpus.name} is too small to split: it leaves {len(fitting)} pairs to train on.")
        train, validation = replace(fitting, held_out=(), documents=()).split(
            test=max(1, round(len(fitting) / 10)), seed=seed, most=None
        )
        return cls(train, validation, test, dominant, pivot, chat)

    @property
    def varieties(self) -> list[str]:
        """The group's own varieties, the dominant one first."""
        return [self.dominant, *(name for name in self.train.columns if name not in (self.dominant, self.pivot))]

    @property
    def routes(self) -> list[Route]:
        if self.pivot:
            return [(self.pivot, name) for name in self.varieties]
        return [route for name in self.varieties[1:] for route in ((self.dominant, name), (name, self.dominant))]

    def prompt(self, route: Route, text: str) -> str:
        source, target = (self.train.variety(name) for name in route)
        group = self.train.group
        if group and group.prompt == "rewrite":
            into = f"the dialect of {target.in_prompts}" if target.code in group.others else target.in_prompts
            request = f"Rewrite the following {source.in_prompts} sentence to {into}:"
        else:
            request = f"Translate the following sentence from {source.in_prompts} to {target.in_prompts}:"
        return f"{request}\n{source.in_prompts}: {text.strip()}\n{target.in_prompts}:"

    def for_model(self, tokenizer: Any, generation_config: Any) -> Self:
        """With `chat` settled. A base model's template ends a turn with a token that the model does not stop at."""
        from dialoc.models.encoders import ChatEncoder
        from dialoc.models.generation import end_tokens

        if self.chat is not None:
            return self
        turn_end = ChatEncoder(tokenizer).turn_end if tokenizer.chat_template and not _says_chat(tokenizer) else None
        return replace(self, chat=turn_end is None or turn_end in end_tokens(generation_config, tokenizer))

    def chats(self, tokenizer: Any) -> bool:
        return self.chat is not False and bool(tokenizer.chat_template)

    def encoder(self, tokenizer: Any) -> "Encoder":
        from dialoc.models.encoders import ChatEncoder, Encoder  # they import torch

        return ChatEncoder(tokenizer) if self.chats(tokenizer) else Encoder(tokenizer)

    def examples(self, rows: Corpus, tokenizer: Any, routes: Sequence[Route] | None = None) -> list[Example]:
        """Route by route. The answer ends as generation will: at a line break, or with a chat model's turn."""
        from dialoc.models.encoders import UNLIKE_TEXTS, ChatEncoder
        from dialoc.models.tokens import continuing

        encoder = self.encoder(tokenizer)
        found: list[Example] = []
        for route in routes or self.routes:
            prompts = [self.prompt(route, text) for text in rows.columns[route[0]]]
            answers = [text.strip() for text in rows.columns[route[1]]]
            if isinstance(encoder, ChatEncoder):
                answer_ids = list(map(encoder.reply_turn, prompts, answers))
            else:
                answer_ids = [continuing(tokenizer, f" {answer}\n")[0] for answer in answers]
            frames = encoder.whole([self.prompt(route, text) for text in UNLIKE_TEXTS])
            alone = [encoder.whole([text.strip() for text in rows.columns[variety]]) for variety in route]
            for prompt, answer, *both in zip(encoder.whole(prompts), answer_ids, *alone, strict=True):
                start = len(commonprefix([prompt, *frames]))
                after = len(commonprefix([ids[::-1] for ids in (prompt, *frames)]))
                found.append(Example(prompt, answer, range(start, len(prompt) - after), tuple(both)))
        return found

    def suited_to(self, source: "ModelSource", max_tokens: int) -> tuple[Self, dict[str, str]]:
        """`for_model`, and then `usable`."""
        tokenizer = source.tokenizer()
        settled = self.for_model(tokenizer, source.generation_config())
        return settled.usable(tokenizer, min(max_tokens, source.max_positions or max_tokens))

    def usable(self, tokenizer: Any, max_tokens: int) -> tuple[Self, dict[str, str]]:
        """Without the rows that are empty, broken over lines or too long in any direction; and their reasons."""
        parts, skipped, encoder = {}, dict[str, str](), self.encoder(tokenizer)
        for part in ("train", "validation", "test"):
            rows: Corpus = getattr(self, part)
            sizes = [len(example.prompt) + len(example.answer) for example in self.examples(rows, tokenizer)]
            reasons = {}
            for row, texts in enumerate(zip(*rows.columns.values(), strict=True)):
                if not all(text.strip() for text in texts):
                    reasons[rows.ids[row]] = "empty on a side"
                elif any("\n" in text.strip() for text in texts):
                    reasons[rows.ids[row]] = "with a line break"
                elif not encoder.can_read(*texts):
                    reasons[rows.ids[row]] = UNREADABLE
                elif max(sizes[row :: len(rows)]) > max_tokens:
                    reasons[rows.ids[row]] = f"over {max_tokens} tokens with the prompt"
            report_skipped(f"The {part} split of {rows.name}", reasons, len(rows) - len(reasons))
            parts[part] = rows.take([row for row, row_id in enumerate(rows.ids) if row_id not in reasons])
            skipped |= reasons
        return replace(self, **parts), skipped  # type: ignore[arg-type]
