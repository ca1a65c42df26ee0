"""Same-language paraphrases from a chat model: the control for surface variation (D3)."""

import logging
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Protocol

import py3langid

from dialoc.contrasts.pairs import Contrast, Pair
from dialoc.contrasts.provenance import extended
from dialoc.contrasts.sources import network
from dialoc.contrasts.sources.journal import answered
from dialoc.contrasts.sources.sentences import Sentences, as_sentences
from dialoc.contrasts.text import words
from dialoc.contrasts.varieties import variety
from dialoc.errors import DialocError

log = logging.getLogger(__name__)

Reply = tuple[str, bool]  # the text, and whether the model ended it by itself
PROMPT = (
    "Rewrite this {language} sentence in other words. Keep its meaning, and write in {language}. "
    "Answer with the new sentence alone.\n\n{sentence}"
)
_REFUSAL = re.compile(
    r"\b(as an ai|language model|i(?:['’]m| am) (?:sorry|unable|not able)|i (?:can(?:not|['’]t)|won['’]t|apologi[sz]e)"
    r"|(?:jeg|eg) kan (?:dessverre )?(?:ikke|ikkje) (?:hjelpe|omskrive|skrive om)|språkmodell"
    r"|ich kann (?:\w+ ){0,3}nicht helfen|não posso ajudar|لا (?:أستطيع|يمكنني))\b"
    r"|^(?:sorry|beklager|orsak|es tut mir leid|desculpe|lamento|maaf|عذر)",
    re.IGNORECASE,
)
_PREAMBLE = re.compile(r"^(?:sure|certainly|of course|okay|here(?:['’]s| is)|her er|selvfølgelig|claro)\b", re.I)
_LANGUAGE_MARGIN = 10.0  # nats by which another language must be likelier


class Paraphraser(Protocol):
    """A chat model. `identity` is recorded with the contrast, so it must hold no secret."""

    @property
    def identity(self) -> Mapping[str, Any]: ...

    @property
    def batch_size(self) -> int: ...

    def __call__(self, prompts: Sequence[str], seed: int) -> list[Reply]: ...


@dataclass(frozen=True)
class ChatEndpoint:
    """An OpenAI-compatible server. `url` is what comes before `/chat/completions`."""

    url: str
    model: str
    key_variable: str = "OPENAI_API_KEY"
    temperature: float = 0.7
    max_new_tokens: int = 256
    timeout: float = network.TIMEOUT_SECONDS
    batch_size = 1  # each answer is kept as soon as it is paid for

    @property
    def identity(self) -> Mapping[str, Any]:
        sampling = {"temperature": self.temperature, "max_new_tokens": self.max_new_tokens}
        return {"server": network.public(self.url), "model": self.model, **sampling}

    def __call__(self, prompts: Sequence[str], seed: int) -> list[Reply]:
        return [self._ask(prompt, seed) for prompt in prompts]

    def _ask(self, prompt: str, seed: int) -> Reply:
        key = os.environ.get(self.key_variable, "").strip()
        body = {"model": self.model, "messages": [{"role": "user", "content": prompt}], "seed": seed}
        response = network.request(
            "POST",
            self.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions",
            json=body | {"temperature": self.temperature, "max_tokens": self.max_new_tokens},
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=self.timeout,
        )
        if response.status_code in (401, 403):
            raise DialocError(
                f"{network.public(self.url)} refused the request ({response.status_code}). "
                f"Put a valid key in the environment variable {self.key_variable}."
            )
        text = network.answer(response, "choices", 0, "message", "content", secret=key)
        if not isinstance(text, str | None):
            raise DialocError(f"{network.public(self.url)} gave a reply that is not text.")
        return text or "", network.answer(response, "choices", 0).get("finish_reason") != "length"


def _in_another_language(source: str, reply: str) -> bool:
    """Whether the reply is clearly likelier in a language that the source is clearly not in."""
    of_source, of_reply = dict(py3langid.rank(source)), dict(py3langid.rank(reply))
    own, other = (max(scores, key=scores.__getitem__) for scores in (of_source, of_reply))
    return min(of_reply[other] - of_reply[own], of_source[own] - of_source[other]) > _LANGUAGE_MARGIN


def _unwrapped(source: str, reply: str) -> str:
    wrapped = re.fullmatch(r'["“«]([^"“”«»]+)["”»]', reply.strip())
    return wrapped[1].strip() if wrapped and source[0] not in '"“«' else reply.strip()


def rejection(source: str, reply: str, finished: bool) -> str | None:
    """Why a reply is no paraphrase of `source`."""
    if not finished:
        return "cut off"
    if not reply or (_REFUSAL.search(reply) and not _REFUSAL.search(source)):
        return "refusal"
    introduced = reply.count(": ") > source.count(": ") or (_PREAMBLE.match(reply) and not _PREAMBLE.match(source))
    if introduced or "\n" in reply:
        return "preamble"
    if f" {' '.join(words(source))} " in f" {' '.join(words(reply))} ":
        return "copy"
    if _in_another_language(source, reply):
        return "another language"
    if source.endswith((".", "!", "?", "؟", "。")) and (reply[-1].isalnum() or reply.endswith((",", "...", "…"))):
        return "cut off"
    return None if 0.4 <= len(reply) / len(source) <= 2.5 else "far longer or shorter"


def build_paraphrases(
    sentences: Sentences | Sequence[str], paraphraser: Paraphraser, *, language: str, seed: int = 0
) -> Contrast:
    """Pairs each sentence with a paraphrase. Rejected replies are counted by reason in the provenance.

    Args:
        sentences: From `read_sentences` or `wikipedia_sentences`, or a list of strings.
        paraphraser: A `ChatEndpoint` or a `dialoc.models.LocalChat`.
        language: The sentences' language: a code that dialoc knows, or a name for the prompt.
        seed: Seeds the sampling.
    """
    sentences, named = as_sentences(sentences), variety(language)
    prompts = [PROMPT.format(language=named.name, sentence=text) for text in sentences.texts]
    size = paraphraser.batch_size
    batches = [prompts[start : start + size] for start in range(0, len(prompts), size)]
    replies = answered("Paraphrasing", [paraphraser.identity, seed], batches, lambda some: paraphraser(some, seed))
    pairs = []
    rejected: Counter[str] = Counter()
    for number, (text, (raw, finished)) in enumerate(zip(sentences.texts, replies, strict=True)):
        reply = _unwrapped(text, raw)
        if reason := rejection(text, reply, finished):
            rejected[reason] += 1
        else:
            pairs.append(Pair(text, reply, str(number), named.code, named.code, "model-written paraphrase"))
    reasons = ", ".join(f"{reason}: {count}" for reason, count in rejected.most_common())
    if not pairs:
        raise DialocError(f"All {len(replies)} replies were rejected ({reasons}). Try a stronger model.")
    if rejected:
        log.warning("Rejected %d of %d replies (%s).", rejected.total(), len(replies), reasons)
    step = {
        "paraphraser": dict(paraphraser.identity),
        "prompt": PROMPT,
        "seed": seed,
        "rejected": dict(rejected),
    }
    return Contrast("paraphrase", pairs, extended(sentences.provenance, step, {"py3langid": version("py3langid")}))
