"""Each pair's two prompts and two answers, as tokens. Making them needs no weights."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import NamedTuple

from dialoc.causal.cases import Case
from dialoc.contrasts import Contrast
from dialoc.contrasts.cells import fields_of, with_fields
from dialoc.contrasts.questions import rival_answers
from dialoc.contrasts.templates import checked_templates, filled
from dialoc.errors import DialocError
from dialoc.models.encoders import Encoder
from dialoc.models.layout import Sentence
from dialoc.models.pairs import UNREADABLE, check_fits, report_skipped, why_unusable


class Answered(NamedTuple):
    case: Case
    words: tuple[str, str]  # the two answers
    prompt: Sentence  # side a's


def answer_cases(
    contrast: Contrast,
    answers: Sequence[str] | None,
    template: str,
    encoder: Encoder,
    max_positions: int | None,
    max_tokens: int,
    reverse: bool = False,
) -> tuple[list[Answered], dict[str, str]]:
    """Also why each skipped pair is. A beginning that both answers share counts as the end of the prompts."""
    if not isinstance(template, str):
        raise DialocError("Patching takes one template at a time.")
    checked_templates(template)
    encoder.check_readable(filled(template, {"text": ""}), *(answers or ()))
    by_pair, kept, skipped = rival_answers(contrast, answers), [], {}
    contrast = with_fields(contrast, [template])
    if reverse:
        contrast, by_pair = contrast.swapped(), {pair_id: (b, a) for pair_id, (a, b) in by_pair.items()}
    for pair in contrast:
        if reason := why_unusable(pair, encoder, max_tokens):
            skipped[pair.id] = reason
        elif pair.id not in by_pair:
            skipped[pair.id] = "without both answers"
        elif not encoder.can_read(*by_pair[pair.id]):
            skipped[pair.id] = UNREADABLE
        else:
            texts = [filled(template, fields_of(pair, side)) for side in "ab"]
            answered = [encoder.answered(text, answer) for text in texts for answer in by_pair[pair.id]]
            where = f"In {contrast.name}, pair {pair.id}"
            check_fits(where, max(len(ids) for ids, _ in answered), max_positions)
            prompts, tokens = zip(*((tuple(ids[:n]), tuple(ids[n:])) for ids, n in answered), strict=True)
            if tokens[0] == tokens[1]:
                raise DialocError(f"{where} has two answers that are the same tokens to this model.")
            if tokens[:2] != tokens[2:] or prompts[::2] != prompts[1::2]:
                skipped[pair.id] = "with answers that join the two prompts in unlike ways"
                continue
            same = len(commonprefix(tokens[:2]))
            if same == min(len(tokens[0]), len(tokens[1])):
                raise DialocError(
                    f"{where} has one answer that begins with all the tokens of the other, so it could never be the "
                    "likelier. End both with a mark, such as a full stop."
                )
            stem = tokens[0][:same]
            case = Case(prompts[0] + stem, prompts[2] + stem, tokens[0][same:], tokens[1][same:], pair=pair)
            kept.append(Answered(case, by_pair[pair.id], prompts[0]))
    if not kept:
        report_skipped(contrast.name, skipped, 0)
    return kept, skipped
