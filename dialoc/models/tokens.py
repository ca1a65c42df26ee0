"""From text to token ids and back."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import regex

from dialoc.contrasts.templates import Prompt, joined, without_last_spaces
from dialoc.contrasts.text import Span, characters, separator
from dialoc.errors import DialocError

NO_OFFSETS = "This needs a tokenizer that gives offsets: one with a tokenizer.json."
Encoded = tuple[list[int], list[Span]]  # ids, and the characters that each covers, if the tokenizer says
_DOCUMENT_START, _DOCUMENT_ENDS = "<|begin_of_text|>", ("<|endoftext|>", "<|end_of_text|>")
_OF_A_TURN = re.compile(r"im_start|im_end|turn|eot|user|assistant|return|\|end\|", re.IGNORECASE)
_GOES_ON = regex.compile(r"[\p{L}\p{M}\p{N}\ufffd]")
_JOINS_NOTHING = "\ue000"  # a private character, with which no token begins or ends


@lru_cache(maxsize=4)
def special_tokens(tokenizer: Any) -> dict[str, int]:
    return {token.content: number for number, token in tokenizer.added_tokens_decoder.items() if token.special}


@lru_cache(maxsize=4)
def _special_names(tokenizer: Any) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(special_tokens(tokenizer), key=len, reverse=True))) or "(?!)")


def _tokenized(tokenizer: Any, text: str, *, as_letters: bool) -> Encoded:
    options = {"add_special_tokens": False, "return_offsets_mapping": tokenizer.is_fast, "verbose": False}
    encoded = tokenizer(text, split_special_tokens=as_letters, **options)
    return encoded["input_ids"], encoded.get("offset_mapping", [])


def _shifted(offsets: Sequence[Span], by: int) -> list[Span]:
    return [(max(start + by, 0), max(end + by, 0)) for start, end in offsets]


def bare(tokenizer: Any, text: str) -> Encoded:
    """Without what the tokenizer adds. A special token's name is that token only where a `Prompt` allows it."""
    if not isinstance(text, Prompt):
        return _tokenized(tokenizer, text, as_letters=True)
    found = [match.span() for match in _special_names(tokenizer).finditer(text)]
    named = list(filter(text.may_name, found))
    if not named or named == found:
        return _tokenized(tokenizer, text, as_letters=named != found)
    ids, offsets = bare(tokenizer, text[: named[0][0]])
    for (start, end), (following, _) in pairwise([*named, (len(text), len(text))]):
        between, spans = continuing(tokenizer, text[end:following])
        ids += [special_tokens(tokenizer)[text[start:end]], *between]
        offsets += [(start, end), *_shifted(spans, end)] * tokenizer.is_fast
    return ids, offsets


def continuing(tokenizer: Any, text: str) -> Encoded:
    """`bare`, as the text stands after other text. At a text's start, SentencePiece adds a space."""
    alone = bare(tokenizer, text)
    if continuation_text(tokenizer, alone[0]) == text:
        return alone
    lead, _ = bare(tokenizer, _JOINS_NOTHING)
    ids, offsets = bare(tokenizer, joined(_JOINS_NOTHING, text))
    is_apart = lead and ids[: len(lead)] == lead and len(ids) > len(lead)
    return (ids[len(lead) :], _shifted(offsets[len(lead) :], -1)) if is_apart else alone


