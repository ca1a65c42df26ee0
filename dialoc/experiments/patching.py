"""`dialoc patching`"""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from dialoc.errors import DialocError, check_choice
from dialoc.experiments import console
from dialoc.experiments.settings import ContrastSettings, Switch

if TYPE_CHECKING:
    from dialoc.contrasts import Contrast
    from dialoc.experiments.driver import Experiment
    from dialoc.models import HookedModel
    from dialoc.results import Run

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Settings(ContrastSettings):
    """Finds the layer at which a model commits to one side of a contrast, by activation patching."""

    limit: int | None = 50
    """Use only the first N pairs of each contrast."""
    at: Literal["last", "decision", "positions"] = "last"
    """The last token, as in the paper; each choice between two forms of a word; or every token of one pair."""
    component: Literal["resid", "attn", "mlp", "head"] = "resid"
    """What to patch: a block's output, its attention's, its MLP's, or each head's."""
    reverse: Switch = False
    """Run b and patch it from a."""
    null: bool = True
    """Also patch from side a of an unrelated sentence: the curve that needs no contrast."""
    pair: str | None = None
    """The id of the pair for --at positions; by default each contrast's first."""


def _sweeps(model: "HookedModel", contrasts: list["Contrast"], settings: Settings, run: "Run") -> None:
    import pandas as pd

    from dialoc.patching.decisions import NO_NULL, decision_sweeps
    from dialoc.patching.last_token import commit_order, layer_sweeps

    seed, last = settings.seed, settings.at == "last"
    options = {name: getattr(settings, name) for name in ("component", "reverse", "null", "seed", "max_tokens")}
    sweeps: dict[str, Any] = {}
    nulls: dict[str, Any] = {}
    if last:
        sweeps, nulls = ({s.contrast.name: s for s in part} for part in layer_sweeps(model, contrasts, **options))
    for contrast in () if last else contrasts:
        sweeps[contrast.name], null = decision_sweeps(model, contrast, **options)
        if null:
            nulls[contrast.name] = null
        elif settings.null:
            log.warning("%s has no null: %s.", contrast.name, NO_NULL)
    run.record["arithmetic"] = model.arithmetic
    run.record["methods"] = {name: each.method for name, each in sweeps.items()}
    for prefix, found in {"": sweeps, "null_": nulls}.items():
        run.record["skipped"] |= {prefix + name: each.skipped for name, each in found.items()}
        if found:
            run.write_table(f"{prefix}patching", pd.concat([each.to_frame() for each in found.values()]))
            run.write_table(f"{prefix}curves", pd.concat([each.curves(seed=seed) for each in found.values()]))
    if settings.component == "resid":
        commits = pd.concat([each.commit_layers(seed=seed) for each in sweeps.values()], ignore_index=True)
        if nulls and last:
            controls = pd.concat([each.commit_layers(seed=seed) for each in nulls.values()], ignore_index=True)
            commits = commits.join(
                controls.set_index(["contrast", "threshold"])[["layer", "low", "high", "kl_baseline"]].add_prefix(
                    "null_"
                ),
                on=["contrast", "threshold"],
            )
        run.write_table("commit_layers", commits)
        if last and len(sweeps) > 1:
            run.write_table("order", commit_order(list(sweeps.values()), seed=seed))
    if not last:
        run.record["passed_over"] = {name: each.passed_over for name, each in sweeps.items()}
        run.write_table("preferences", pd.concat([each.preferences(seed=seed) for each in sweeps.values()]))


def _position_maps(model: "HookedModel", contrasts: list["Contrast"], settings: Settings, run: "Run") -> None:
    import pandas as pd

    from dialoc.patching import position_map

    options = {name: getattr(settings, name) for name in ("component", "reverse", "max_tokens")}
    maps = {(c.name, c[0].id): position_map(model, c[0], **options).to_frame() for c in contrasts}
    run.write_table("patching", pd.concat(maps, names=["contrast", "pair_id"]).reset_index(["contrast", "pair_id"]))


def _one_pair(contrast: "Contrast", pair_id: str | None) -> "Contrast":
    usable = {pair.id: pair for pair in contrast if not pair.defect}
    check_choice(f"usable pair of {contrast.name}", pair_id or next(iter(usable)), usable)
    return contrast.with_pairs([usable[pair_id or next(iter(usable))]])


def prepare(settings: Settings) -> "Experiment":
    from dialoc.experiments import driver

    mapping = settings.at == "positions"
    if (settings.pair and not mapping) or (mapping and settings.component == "head"):
        raise DialocError("--pair needs --at positions, which does not take --component head.")
    names = settings.contrast
    if settings.at != "last" and names == Settings.contrast:
        log.info("Of the starter sets only d1 aligns word by word, so only d1 is used.")
        names = ("d1",)
    contrasts = driver.read_contrasts(names, None if mapping else settings.limit)
    contrasts = [_one_pair(contrast, settings.pair) for contrast in contrasts] if mapping else contrasts
    analysis = _position_maps if mapping else _sweeps
    return driver.Experiment(
        "patching",
        settings,
        driver.described(*contrasts),
        lambda source, run: analysis(driver.model_for(source, settings), contrasts, settings, run),
    )


def main(arguments: list[str] | None = None) -> None:
    console.execute_experiment("patching", Settings, prepare, arguments)


if __name__ == "__main__":
    main()
