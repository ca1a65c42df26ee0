"""Translating the test split with any model, and scoring the outputs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from dialoc import stats, work
from dialoc.contrasts.classifier import VarietyClassifier
from dialoc.contrasts.corpus import independent_groups
from dialoc.contrasts.units import units_of
from dialoc.decoupling.chrf import corpus_chrf, sentence_statistics
from dialoc.decoupling.score_claims import copying_findings, score_findings
from dialoc.decoupling.score_view import draw_scores
from dialoc.decoupling.significance import compare_systems
from dialoc.decoupling.tasks import Route, Task
from dialoc.inference import Units
from dialoc.models import HookedModel, generation
from dialoc.results import Finding, Result
from dialoc.results.frames import beginning_with, labelled


@dataclass(frozen=True)
class Evaluation(Result):
    outputs: pd.DataFrame  # source, target, pair_id, text, reference, output, cut_off, chrf, in_target
    scores: pd.DataFrame  # source, target, chrf, low, high, target_rate, reference_rate, cut_off
    tests: pd.DataFrame | None = None  # against copying the source

    def to_frame(self) -> pd.DataFrame:
        return self.scores

    def _draw(self, axes: Axes) -> None:
        draw_scores(axes, self.scores.assign(system="chrF++"))

    def _findings(self) -> Iterable[Finding]:
        return score_findings(self.scores) if self.tests is None else copying_findings(self.tests)


class Judge:
    """Scores the outputs of any number of systems on one task, with the same resamples for all."""

    def __init__(self, task: Task, seed: int = 0) -> None:
        self.task = task
        self.weights = Units(independent_groups(task.test), seed=seed).weights()
        self._seed = seed

    def compare(self, outputs: pd.DataFrame, pairs: Sequence[tuple[str, str]]) -> pd.DataFrame:
        """`compare_systems`, and in each direction the number of distinct differences among the test pairs."""
        tests = compare_systems(outputs, pairs, self.weights, self._seed)
        units = {route: len(set(units_of(self.task.test.contrast(*route)))) for route in self.task.routes}
        return tests.assign(units=[units[route] for route in zip(tests["source"], tests["target"], strict=True)])

    def against_copying(self, evaluation: Evaluation) -> Evaluation:
        systems = {"model": evaluation, "copy": self.copying()}
        outputs = pd.concat([scored.outputs.assign(system=name, seed=0) for name, scored in systems.items()])
        return replace(evaluation, tests=self.compare(outputs, [("model", "copy")]))

    @cached_property
    def _classifier(self) -> VarietyClassifier:
        return VarietyClassifier(self.task.train.columns)

    def copying(self) -> Evaluation:
        """The source as it is. Between close varieties that is a strong translation."""
        return self.score([[(text, True) for text in self.task.test.columns[source]] for source, _ in self.task.routes])

    def translating(self, open_model: Callable[[], HookedModel], key: object = None) -> Evaluation:
        """Greedy, to the first line break or the end of a chat turn, and at most twice the longest source."""
        test = self.task.test

        def translate(route: Route) -> work.Step:
            model = open_model()  # only now: a resumed run may have every translation
            examples = self.task.examples(test, model.tokenizer, [route])
            prompts, encoder = [example.prompt for example in examples], self.task.encoder(model.tokenizer)
            # By the training split's ratio, since a byte-level script can take many times the pivot's tokens.
            source, target = (sum(map(len, model.encoder.whole(self.task.train.columns[name][:200]))) for name in route)
            room = [
                round(2 * len(ids) * max(1, target / source)) + 8 for ids in model.encoder.whole(test.columns[route[0]])
            ]
            if model.max_positions:
                room = [
                    min(tokens, model.max_positions - len(prompt)) for tokens, prompt in zip(room, prompts, strict=True)
                ]
            done = generation.complete(model, prompts, max_new_tokens=room, stop="\n", encoder=encoder)
            return work.as_step([(completion.text, completion.finished) for completion in done])

        steps = work.steps("Translating", self.task.routes, translate, key=key)
        return self.score(list(map(work.from_step, steps)))

    def score(self, by_route: Sequence[Sequence[tuple[str, bool]]]) -> Evaluation:
        test, frames, scores = self.task.test, [], []
        for (source, target), replies in zip(self.task.routes, by_route, strict=True):
            outputs, references = [text.strip() for text, _ in replies], test.columns[target]
            statistics = sentence_statistics(outputs, references)
            frame = pd.DataFrame({"source": source, "target": target, "pair_id": test.ids}).assign(
                text=test.columns[source],
                reference=references,
                output=outputs,
                cut_off=[not finished for _, finished in replies],
                chrf=corpus_chrf(statistics),
                in_target=self._classifier.is_variety(outputs, target),
            )
            low, high = stats.interval(corpus_chrf(self.weights @ statistics))
            frames.append(frame)
            scores.append(
                {"source": source, "target": target, "chrf": float(corpus_chrf(statistics.sum(axis=0)))}
                | {"low": low, "high": high, "target_rate": frame["in_target"].mean()}
                | {
                    "reference_rate": self._classifier.is_variety(references, target).mean(),
                    "cut_off": frame["cut_off"].mean(),
                }
            )
        return Evaluation(pd.concat(frames, ignore_index=True), pd.DataFrame(scores))


_LEADING = {"arm": "str", "seed": "Int64", "penalty_weight": float, "refresh_every": "Int64"}


def stacked(results: Sequence[tuple[dict[str, Any], Evaluation]]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The scores and the outputs of several systems. Each comes with its labels, `system` among them."""
    scores = [each.scores.assign(**dict.fromkeys(_LEADING) | labels) for labels, each in results]
    outputs = [labelled(each.outputs, system=labels["system"], seed=labels.get("seed")) for labels, each in results]
    all_scores, all_outputs = (pd.concat(tables, ignore_index=True) for tables in (scores, outputs))
    return beginning_with(all_scores, _LEADING).astype(_LEADING), all_outputs.astype({"seed": "Int64"})


def evaluate(model: HookedModel | None, task: Task, *, seed: int = 0) -> Evaluation:
    """chrF++ with its interval, and the share of outputs in the target variety. `None` copies the source.

    `reference_rate` is that share for the references: what the variety classifier allows at best.

    Args:
        model: The model, with any active hooks; or None.
        task: Its test split is translated.
        seed: Seeds every random choice, resampling included.
    """
    judge = Judge(task if model is None else task.for_model(model.tokenizer, model.generation_config), seed)
    return judge.copying() if model is None else judge.against_copying(judge.translating(lambda: model))
