"""How a text goes into a model: as it is, or as the user's turn of a chat."""

from collections.abc import Sequence
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from dialoc.contrasts.text import Span, separator
from dialoc.errors import DialocError, first_line
from dialoc.models import tokens
from dialoc.models.layout import Tokens

_TODAY = date(2026, 1, 1)  # for templates that state the date: with the real one, results would change by the day
_MARK, _REPLY_MARK = "dialoc0marks0the0turn", "dialoc0marks0the0reply"
UNLIKE_TEXTS = ("a", "The", "7")  # their tokens have only the template in common


class Encoder:
    """A text as it is. Its *own* tokens are all of them, a BOS included."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.opening: list[int] = []  # a template's tokens before the text...
        self.closing: list[int] = []  # ...and after it

    def whole(self, texts: Sequence[str]) -> list[list[int]]:
        """Up to the token whose prediction is read."""
        return tokens.encode(self.tokenizer, texts)

    def unfinished(self, texts: Sequence[str]) -> list[list[int]]:
        """Up to the text's last token, so that what follows would go on with it."""
        return self.whole(texts)

    def own(self, ids: Tokens) -> range:
        """The positions in `whole` that are no template's."""
        start = len(commonprefix([list(ids), self.opening]))
        after = len(commonprefix([list(ids[start:])[::-1], self.closing[::-1]]))
        return range(start, max(len(ids) - after, min(start + 1, len(ids))))

    def predicted(self, ids: Tokens) -> range:
        """The own positions that have a token before them."""
        own = self.own(ids)
        return range(max(own.start, 1), own.stop)

    def with_offsets(self, text: str) -> tuple[list[int], list[Span]]:
        """The ids of `unfinished`, and the characters of the text that each covers."""
        return tokens.encode_with_offsets(self.tokenizer, text)

    def labels(self, text: str) -> list[str]:
        """Each token of `whole` as text."""
        ids = self.whole([text])[0]
        offsets = self.with_offsets(text)[1] if self.tokenizer.is_fast else []  # others give none
        return tokens.token_labels(self.tokenizer, text, ids, offsets)

    def shown(self, text: str) -> str:
        """What the model reads, as text."""
        return text

    def scored(self, text: str) -> tuple[list[int], int]:
        """The tokens that give a text its probability, and where its first one stands."""
        return tokens.after_prompt(self.tokenizer, "", text)

    def prompt(self, text: str) -> list[int]:
        """What an answer follows."""
        return self.scored(text)[0]

    def answered(self, prompt: str, answer: str) -> tuple[list[int], int]:
        """The tokens of a prompt and its answer, and where the answer's begin."""
        return tokens.after_prompt(self.tokenizer, prompt, answer)


def _undated(tokenizer: Any) -> str:
    """The chat template, with a `strftime_now` of its own that always gives the same day."""
    fields = "".join(f" | replace('%{code}', '{_TODAY.strftime(f'%{code}')}')" for code in "aAbBdHImMpSyY")
    return (
        "{% macro strftime_now(form) %}{{ form" + fields + " }}{% endmacro %}{{ '' }}" + tokenizer.get_chat_template()
    )


def _rendered(tokenizer: Any, message: str, system: str | None, reply: str | None = None) -> str:
    turns = [{"role": "system", "content": system}] if system else []
    turns.append({"role": "user", "content": message})
    turns += [{"role": "assistant", "content": reply}] if reply else []
    options = {"add_generation_prompt": not reply, "enable_thinking": False, "chat_template": _undated(tokenizer)}
    try:
        return tokenizer.apply_chat_template(turns, tokenize=False, **options)
    except TemplateError as error:
        raise DialocError(f"This model's chat template refuses the conversation: {first_line(error)}") from error


