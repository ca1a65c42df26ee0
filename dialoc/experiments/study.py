"""`dialoc study`"""

from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tyro.conf import Positional

from dialoc.errors import DialocError
from dialoc.running import command, console
from dialoc.running.settings import CorpusSettings, ModelSettings, Switch
from dialoc.running.shell import flag_with

if TYPE_CHECKING:
    from dialoc.running.study_file import Study

_WITHOUT_A_FILE = ["corpus", "varieties", "by", "chat", "answer", "choices", "template", "shots", "label_base"]
_WITHOUT_A_FILE += ["sae", "remedies", "fine_tune"]


@dataclass(frozen=True)
class Settings:
    """Goes from sentence pairs to a report: give --contrast and --model, or a TOML file that lists the analyses."""

    file: Positional[Path | None] = None
    """A study file. Without one, the five questions are asked in order."""
    dry_run: Switch = False
    """Check everything and list the work, with its memory. No weights are loaded."""
    out: Path | None = None
    """The folder for the runs and the report, in place of a file's."""
    model: tuple[str, ...] = ()
    """Aliases, hub ids or folders, in place of a file's."""
    contrast: tuple[str, ...] = ()
    """Files of pairs (CSV, TSV, xlsx, JSONL, JSON) or starter sets, in place of a file's."""
    corpus: str | None = None
    """Without a file, and in place of --contrast: a table with a column for each of several varieties."""
    varieties: tuple[str, ...] = ()
    """Without a file: that corpus's columns. The others are set against its dominant variety, or else the first."""
    by: str | None = None
    """Without a file: a column that puts each pair in a group, such as its feature."""
    limit: int | None = None
    """Use only the first N rows, in place of a file's limits."""
    sample: int | None = None
    """Use N pairs, drawn at random. Without a file the default is 60 to 200, and passes over long sentences."""
    chat: Switch = False
    """Without a file: put each text in as the user's turn of a chat."""
    answer: str | None = None
    """Without a file: the column of right answers for a task. By default one called answer or label."""
    choices: tuple[str, ...] = ()
    """Without a file: the task's choices. By default the distinct answers, if there are at most ten."""
    template: tuple[str, ...] = ()
    """Without a file: the task's prompts, in which {text} marks the sentence's place, and {NAME} a column's."""
    shots: int = 0
    """Without a file: how many answered pairs to put before each of the task's prompts."""
    label_base: Literal[0, 1] | None = None
    """Without a file: the task's labels are the choices' numbers, counted from this."""
    sae: Switch = False
    """Without a file: also train a sparse autoencoder. It takes several times as long as the rest."""
    remedies: Switch = False
    """Without a file: also compare the ways to make the model write side b. It takes longer than the rest."""
    fine_tune: Switch = False
    """Without a file: also fine-tune with decoupling at three doses. It takes hours on a CPU."""


def _as_tuple(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) else (value,)


def _from_file(settings: Settings, path: Path) -> "Study":
    from dialoc.running.study_file import as_run, read_study

    if misplaced := [name for name in _WITHOUT_A_FILE if getattr(settings, name) != getattr(Settings, name)]:
        raise DialocError(f"--{misplaced[0].replace('_', '-')} is for a study without a file. Put that into {path}.")
    names = ("model", "contrast", "limit", "sample")
    given = {name: value for name in names if (value := getattr(settings, name)) not in (None, ())}
    study = read_study(path, given)
    flags = {**given, "out": settings.out} if settings.out else given
    words = [word for name, value in flags.items() for word in flag_with(name, *_as_tuple(value))]
    return replace(study, out=settings.out or study.out, file=as_run(path, *words))


def _guided(settings: Settings, out: Path) -> "Study":
    from dialoc import ranks
    from dialoc.contrasts import Contrast
    from dialoc.report.page import check_replaceable
    from dialoc.report.soundness import soundness
    from dialoc.results.sides import Sides
    from dialoc.running import guided, inputs
    from dialoc.running.study_file import FILE, parse_study, study_in

    check_replaceable(out / "report.html")
    filled = replace(settings, out=out, model=settings.model or ModelSettings.model)
    wishes = guided.Wishes(**{field.name: getattr(filled, field.name) for field in fields(guided.Wishes)})
    if wishes.corpus:
        by_file = guided.contrast_files(
            inputs.read_corpus(CorpusSettings(corpus=wishes.corpus, varieties=settings.varieties)), out
        )
        ranks.from_first(lambda: list(map(Contrast.save, by_file.values(), by_file)))
        wishes = replace(wishes, contrast=list(by_file))
    contrasts = inputs.read_contrasts(wishes.contrast, wishes.limit)
    tables, path = guided.study_for(wishes, contrasts), out / FILE
    study = parse_study(tables, path, {})
    audited = {contrast.name: inputs.described(contrast, inputs.WHOLE_FILE_ROWS) for contrast in contrasts}
    for name, about in audited.items():
        console.show_answer(soundness(about, Sides.of(name, about["languages"])))
    if not settings.dry_run:
        ranks.from_first(lambda: guided.write_study(tables, path))
        console.out.print(f"The study file that repeats this: {path}")
    return replace(study, audited=audited, efforts=guided.EFFORTS, file=study_in(out))


def run(settings: Settings) -> None:
    from dialoc.running.inputs import contrast_name
    from dialoc.running.studies import holding, run_study

    if not (settings.file or settings.contrast or settings.corpus):
        raise DialocError("Give --contrast FILE and --model MODEL, or a study file.")
    if (settings.contrast or settings.by or settings.dry_run) if settings.corpus else settings.varieties:
        raise DialocError("--corpus and its --varieties go with none of --contrast, --by and --dry-run.")
    from_file = _from_file(settings, settings.file) if settings.file else None
    out = (
        from_file.out
        if from_file
        else settings.out or Path("runs", contrast_name(settings.corpus or settings.contrast[0]))
    )
    with nullcontext() if settings.dry_run else holding(out):
        run_study(from_file or _guided(settings, out), dry_run=settings.dry_run)


main = partial(command.execute, "study", Settings, run)

if __name__ == "__main__":
    main()
