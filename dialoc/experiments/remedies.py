"""`dialoc remedies`"""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from dialoc.errors import DialocError, check_positive
from dialoc.models.naming import locate
from dialoc.running import inputs
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.command import run_analysis
from dialoc.running.context import Context, release_model
from dialoc.running.counting import CountingSettings
from dialoc.running.settings import Usable
from dialoc.steering.wishes import KINDS, check_unused, check_wishes

if TYPE_CHECKING:
    from dialoc.results import Run

log = logging.getLogger(__name__)
Kind = Literal["prompt", "examples", "bias", "vector", "heads", "lora"]


@dataclass(frozen=True, kw_only=True)
class Settings(CountingSettings):
    """Compares the ways to make a model write side b, each beside its control, and recommends one or none."""

    cost_only = CountingSettings.cost_only | {"export"}

    limit: int | None = Usable(400)
    """Use only the first N pairs of each contrast. The default draws usable ones from the whole file."""
    remedy: tuple[Kind, ...] = KINDS  # type: ignore[assignment]
    """The remedies to try."""
    export: Path | None = None
    """Write each to EXPORT/REMEDY, for use without dialoc. A finished run is not repeated for it."""
    names: tuple[str, str] | None = None
    """What to call side a and side b, in the instruction too. By default the names of the contrast's varieties."""
    instruction: str | None = None
    """The prompt's wording, in which {variety} marks the name's place."""
    held_out: float = 0.4
    """The share of pairs to test on. The remedies are made from the rest."""
    epochs: int = 3
    """How often LoRA reads each of its sentences."""
    samples: int = 96
    """How many replies to sample under each remedy. 0 leaves them out."""
    max_new_tokens: int = 24
    """The length of a reply."""
    cues: int = 2
    """How many other pairs to put before each choice, in the search for the circuit."""

    def unused(self) -> set[str]:
        return {"protocol"}

    def export_folder(self, model: str, contrast: str) -> Path:
        """Several models, or several contrasts, get a folder each."""
        parts = [model] * (len(set(self.model)) > 1) + [contrast] * (len(self.contrast) > 1)
        return Path(str(self.export), *parts).expanduser()


def _export(settings: Settings, run: "Run") -> None:
    if not settings.export:
        return
    from dialoc import steering

    if any("heads" in about["chosen"] for about in run.record["remedies"].values()):
        release_model()  # that export loads the weights once more
    for name in run.datasets:
        folder = settings.export_folder(run.model_name, name)
        for path in steering.load(run.path, name).export(folder, trust_remote_code=settings.trust_remote_code):
            log.info("Exported: %s", path)


def prepare(settings: Settings) -> Experiment:
    from dialoc.contrasts.holdout import hold_out

    wording = {"names": settings.names or (), "instruction": settings.instruction or ""}
    check_wishes(settings.remedy, samples=settings.samples, **wording)  # type: ignore[arg-type]
    check_positive(**settings.pick("epochs", "max_new_tokens", "cues"))
    if settings.remote:
        raise DialocError("A remedy changes the model, which --remote does not allow.")
    if settings.names and len(settings.contrast) > 1:
        raise DialocError("--names needs a single --contrast.")
    models = set(settings.model)
    if settings.export and len(models) > 1 and len({locate(model).name for model in models}) < len(models):
        raise DialocError("Two of the models have the same name, so their exports would too. Export one at a time.")
    contrasts, words = inputs.contrasts_for(settings), settings.word_list()
    contrasts = [contrast.named(*settings.names) for contrast in contrasts] if settings.names else contrasts
    for contrast in contrasts:
        (split,) = hold_out([contrast], settings.held_out, settings.seed, by_words=True)
        inputs.check_enough(split, 4, "Each side of the --held-out split")

    def check(context: Context) -> None:
        for contrast in contrasts if settings.export else ():
            for kind in settings.remedy:
                check_unused(settings.export_folder(context.source.name, contrast.name) / kind)

    def analyse(context: Context) -> None:
        from dialoc import steering
        from dialoc.steering.outcomes import write

        names = ("remedy", "held_out", "epochs", "samples", "max_new_tokens", "cues", "seed", "max_tokens")
        options = settings.pick(*names, words=words, **wording)
        write(context.run, [steering.remedies(context.model(), contrast, **options) for contrast in contrasts])

    return Experiment(
        settings, contrasts, analyse, check, settings.word_inputs(), afterwards=partial(_export, settings)
    )


ANALYSIS = Analysis(
    name="remedies",
    purpose="compare the ways to make the model write a variety, and export them",
    settings=Settings,
    prepare=prepare,
    view="dialoc.steering.remedy_view",
    method_version=1,
)
main = partial(run_analysis, ANALYSIS)

if __name__ == "__main__":
    main()
