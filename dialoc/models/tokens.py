"""From text to token ids and back."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from dialoc.contrasts.text import characters, separator
from dialoc.errors import DialocError

NO_OFFSETS = "This needs a tokenizer that gives offsets: one with a tokenizer.json."


def _own_length(added: Sequence[int]) -> int:
    """Up to the text's last token. What a tokenizer appends, such as EOS, would stand where that should."""
    own = [index for index, is_added in enumerate(added) if not is_added]
    return own[-1] + 1 if own else 0


def encode(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """With what the tokenizer puts before a text, such as BOS, and nothing after it."""
    if not len(texts):
        return []
    encoded = tokenizer(list(texts), return_special_tokens_mask=True, verbose=False)
    rows = zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True)
    return [ids[: _own_length(added) or len(leading_tokens(tokenizer))] for ids, added in rows]


def encode_with_offsets(tokenizer: Any, text: str) -> tuple[list[int], list[tuple[int, int]]]:
    """The ids of `encode`, and the characters that each covers."""
    encoded = tokenizer(text, return_offsets_mapping=True, return_special_tokens_mask=True, verbose=False)
    if "offset_mapping" not in encoded:
        raise DialocError(NO_OFFSETS)
    length = _own_length(encoded["special_tokens_mask"])
    return encoded["input_ids"][:length], encoded["offset_mapping"][:length]


def token_labels(tokenizer: Any, text: str, ids: Sequence[int], offsets: Sequence[tuple[int, int]]) -> list[str]:
    """Each token as text. One that holds part of a character shows all of it, as in `时 (1/2)`."""
    offsets = [*offsets, *[(0, 0)] * (len(ids) - len(offsets))]
    whole = characters(text)
    touched = [[own for own in whole if own[0] < end and start < own[1]] for start, end in offsets]
    labels = []
    for number, token in enumerate(ids):
        sharing = {own: [other for other, theirs in enumerate(touched) if own in theirs] for own in touched[number]}
        parts = [tokens for own, tokens in sharing.items() if len(tokens) > 1 and not text[slice(*own)].isascii()]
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


def start_tokens(tokenizer: Any) -> list[int]:
    """What a text's first token is scored after: what the tokenizer puts there, or else its BOS or end of text."""
    if leading := leading_tokens(tokenizer):
        return leading
    named = [tokenizer.bos_token_id, tokenizer.eos_token_id]
    known = [token for token in named if token is not None]
    if not known:
        raise DialocError("This tokenizer has no BOS or end-of-text token, so a text's first token cannot be scored.")
    return known[:1]


def after_prompt(tokenizer: Any, prompt: str, text: str) -> tuple[list[int], int]:
    """The tokens of a prompt and a text as running text, after the start tokens; and where the text's begin."""
    start, leading = start_tokens(tokenizer), len(leading_tokens(tokenizer))
    # A space belongs to the token after it.
    before, both = encode(tokenizer, [prompt.rstrip(" "), prompt + separator(prompt, text) + text])
    if both[: len(before)] != before:  # a token spans the join, and part of the prompt must not be scored
        before = encode(tokenizer, [prompt])[0]
        both = before + tokenizer(separator(prompt, text) + text, add_special_tokens=False)["input_ids"]
    return start + both[leading:], len(start) + len(before) - leading


def continuation_text(tokenizer: Any, ids: Sequence[int]) -> str:
    """Decoded after a letter, as some tokenizers drop a space at the start of a text.

    The prompt's own end would not do: its last token may be one byte of a character.
    """
    lead = tokenizer("a", add_special_tokens=False)["input_ids"]
    before, after = tokenizer.batch_decode([lead, [*lead, *ids]], skip_special_tokens=True)
    return after.removeprefix(before)
