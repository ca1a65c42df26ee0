"""`dialoc evaluate`"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dialoc.errors import DialocError
from dialoc.running import translation
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.command import run_analysis
from dialoc.running.context import Context


@dataclass(frozen=True, kw_only=True)
class Settings(translation.TaskSettings):
    """Scores any model's translations between varieties, beside copying the source.

    For a fine-tuned model, give the corpus flags and --seed that it was trained with, so that the split is the same.
    """

    def unused(self) -> set[str]:
        return {"protocol"}


def prepare(settings: Settings) -> Experiment:
    task, corpus, inputs = translation.read_task(settings)

    def check(context: Context) -> None:
        from dialoc.contrasts.sharing import sentence_key
        from dialoc.decoupling.progress import STATE_FILE, Progress

        folder = Path(context.source.location)
        if folder.name != "model" or not (folder.parent / STATE_FILE).exists():
            return
        known = set(Progress.read(folder.parent).sentences)
        rows = zip(*task.test.columns.values(), strict=True)
        if seen := sum(not known.isdisjoint(map(sentence_key, row)) for row in rows):
            raise DialocError(
                f"{context.source.name} was trained on {seen} of these {len(task.test)} test pairs. Give the "
                "corpus flags, --limit and --seed that it was trained with, or another corpus."
            )

    def analyse(context: Context) -> None:
        judge = translation.judge_for(task, settings, context)
        systems = {"copy": judge.copying(), "model": judge.translating(context.model)}
        results = [({"system": name, "arm": name}, each) for name, each in systems.items()]
        translation.write_scores(context, settings, judge, results, [("model", "copy")])

    return Experiment(settings, [corpus], analyse, check, inputs)


ANALYSIS = Analysis(
    name="evaluate",
    purpose="score any model's translations between varieties",
    settings=Settings,
    prepare=prepare,
    view="dialoc.decoupling.score_view",
    method_version=5,
)
main = partial(run_analysis, ANALYSIS)

if __name__ == "__main__":
    main()
