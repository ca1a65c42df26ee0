"""`dialoc steering`"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from dialoc.errors import check_index, check_positive
from dialoc.experiments import console
from dialoc.experiments.settings import ContrastSettings, Switch

if TYPE_CHECKING:
    from dialoc.experiments.driver import Experiment
    from dialoc.models.sources import ModelSource
    from dialoc.results import Run


@dataclass(frozen=True, kw_only=True)
class Settings(ContrastSettings):
    """Steers a model from side a to side b, and erases the distinction, each beside a random control."""

    limit: int | None = 200
    """Use only the first N pairs."""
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
    no_store: Switch = False
    """Neither read nor write the activation store."""


def prepare(settings: Settings) -> "Experiment":
    from dialoc.contrasts.holdout import hold_out
    from dialoc.experiments import driver

    check_positive(max_new_tokens=settings.max_new_tokens)
    contrasts = driver.read_contrasts(settings.contrast, settings.limit)
    splits = hold_out(contrasts, settings.held_out, settings.seed)
    driver.check_enough([part for split in splits for part in split], 5, "Each side of the --held-out split")

    def check(source: "ModelSource") -> None:
        for layer in settings.layers:
            check_index("layer", layer, source.n_layers)

    def analyse(source: "ModelSource", run: "Run") -> None:
        import pandas as pd

        from dialoc import steering

        model = driver.model_for(source, settings)
        names = ("layers", "strengths", "method", "protocol", "max_new_tokens", "temperature", "seed", "max_tokens")
        options: dict[str, Any] = {name: getattr(settings, name) for name in names} | {"erase": not settings.no_erase}
        results = {
            train.name: steering.sweep(model, train, test, store=not settings.no_store, **options)
            for train, test in splits
        }
        run.record["skipped"] = {name: result.skipped for name, result in results.items()}
        run.record["reference_rates"] = {name: result.reference_rates for name, result in results.items()}
        for table, part in {"steering": "table", "samples": "samples"}.items():
            frames = {name: getattr(result, part) for name, result in results.items()}
            run.write_table(table, pd.concat(frames, names=["contrast"]).reset_index("contrast"))
        for name, result in results.items():
            for layer, direction in result.directions.items():
                direction.save(run.claim("directions") / f"{name}-layer-{layer}.safetensors")

    return driver.Experiment("steering", settings, driver.described(*contrasts), analyse, check)


def main(arguments: list[str] | None = None) -> None:
    console.execute_experiment("steering", Settings, prepare, arguments)


if __name__ == "__main__":
    main()
