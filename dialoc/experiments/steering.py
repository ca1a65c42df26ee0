"""`dialoc steering`"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from dialoc.errors import check_index, check_positive
from dialoc.running import inputs
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.command import run_analysis
from dialoc.running.context import Context
from dialoc.running.counting import CountingSettings
from dialoc.running.settings import Switch


@dataclass(frozen=True, kw_only=True)
class Settings(CountingSettings):
    """Steers a model from side a to side b, and erases the distinction, each beside a random control."""

    layers: tuple[int, ...] = ()
    """By default at a quarter, a half and three quarters of the depth."""
    strengths: tuple[float, ...] = (0.5, 1.0, 2.0)
    """1 is the gap between the two sides' means."""
    method: Literal["mean", "probe"] = "mean"
    """The difference of the means, or a logistic probe's normal."""
    held_out: float = 0.25
    """The share of pairs to measure on. The direction is fitted on the rest."""
    no_erase: Switch = False
    """Leave out the erasure."""
    max_new_tokens: int = 24
    """Generated after the first three words of each held-out sentence."""
    temperature: float = 0.7
    """0 is greedy."""
    cues: int = 4
    """How many other pairs to put before each choice, in the test of whether the model follows the cue."""
    no_store: Switch = False
    """Neither read nor write the activation store."""


def prepare(settings: Settings) -> Experiment:
    from dialoc.contrasts.holdout import hold_out

    check_positive(max_new_tokens=settings.max_new_tokens, cues=settings.cues)
    contrasts = inputs.contrasts_for(settings)
    splits = hold_out(contrasts, settings.held_out, settings.seed, by_words=True)
    inputs.check_enough([part for split in splits for part in split], 5, "Each side of the --held-out split")

    def check(context: Context) -> None:
        for layer in settings.layers:
            check_index("layer", layer, context.source.n_layers)

    def analyse(context: Context) -> None:
        from dialoc import steering

        names = ("layers", "strengths", "method", "protocol", "max_new_tokens", "temperature", "seed", "max_tokens")
        options = settings.pick(*names, "cues", erase=not settings.no_erase, store=not settings.no_store)
        options["words"] = settings.word_list()
        results, run = [steering.sweep(context.model(), train, test, **options) for train, test in splits], context.run
        run.record_results(results, "skipped", "reference_rates", "passed_over")
        run.write_table("steering", *(result.by_contrast("table") for result in results))
        run.write_results(results, "preferences", "samples")
        for result in results:
            for layer, direction in result.directions.items():
                direction.save(run.claim("directions") / f"{result.contrast}-layer-{layer}.safetensors")

    return Experiment(settings, contrasts, analyse, check, settings.word_inputs())


ANALYSIS = Analysis(
    name="steering",
    purpose="steer toward a variety, or erase it, and measure the cost",
    settings=Settings,
    prepare=prepare,
    view="dialoc.steering.view",
    method_version=7,
)
main = partial(run_analysis, ANALYSIS)

if __name__ == "__main__":
    main()
