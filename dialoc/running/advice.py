"""The next command worth running after a run."""

import shlex
from dataclasses import fields

from dialoc.models.naming import ALIASES
from dialoc.registry import analyses
from dialoc.results import Run
from dialoc.results.views import topic_of
from dialoc.running.inputs import contrast_name


def model_argument(run: Run) -> str:
    model = run.record["model"]
    return model["name"] if ALIASES.get(model["name"]) == model["id"] else model["id"]


def found_for(run: Run, claim: str) -> set[str]:
    """The contrasts for which the run found the claim."""
    findings = run.findings()
    return set(findings["contrast"][(findings["claim"] == claim) & (findings["outcome"] == "found")])


def next_command(run: Run) -> str:
    topic, contrasts = topic_of(run), [] if run.settings.get("corpus") else run.settings.get("contrast", [])
    following = topic.next
    if topic.next_needs:
        promising = [name for name in contrasts if contrast_name(name) in found_for(run, topic.next_needs)]
        following, contrasts = (following, promising) if promising else (topic.otherwise, contrasts)
    if not (following and contrasts):
        return shlex.join(["dialoc", "report", str(run.path)])
    words = ["dialoc", *following.split(), "--model", model_argument(run), "--contrast", *contrasts]
    defaults = {field.name: field.default for field in fields(analyses()[words[1]].settings)}
    for name in ("sample", "longest", "cues"):
        if name in defaults and run.settings.get(name) not in (None, defaults[name]):
            words += [f"--{name}", str(run.settings[name])]
    return shlex.join(words + ["--chat"] * bool(run.settings.get("chat")))