class ChatEncoder(Encoder):
    """A text as the user's turn. `whole` ends where the model's reply begins, or after the given start of it."""

    def __init__(self, tokenizer: Any, system: str | None = None, reply: str | None = None) -> None:
        super().__init__(tokenizer)
        if not tokenizer.chat_template:
            raise DialocError(
                f"{tokenizer.name_or_path or 'This model'} has no chat template. "
                "Leave out --chat, or choose an instruction-tuned model."
            )
        conversation = _rendered(tokenizer, _MARK, system)
        if conversation.count(_MARK) != 1:
            raise DialocError("This model's chat template does not hold the user's message once and as it is.")
        if system and conversation == _rendered(tokenizer, _MARK, None) and system not in conversation:
            raise DialocError("This model's chat template ignores a system prompt. Leave out --system.")
        self._system = system
        self._before, _, after = conversation.partition(_MARK)
        self._after = after + (reply or "").rstrip(" ")  # a space belongs to the token after it
        self._trims = _rendered(tokenizer, f" {_MARK} ", system) == conversation
        self._special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        samples = self.whole(UNLIKE_TEXTS)
        self.opening = list(commonprefix(samples))
        self.closing = list(commonprefix([ids[::-1] for ids in samples]))[::-1]

    def _message(self, text: str) -> str:
        return text.strip() if self._trims else text

    def _tokens(self, text: str, after: str) -> tuple[list[int], list[Span]]:
        """With offsets into the text as it is shown, where the tokenizer gives them."""
        message = self._message(text)
        parts = [(self._before + message + after, False)]
        if any(special in message for special in self._special):  # it must not end the turn
            parts = [(self._before, False), (message, True), (after, False)]
        options = {"add_special_tokens": False, "return_offsets_mapping": self.tokenizer.is_fast, "verbose": False}
        ids, offsets, passed = [], [], 0
        for part, as_plain_text in parts:
            encoded = self.tokenizer(part, split_special_tokens=as_plain_text, **options)
            ids += encoded["input_ids"]
            offsets += [(passed + start, passed + end) for start, end in encoded.get("offset_mapping", [])]
            passed += len(part)
        return ids, offsets

    def whole(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._tokens(text, self._after)[0] for text in texts]

    def unfinished(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._tokens(text, "")[0] for text in texts]

    def with_offsets(self, text: str) -> tuple[list[int], list[Span]]:
        ids, offsets = self._tokens(text, "")
        if len(offsets) != len(ids):
            raise DialocError(tokens.NO_OFFSETS)
        trimmed = len(text) - len(text.lstrip()) if self._trims else 0
        shift = trimmed - len(self._before)
        return ids, [
            (0, 0) if end <= len(self._before) else (max(start + shift, 0), end + shift) for start, end in offsets
        ]

    def shown(self, text: str) -> str:
        return self._before + self._message(text) + self._after

    def scored(self, text: str) -> tuple[list[int], int]:
        (ids,) = self.unfinished([text])
        return ids, max(self.own(ids).start, 1)

    def prompt(self, text: str) -> list[int]:
        return self.whole([text])[0]

    def answered(self, prompt: str, answer: str) -> tuple[list[int], int]:
        before, joined = self.prompt(prompt), separator(self._after, answer) + answer
        both, _ = self._tokens(prompt, self._after + joined)
        if both[: len(before)] != before:  # a token spans the join
            both = before + self.tokenizer(joined, add_special_tokens=False)["input_ids"]
        return both, len(before)

    @cached_property
    def _around_reply(self) -> tuple[str, str]:
        """What the template puts between the prompt and a reply, and what ends the reply's turn."""
        conversation = _rendered(self.tokenizer, _MARK, self._system, _REPLY_MARK)
        between, _, end = conversation.partition(_MARK)[2].partition(_REPLY_MARK)
        lead = between[len(self._after) :] if between.startswith(self._after) else ""
        return lead, end.rstrip() or self.tokenizer.eos_token

    def reply_turn(self, prompt: str, reply: str) -> list[int]:
        """The tokens of a whole reply, as they stand in the conversation. Alone, some tokenizers would add a space."""
        lead, end = self._around_reply
        before, (both, _) = self.prompt(prompt), self._tokens(prompt, self._after + lead + reply + end)
        if both[: len(before)] == before:
            return both[len(before) :]
        return self.tokenizer(lead + reply + end, add_special_tokens=False)["input_ids"]  # a token spans the join
