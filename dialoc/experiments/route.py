"""`dialoc route`"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from dialoc import circuits, ranks
from dialoc.contrasts import Contrast
from dialoc.errors import DialocError
from dialoc.running import inputs
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.command import run_analysis
from dialoc.running.context import Context
from dialoc.running.explaining import CaseSettings, on_cases
from dialoc.running.settings import Switch

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Settings(CaseSettings):
    """Traces a variety from the differing word to the choice: by span and layer, through heads, along a direction.

    With several contrasts, it also says how much of each one's shift the others' directions recover.
    """

    cost_only = CaseSettings.cost_only | {"circuit"}
    by_content = CaseSettings.by_content | {"sae"}

    circuit: Path | None = None
    """A finished run of circuit with the same flags. By default one beside this run; or else the heads are searched."""
    sae: str | None = None
    """An SAE of the residual, whose leading features are tried too: a folder, or a RELEASE:SAE_ID of SAELens."""
    no_learn: Switch = False
    """Try the mean difference alone, and learn no subspace."""
    any_model: Switch = False
    """Use that SAE though it was trained on another model, such as the one that this was fine-tuned from."""


def _stored_circuit(folder: Path, contrast: Contrast, settings: Settings, context: Context) -> Any:
    from dialoc.circuits.halves import halves_of
    from dialoc.circuits.routes import why_not_its_circuit
    from dialoc.report.answers import is_older
    from dialoc.results import load_run

    circuit, run = circuits.load(folder, contrast.name), load_run(folder)
    if is_older(run):
        reason = "it was made with an older version of the method"
    elif run.datasets[contrast.name]["sha256"] != contrast.digest() or run.settings["seed"] != settings.seed:
        reason = "it is of other pairs, or another seed"
    else:
        reason = why_not_its_circuit(
            context.model(), circuit, halves_of(context.model(), contrast, **settings.of_cases)
        )
    if reason:
        raise DialocError(f"The circuit in {folder} does not fit this route: {reason}. Leave out --circuit.")
    log.info("%s: the circuit is that of %s.", contrast.name, folder)
    return circuit


def _finished_circuit(contrast: Contrast, settings: Settings, context: Context) -> Any:
    if settings.circuit:
        return _stored_circuit(settings.circuit, contrast, settings, context)
    for parent in (context.run.path.parent, Path("runs", context.source.name)):
        for folder in sorted(parent.glob("circuit-*")):
            with suppress(DialocError):
                return _stored_circuit(folder, contrast, settings, context)
    return None


def _analyse(settings: Settings, contrasts: Sequence[Contrast], context: Context) -> None:
    from dialoc import sae as saes
    from dialoc.circuits.routes import TABLES, beside_others

    model, run, ways = context.model(), context.run, []
    sae = saes.load(settings.sae, any_model=settings.any_model).to(model.device) if settings.sae else None
    for contrast in contrasts:
        circuit = _finished_circuit(contrast, settings, context)
        learn = not settings.no_learn
        ways.append(circuits.route(model, contrast, circuit=circuit, sae=sae, learn=learn, **settings.of_cases))
    ways = [beside_others(model, way, [other for other in ways if other is not way], settings.seed) for way in ways]
    run.record["routes"] = {way.contrast: way.about for way in ways}
    run.record["skipped"] = {way.contrast: way.about["skipped"] for way in ways}
    run.write_results(ways, "preferences", *TABLES)
    for way in ways:
        if way.best and not ranks.own():
            way.direction.save(run.claim("directions") / f"{way.contrast}.safetensors")


def prepare(settings: Settings) -> Experiment:
    experiment = on_cases(settings, partial(_analyse, settings))
    sae = {"sae files": inputs.sae_content(settings.sae)} if settings.sae else {}
    return replace(experiment, inputs={**experiment.inputs, **sae})


ANALYSIS = Analysis(
    name="route",
    purpose="trace a variety from the differing word to the choice",
    settings=Settings,
    prepare=prepare,
    view="dialoc.circuits.route_view",
    method_version=1,
)
main = partial(run_analysis, ANALYSIS)

if __name__ == "__main__":
    main()
