"""What `decoupling` and `evaluate` share: the task, and the tables of scores."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from dialoc import files
from dialoc.errors import DialocError
from dialoc.models.naming import remembered_digest
from dialoc.running.context import Context
from dialoc.running.inputs import TAKEN, read_corpus
from dialoc.running.settings import CorpusSettings, Switch

if TYPE_CHECKING:
    from dialoc.contrasts import Corpus
    from dialoc.decoupling import Evaluation, Task
    from dialoc.decoupling.evaluation import Judge

log = logging.getLogger(__name__)
_FEW_TEST_PAIRS = 30


@dataclass(frozen=True, kw_only=True)
class TaskSettings(CorpusSettings):
    by_content = CorpusSettings.by_content | {"comet", "comet_model"}
    when_given = CorpusSettings.when_given | {"no_chat"}

    dominant: str | None = None
    """The dominant variety; by default its group's, or else the first."""
    pivot: str | None = None
    """Translate from this variety into each other one; by default English for the groups that the paper pivots."""
    train_pairs: int | None = None
    """Pairs to train on, of which a tenth validates. By default 1,000, or five eighths of a small corpus."""
    test_pairs: int | None = None
    """By default the publisher's test set, or 1,000, or three eighths of a small corpus."""
    evaluate_on: Literal["test", "validation"] = "test"
    """Score the validation split while you are still choosing settings."""
    chat: Switch = False
    """Use the model's chat template even if it seems to be a base model."""
    no_chat: Switch = False
    """Give plain prompts even to a chat model."""
    comet: str = "auto"
    """COMET's comet-score program: auto (if it is on the PATH), off, or its path."""
    comet_model: str | None = None
    """A COMET model's name or checkpoint, in place of the program's default."""


def _comet_program(settings: TaskSettings) -> str | None:
    return (
        None if settings.comet == "off" else shutil.which("comet-score" if settings.comet == "auto" else settings.comet)
    )


@cache  # a study may check the same program for many runs
def _comet_failure(program: str, model: str | None) -> str | None:
    from dialoc.decoupling.comet import comet_scores

    try:
        comet_scores(program, ["Ja."], ["Yes."], ["Yes."], model)
    except DialocError as error:
        return str(error)
    return None


def check_comet(settings: TaskSettings) -> None:
    """Scores one sentence, so that a broken COMET shows before hours of training."""
    from dialoc import ranks

    program = _comet_program(settings)
    if program and (reason := ranks.from_first(partial(_comet_failure, program, settings.comet_model))):
        remedy = "COMET needs Python 3.11 and setuptools<82. Mend it, or pass --comet off."
        if settings.comet != "auto":
            raise DialocError(f"{reason} {remedy}")
        log.warning("There will be no COMET scores. %s %s", reason, remedy)


def read_task(settings: TaskSettings) -> tuple["Task", "Corpus", dict[str, Any]]:
    """The task, its corpus, and the other inputs of a run on it."""
    from dialoc.decoupling import Task

    if settings.comet not in ("auto", "off") and not shutil.which(settings.comet):
        raise DialocError(f"--comet {settings.comet}: there is no such program.")
    if settings.chat and settings.no_chat:
        raise DialocError("Give --chat or --no-chat, not both.")
    whole = read_corpus(settings)
    corpus = whole.first(settings.limit)
    options = settings.pick("dominant", "pivot", "train_pairs", "test_pairs", "seed")
    task = Task.of(corpus, chat=False if settings.no_chat else settings.chat or None, **options)
    task = replace(task, test=task.validation) if settings.evaluate_on == "validation" else task
    prompts = [task.dominant, *(task.prompt(route, "") for route in task.routes)]  # DIALOC_VARIETIES can change them
    inputs: dict[str, Any] = {"prompts": prompts}
    if program := _comet_program(settings):
        checkpoint = Path(settings.comet_model or "")
        model = remembered_digest(checkpoint) if checkpoint.is_file() else settings.comet_model
        inputs["comet"] = [files.file_digest(Path(program)), model]
    how = f"the first {len(corpus):,} of {len(whole):,} pairs" * (len(corpus) < len(whole))
    return task, replace(corpus, provenance={**corpus.provenance, TAKEN: how}), inputs


def judge_for(task: "Task", settings: TaskSettings, context: Context) -> "Judge":
    from dialoc.decoupling.evaluation import Judge

    tokenizer = context.source.tokenizer()
    task, skipped = task.suited_to(context.source, settings.max_tokens)
    pairs = {part: len(getattr(task, part)) for part in ("train", "validation", "test")}
    names = {column: task.train.variety(column).name for column in task.train.columns}
    context.run.record["skipped"] = {task.train.name: skipped}
    context.run.record |= {"pairs": pairs, "dominant": task.dominant, "names": names}
    context.run.record["chat_template"] = task.chats(tokenizer)
    if task.chats(tokenizer):
        log.info("The prompts go into %s's chat template.", context.source.name)
    elif tokenizer.chat_template and not settings.no_chat:
        log.info("%s seems to be a base model, and gets plain prompts unless you pass --chat.", context.source.name)
    if len(task.test) < _FEW_TEST_PAIRS:
        log.warning("The scores rest on only %d test pairs, so their intervals are unreliable.", len(task.test))
    return Judge(task, settings.seed)


def write_scores(
    context: Context,
    settings: TaskSettings,
    judge: "Judge",
    results: Sequence[tuple[dict[str, Any], "Evaluation"]],
    compared: Sequence[tuple[str, str]],
) -> None:
    """Each result comes with its labels: `system`, and whichever of the other leading columns it has."""
    from dialoc import ranks
    from dialoc.decoupling import chrf, comet
    from dialoc.decoupling.evaluation import stacked

    scores, outputs = stacked(results)
    program = _comet_program(settings)
    if program and ranks.own() == 0:
        try:
            texts = (outputs[column].tolist() for column in ("text", "output", "reference"))
            outputs["comet"] = comet.comet_scores(program, *texts, settings.comet_model)  # type: ignore[call-arg]
            keys = ["system", "seed", "source", "target"]
            scores = scores.merge(
                outputs.groupby(keys, dropna=False)["comet"].mean().reset_index(), how="left", on=keys
            )
        except DialocError as error:
            log.warning("There are no COMET scores. %s", error)
    context.run.record["chrf_signature"] = chrf.signature()
    context.run.write_table("scores", scores)
    context.run.write_table("outputs", outputs)
    context.run.write_table("tests", judge.compare(outputs, compared))
