"""`dialoc patching`"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from dialoc.experiments import console
from dialoc.experiments.settings import ContrastSettings

if TYPE_CHECKING:
    from dialoc.contrasts import Contrast
    from dialoc.experiments.driver import Experiment
    from dialoc.models import HookedModel
    from dialoc.results import Run


@dataclass(frozen=True, kw_only=True)
class Settings(ContrastSettings):
    """Finds the layer at which a model commits to one side of a contrast, by activation patching."""

    limit: int | None = 50
    """Use only the first N pairs of each contrast."""
    null: bool = False
    """Also patch from an unrelated sentence with the same final token: the curve that any two sentences give."""


def _last_token(model: "HookedModel", contrasts: list["Contrast"], settings: Settings, run: "Run") -> None:
    import pandas as pd

    from dialoc.patching.last_token import commit_order, layer_sweep

    seed = settings.seed
    sweeps = [layer_sweep(model, contrast, max_tokens=settings.max_tokens) for contrast in contrasts]
    run.record["skipped"] = {sweep.contrast.name: sweep.skipped for sweep in sweeps}
    run.record["methods"] = {sweep.contrast.name: sweep.method for sweep in sweeps}
    commits = pd.concat([sweep.commit_layers(seed=seed) for sweep in sweeps], ignore_index=True)
    if settings.null:
        nulls = [layer_sweep(model, s.contrast, null=True, seed=seed, max_tokens=settings.max_tokens) for s in sweeps]
        run.record["skipped"] |= {f"{null.contrast.name} (null)": null.skipped for null in nulls}
        run.write_table("null_patching", pd.concat([null.to_frame() for null in nulls]))
        run.write_table("null_curves", pd.concat([null.curves(seed=seed) for null in nulls]))
        controls = pd.concat([null.commit_layers(seed=seed) for null in nulls], ignore_index=True)
        commits = commits.join(controls[["layer", "low", "high", "kl_baseline"]].add_prefix("null_"))
    run.write_table("patching", pd.concat([sweep.to_frame() for sweep in sweeps]))
    run.write_table("curves", pd.concat([sweep.curves(seed=seed) for sweep in sweeps]))
    run.write_table("commit_layers", commits)
    if len(sweeps) > 1:
        run.write_table("order", commit_order(sweeps, seed=seed))


def prepare(settings: Settings) -> "Experiment":
    from dialoc.experiments import driver

    contrasts = driver.read_contrasts(settings.contrast, settings.limit)
    return driver.Experiment(
        "patching",
        settings,
        driver.described(*contrasts),
        lambda source, run: _last_token(driver.model_for(source, settings), contrasts, settings, run),
    )


def main(arguments: list[str] | None = None) -> None:
    console.execute_experiment("patching", Settings, prepare, arguments)


if __name__ == "__main__":
    main()
