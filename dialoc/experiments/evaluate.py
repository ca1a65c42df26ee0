"""`dialoc evaluate`"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dialoc.errors import DialocError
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
    from dialoc.contrasts.corpus import sentence_key
    from dialoc.decoupling.monitor import STATE_FILE, Progress
    from dialoc.experiments import driver

    task, data = translation.read_task(settings)

    def check(source: "ModelSource") -> None:
        run_folder = Path(source.location).parent
        if Path(source.location).name == "model" and (run_folder / STATE_FILE).exists():
            known = set(Progress.read(run_folder).sentences)
            if seen := sum(
                any(sentence_key(text) in known for text in row)
                for row in zip(*task.test.columns.values(), strict=True)
            ):
                raise DialocError(
                    f"{source.name} was trained on {seen} of these {len(task.test)} test pairs. Give the corpus "
                    "flags, --limit and --seed that it was trained with, or another corpus."
                )

    def analyse(source: "ModelSource", run: "Run") -> None:
        judge = translation.judge_for(task, source, settings, run)
        systems = {"copy": judge.copying(), "model": judge.translating(driver.model_for(source, settings))}
        results = [({"system": name, "arm": name}, each) for name, each in systems.items()]
        translation.write_scores(run, settings, judge, results, [("model", "copy")])

    return driver.Experiment("evaluate", settings, data, analyse, check)


def main(arguments: list[str] | None = None) -> None:
    console.execute_experiment("evaluate", Settings, prepare, arguments)


if __name__ == "__main__":
    main()
