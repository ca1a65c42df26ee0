"""`dialoc evaluate`"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from dialoc.experiments import console, translation

if TYPE_CHECKING:
    from dialoc.experiments.driver import Experiment
    from dialoc.models.sources import ModelSource
    from dialoc.results import Run


@dataclass(frozen=True, kw_only=True)
class Settings(translation.TaskSettings):
    """Scores any model's translations between varieties, beside copying the source.

    For a fine-tuned model, give the corpus flags and --seed that it was trained with, so that the split is the same.
    """


def prepare(settings: Settings) -> "Experiment":
    from dialoc.experiments import driver

    task, data = translation.read_task(settings)

    def analyse(source: "ModelSource", run: "Run") -> None:
        judge = translation.judge_for(task, source, settings, run)
        systems = {"copy": judge.copying(), "model": judge.translating(driver.model_for(source, settings))}
        results = [({"system": name, "arm": name}, each) for name, each in systems.items()]
        translation.write_scores(run, settings, judge, results, [("model", "copy")])

    return driver.Experiment("evaluate", settings, data, analyse)


def main(arguments: list[str] | None = None) -> None:
    console.execute_experiment("evaluate", Settings, prepare, arguments)


if __name__ == "__main__":
    main()
