"""`dialoc patching`"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from dialoc.contrasts import Contrast
from dialoc.contrasts.questions import rival_answers
from dialoc.contrasts.templates import TEXT, checked_templates
from dialoc.errors import DialocError, check_choice, check_positive
from dialoc.running import inputs
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.command import run_analysis
from dialoc.running.context import Context
from dialoc.running.explaining import on_answers
from dialoc.running.settings import ContrastSettings, Switch, Usable

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Settings(ContrastSettings):
    """Finds the layer at which a model commits to one side of a contrast, by activation patching."""

    by_content = ContrastSettings.by_content | {"pair", "answers"}
    when_given = ContrastSettings.when_given | {"template", "positions"}

    limit: int | None = Usable(50)
    """Use only the first N pairs of each contrast. The default draws usable ones from the whole file."""
    at: Literal["last", "cue", "decision", "answer", "positions"] = "last"
    """The last token, as in the paper; a choice between two forms after another pair's sentence; each such choice
    within its own sentence; your own answers to each sentence; or every token of one pair."""
    component: Literal["resid", "attn", "mlp", "head"] = "resid"
    """What to patch: a block's output, its attention's, its MLP's, or each head's."""
    reverse: Switch = False
    """Run b and patch it from a."""
    null: bool = True
    """Also patch from side a of an unrelated sentence: the curve that needs no contrast."""
    pair: str | None = None
    """The id of the pair for --at positions or --positions; by default each contrast's first."""
    cues: int = 4
    """For --at cue: how many other pairs to put before each pair's choice. The null needs two."""
    answers: tuple[str, str] | None = None
    """For --at answer: side a's answer and side b's, for all pairs. By default the columns answer_a and answer_b."""
    template: str | None = None
    """For --at answer: the prompt, in which {text} marks the sentence's place."""
    positions: Switch = False
    """For --at answer: patch every token of one pair, and not the last token of all."""

    @property
    def maps(self) -> bool:
        return self.at == "positions" or self.positions

    def unused(self) -> set[str]:
        if self.maps:
            return {"protocol", "cues", "null", "seed"}
        return {"protocol"} if self.at == "cue" else {"protocol", "cues"}


def _sweeps(contrasts: list[Contrast], settings: Settings, context: Context) -> None:
    from dialoc.patching.last_token import layer_sweeps
    from dialoc.patching.order import commit_order
    from dialoc.patching.sweeps import sweep_at

    run, seed, model = context.run, settings.seed, context.model()
    options = settings.pick("component", "reverse", "null", "seed", "max_tokens")
    sweeps: dict[str, Any] = layer_sweeps(model, contrasts, **options) if settings.at == "last" else {}
    options |= settings.pick("cues", "answers", template=settings.template or TEXT)
    for contrast in contrasts if settings.at != "last" else ():
        sweeps[contrast.name] = sweep = sweep_at(settings.at, model, contrast, **options)
        if settings.null and sweep.null is None:
            log.warning("%s has no null: %s.", contrast.name, sweep.no_null)
    nulls = {name: sweep.null for name, sweep in sweeps.items() if sweep.null}
    run.record["methods"] = {name: sweep.method for name, sweep in sweeps.items()}
    for prefix, found in {"": sweeps, "null_": nulls}.items():
        run.record["skipped"] |= {prefix + name: sweep.skipped for name, sweep in found.items()}
        if found:
            run.write_table(f"{prefix}patching", *(sweep.to_frame() for sweep in found.values()))
            run.write_table(f"{prefix}curves", *(sweep.curves(seed=seed) for sweep in found.values()))
    if settings.component == "resid":
        run.write_table("commit_layers", *(sweep.commit_layers(seed=seed) for sweep in sweeps.values()))
        if settings.at == "last" and len(sweeps) > 1:
            run.write_table("order", commit_order(list(sweeps.values()), seed=seed))
    if settings.at != "last":
        run.record["passed_over"] = {name: sweep.passed_over for name, sweep in sweeps.items()}
        run.write_table("preferences", *(sweep.preferences(seed=seed) for sweep in sweeps.values()))
    if settings.at == "cue":
        run.record["names"] = {name: sweep.names for name, sweep in sweeps.items()}


def _position_maps(contrasts: list[Contrast], settings: Settings, context: Context) -> None:
    from dialoc.patching import position_map
    from dialoc.results.frames import labelled

    maps = []
    for contrast in contrasts:
        options = settings.pick("component", "reverse", "max_tokens")
        if settings.at == "answer":
            options["answers"] = rival_answers(contrast, settings.answers)[contrast[0].id]
            options["template"] = settings.template or TEXT
        found = position_map(context.model(), contrast[0], **options)
        maps.append(labelled(found.to_frame(), contrast=contrast.name, pair_id=contrast[0].id))
    context.run.write_table("patching", *maps)


def _one_pair(contrast: Contrast, pair_id: str | None) -> Contrast:
    usable = {pair.id: pair for pair in contrast if not pair.defect}
    check_choice(f"usable pair of {contrast.name}", pair_id or next(iter(usable)), usable)
    taken = {**contrast.provenance, inputs.TAKEN: f"one of {len(contrast):,} pairs"}
    return replace(contrast, pairs=[usable[pair_id or next(iter(usable))]], provenance=taken)


def prepare(settings: Settings) -> Experiment:
    mapping, at_answers = settings.maps, settings.at == "answer"
    if not at_answers and (settings.answers or settings.template is not None or settings.positions):
        raise DialocError("--answers, --template and --positions need --at answer.")
    checked_templates(TEXT if settings.template is None else settings.template)
    check_positive(cues=settings.cues)
    if (settings.pair and not mapping) or (mapping and settings.component == "head"):
        raise DialocError("--pair needs --at positions or --positions, which do not take --component head.")
    names = settings.contrast
    if settings.at in ("decision", "positions") and names == Settings.contrast:
        log.info("Of the default sets only d1 aligns word by word, so only d1 is used.")
        names = ("d1",)
    contrasts = inputs.read_contrasts(
        names, None if mapping else settings.rows, settings.sample, settings.seed, settings.longest
    )
    contrasts = [_one_pair(contrast, settings.pair) for contrast in contrasts] if mapping else contrasts
    analyse = partial(_position_maps if mapping else _sweeps, contrasts, settings)
    return (on_answers if at_answers else Experiment)(settings, contrasts, analyse)


def _view(settings: Mapping[str, Any]) -> str:
    if settings["at"] == "positions" or settings.get("positions"):
        return "dialoc.patching.map_view"
    whole_layers = (settings["at"], settings["component"]) == ("last", "resid")
    return "dialoc.patching.layer_view" if whole_layers else "dialoc.patching.site_view"


ANALYSIS = Analysis(
    name="patching",
    purpose="find the layer at which a model commits to one side of a contrast",
    settings=Settings,
    prepare=prepare,
    view=_view,
    method_version=7,
    changed_defaults=("null",),
)
main = partial(run_analysis, ANALYSIS)

if __name__ == "__main__":
    main()
