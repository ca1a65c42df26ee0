"""How a text goes into a model: as it is, or as the user's turn of a chat."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from dialoc.contrasts.templates import Prompt, joined
from dialoc.contrasts.text import Span, separator
from dialoc.errors import DialocError
from dialoc.models import tokens
from dialoc.models.chat_template import Frame
from dialoc.models.layout import Batch, Tokens

UNLIKE_TEXTS = ("a", "The", "7")  # their tokens have only the template in common


class Encoder:
    """A text as it is. Its *own* tokens are all of them, a BOS included."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.opening: list[int] = []  # a template's tokens before the text...
        self.closing: list[int] = []  # ...and after it
        # What ends generation, beside the model's own EOS: tokens, or a text where a template has none.
        self.end_tokens = tokens.document_ends(tokenizer)
        self.end_text = ""

    def can_read(self, *texts: str) -> bool:
        return all(tokens.can_read(self.tokenizer, text) for text in texts)

    def check_readable(self, *texts: str) -> None:
        for text in texts:
            if not self.can_read(text):
                raise DialocError(f"This model's tokenizer lacks some of the characters in {text[:60]!r}.")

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

    def own_slots(self, batch: Batch) -> Bool[Tensor, "batch slot"]:
        """In a batch of one whole text a row, the slots that hold neither padding nor a chat template."""
        real, positions = batch.layout.real, batch.layout.positions
        spans = [self.own(ids[is_real].tolist()) for ids, is_real in zip(batch.ids, real, strict=True)]
        starts, stops = torch.tensor([(span.start, span.stop) for span in spans]).T
        return real & (positions >= starts[:, None]) & (positions < stops[:, None])

    def predicted(self, ids: Tokens) -> range:
        """The own positions that have a token before them."""
        of_text = self.own(ids)
        return range(max(of_text.start, 1), of_text.stop)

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


class ChatEncoder(Encoder):
    """A text as the user's turn. `whole` ends where the model's reply begins, or after the given start of it."""

    def __init__(self, tokenizer: Any, system: str | None = None, reply: str | None = None) -> None:
        super().__init__(tokenizer)
        self._frame = frame = Frame.of(tokenizer, system)
        self._before, self._trims, self._reply = frame.before, frame.trims, (reply or "").rstrip(" ")
        if self._reply.startswith(" "):  # it brings its own space
            self._after = frame.after.rstrip(" ") + self._reply
        else:
            self._after = (frame.after + self._reply).rstrip(" ")  # a space belongs to the token after it
        samples = self.whole(UNLIKE_TEXTS)
        self.opening = list(commonprefix(samples))
        self.closing = list(commonprefix([ids[::-1] for ids in samples]))[::-1]
        self.turn_end = self._first_mark(frame.to_next_message or frame.end)
        self.end_tokens |= set() if self.turn_end is None else {self.turn_end}
        self.end_text = frame.to_next_message if self.turn_end is None else ""

    def _first_mark(self, text: str) -> int | None:
        """The first token that was added to the vocabulary, and is not a mere run of spaces."""
        added = self.tokenizer.added_tokens_decoder
        ids, _ = tokens.bare(self.tokenizer, Prompt(text))
        return next((token for token in ids if token in added and added[token].content.strip()), None)

    def _message(self, text: str) -> str:
        """As letters alone, so that nothing in it can end the turn."""
        return text.strip() if self._trims else text[:]

    def _tokens(self, text: str, after: str, answer: str = "") -> tokens.Encoded:
        """With offsets into the text as it is shown, where the tokenizer gives them."""
        return tokens.bare(self.tokenizer, joined(Prompt(self._before), self._message(text), Prompt(after), answer))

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
        # The template's own space before a reply, if it has one; or that of running text after the reply's start.
        space = separator(self._reply, answer) if self._reply else self._frame.after[len(self._after) :]
        before, following = self.prompt(prompt), joined("" if answer[:1].isspace() else space, answer)
        both, _ = self._tokens(prompt, self._after, following)
        if both[: len(before)] != before:  # a token spans the join
            both = before + tokens.continuing(self.tokenizer, following)[0]
        return both, len(before)

    def reply_turn(self, prompt: str, reply: str) -> list[int]:
        """The tokens of a whole reply and its end, as they stand in the conversation."""
        ids, first = self.answered(prompt, joined(reply, Prompt(self._frame.end)))
        return ids[first:]