def encode(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """With what the tokenizer puts before a text, such as BOS. An EOS would stand where the last token should."""
    leading = leading_tokens(tokenizer)
    return [leading + bare(tokenizer, text)[0] for text in texts]


def encode_with_offsets(tokenizer: Any, text: str) -> Encoded:
    """The ids of `encode`, and the characters that each covers."""
    if not tokenizer.is_fast:
        raise DialocError(NO_OFFSETS)
    leading, (ids, offsets) = leading_tokens(tokenizer), bare(tokenizer, text)
    return leading + ids, [(0, 0)] * len(leading) + offsets


def _letters(text: str) -> int:
    return sum(map(str.isalnum, unicodedata.normalize("NFKC", text)))


def can_read(tokenizer: Any, text: str) -> bool:
    """Whether the tokens hold all of the text. A tokenizer puts `<unk>` for a character that it lacks, or drops it."""
    ids, _ = _tokenized(tokenizer, text, as_letters=True)
    kept = tokenizer.decode(ids, skip_special_tokens=True)
    return tokenizer.unk_token_id not in ids and _letters(kept) >= _letters(text)


def token_labels(tokenizer: Any, text: str, ids: Sequence[int], offsets: Sequence[tuple[int, int]]) -> list[str]:
    """Each token as text. One that holds part of a character shows all of it, as in `时 (1/2)`."""
    offsets = [*offsets, *[(0, 0)] * (len(ids) - len(offsets))]
    whole = characters(text)
    touched = [[span for span in whole if span[0] < end and start < span[1]] for start, end in offsets]
    labels = []
    for number, token in enumerate(ids):
        sharing = {span: [other for other, theirs in enumerate(touched) if span in theirs] for span in touched[number]}
        parts = [tokens for span, tokens in sharing.items() if len(tokens) > 1 and not text[slice(*span)].isascii()]
        if parts:
            shown = text[touched[number][0][0] : touched[number][-1][1]]
            labels.append(f"{shown} ({parts[-1].index(number) + 1}/{len(parts[-1])})")
        else:
            labels.append(tokenizer.decode([token]))
    return labels


def token_pieces(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Each token's share of the decoded text. A character of several tokens goes to the last of them."""
    texts = tokenizer.batch_decode([list(ids[:end]) for end in range(1, len(ids) + 1)])
    ends = accumulate((len(text.rstrip("\ufffd")) for text in texts), max, initial=0)
    return [texts[-1][start:end] for start, end in pairwise(ends)]


def leading_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before every text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    return encoded["input_ids"][: encoded["special_tokens_mask"].index(0)]


def document_ends(tokenizer: Any) -> set[int]:
    return {token for name, token in special_tokens(tokenizer).items() if name in _DOCUMENT_ENDS}


@lru_cache(maxsize=4)
def word_enders(tokenizer: Any) -> list[int]:
    """The tokens that end a word by following it. A part of a character is taken for a letter."""
    lead = tokenizer("a", add_special_tokens=False)["input_ids"]
    before, *texts = tokenizer.batch_decode([lead, *([*lead, token] for token in range(len(tokenizer)))])
    return [token for token, text in enumerate(texts) if not _GOES_ON.match(text.removeprefix(before))]


def start_tokens(tokenizer: Any) -> list[int]:
    """What a text's first token is scored after: what the tokenizer puts there, or else what begins a document.

    A chat model's BOS and EOS may be the marks of a turn. A document's end comes last: SmolLM3, which has a token for
    the beginning too, takes three times the bits after it.
    """
    if leading := leading_tokens(tokenizer):
        return leading
    named = {tokenizer.bos_token: tokenizer.bos_token_id, tokenizer.eos_token: tokenizer.eos_token_id}
    special = special_tokens(tokenizer) | named
    bos, eos = (None if _OF_A_TURN.search(name or "") else name for name in (tokenizer.bos_token, tokenizer.eos_token))
    known = [name for name in (bos, _DOCUMENT_START, eos, *_DOCUMENT_ENDS, *named) if special.get(name) is not None]
    if not known:
        raise DialocError("This tokenizer has no BOS or end-of-text token, so a text's first token cannot be scored.")
    return [special[known[0]]]


def after_prompt(tokenizer: Any, prompt: str, text: str) -> tuple[list[int], int]:
    """The tokens of a prompt and a text as running text, after the start tokens; and where the text's begin."""
    start, following = start_tokens(tokenizer), joined(separator(prompt, text), text)
    before, both = (bare(tokenizer, part)[0] for part in (without_last_spaces(prompt), joined(prompt, following)))
    if both[: len(before)] != before:  # a token spans the join, and part of the prompt must not be scored
        before, _ = bare(tokenizer, prompt)
        both = before + continuing(tokenizer, following)[0]
    return start + both, len(start) + len(before)


def continuation_text(tokenizer: Any, ids: Sequence[int]) -> str:
    """Decoded after a letter, as some tokenizers drop a space at the start of a text.

    The prompt's own end would not do: its last token may be one byte of a character.
    """
    lead = tokenizer("a", add_special_tokens=False)["input_ids"]
    before, after = tokenizer.batch_decode([lead, [*lead, *ids]], skip_special_tokens=True)
    return after.removeprefix(before)
