"""Same-language paraphrases from a chat model: the control for surface variation (D3)."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, Protocol

import py3langid

from dialoc.contrasts.pairs import Contrast, Pair
from dialoc.contrasts.provenance import extended
from dialoc.contrasts.sources.chat import ChatEndpoint, Reply
from dialoc.contrasts.sources.journal import answered
from dialoc.contrasts.sources.sentences import Sentences, as_sentences
from dialoc.contrasts.text import ends_sentence, quotation_marks, words
from dialoc.contrasts.varieties import variety
from dialoc.errors import DialocError

log = logging.getLogger(__name__)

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

    def __call__(self, prompts: Sequence[str], seed: int) -> Sequence[Reply]: ...


def _in_another_language(source: str, reply: str) -> bool:
    """Whether the reply is clearly likelier in a language that the source is clearly not in."""
    of_source, of_reply = dict(py3langid.rank(source)), dict(py3langid.rank(reply))
    language, other = (max(scores, key=scores.__getitem__) for scores in (of_source, of_reply))
    return min(of_reply[other] - of_reply[language], of_source[language] - of_source[other]) > _LANGUAGE_MARGIN


def _unwrapped(source: str, reply: str) -> str:
    reply = reply.strip()
    wrapped = len(reply) > 2 and quotation_marks(reply) == {0, len(reply) - 1}
    return reply[1:-1].strip() if wrapped and 0 not in quotation_marks(source) else reply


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
    if (
        ends_sentence(source)
        and not source.endswith(("…", "..."))
        and (reply[-1].isalnum() or reply.endswith((",", "...", "…")))
    ):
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
    for number, (text, (raw, finished, *refusal)) in enumerate(zip(sentences.texts, replies, strict=True)):
        reply = _unwrapped(text, raw)
        if reason := refusal[0] if refusal else rejection(text, reply, finished):
            rejected[reason] += 1
        else:
            pairs.append(Pair(text, reply, str(number), named.code, named.code, "model-written paraphrase"))
    reasons = ", ".join(f"{reason}: {count}" for reason, count in rejected.most_common())
    advice = ""
    if spent := sum(not finished and not refusal for _, finished, *refusal in replies):
        advice = (
            f" {spent} used up the budget of {paraphraser.identity.get('max_new_tokens', 'its')} tokens, which a "
            "model's thinking counts against: raise --max-new-tokens."
        )
    if not pairs:
        raise DialocError(f"All {len(replies)} replies were rejected ({reasons}).{advice or ' Try another model.'}")
    if rejected:
        log.warning("Rejected %d of %d replies (%s).%s", rejected.total(), len(replies), reasons, advice)
    step: dict[str, Any] = {
        "paraphraser": dict(paraphraser.identity),
        "prompt": PROMPT,
        "seed": seed,
        "rejected": dict(rejected),
    }
    if isinstance(paraphraser, ChatEndpoint) and paraphraser.adjustments:
        step["asked_with"] = paraphraser.adjustments
    return Contrast("paraphrase", pairs, extended(sentences.provenance, step, {"py3langid": version("py3langid")}))
