"""The card beside an export: what was measured, and how to use it."""

import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined
from safetensors.torch import save

from dialoc.models.sources import ModelSource
from dialoc.results import Finding
from dialoc.results.sides import Sides
from dialoc.steering.remedy import Remedy

CARD = "README.md"
_MARKDOWN = re.compile(r"[\\`*_\[\]<>#|~&$!]|(?<=\w)[:@](?=\S)|(?<=www)\.")


class Measured(NamedTuple):
    remedy: Remedy
    finding: Finding
    recommendation: Finding
    about: dict[str, Any]


def _as_text(value: object) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(str(value).split()))


def card(measured: Measured, source: ModelSource) -> str:
    """It ends in a fingerprint of the remedy, so two exports with the same card are the same."""
    remedy, finding, recommendation, about = measured
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"text": _as_text, "code": ascii}
    template = environment.from_string(Path(__file__).with_name("card.jinja").read_text(encoding="utf-8"))
    content = save(dict(remedy.tensors)) + repr([remedy.strength, remedy.lead, source.revision]).encode()
    advice = recommendation.sentence.removeprefix(f"{recommendation.contrast}: ")
    return template.render(
        remedy=remedy,
        about=about,
        checkpoint=source.checkpoint,
        loader=source.loader,
        trust=", trust_remote_code=True" * source.trust_remote_code,
        sides=Sides(*about["sides"]),
        contrast=finding.contrast,
        verdict=finding.sentence.removeprefix(f"{finding.contrast}: "),
        advice=advice.partition(" On ")[0],
        fingerprint=hashlib.sha256(content).hexdigest()[:16],
    )
