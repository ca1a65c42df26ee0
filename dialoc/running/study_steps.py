"""A study's steps: each entry on each model. Some can be planned only once earlier ones have run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dialoc import ranks
from dialoc.contrasts import Contrast
from dialoc.registry import analyses
from dialoc.results import Run
from dialoc.results.sides import sides_in
from dialoc.running.advice import found_for, model_argument
from dialoc.running.inputs import contrast_name
from dialoc.running.planning import Job
from dialoc.running.study_file import Entry


@dataclass(frozen=True)
class Step:
    entry: Entry
    model: str  # as the user named it
    name: str  # the model's, short
    location: str
    job: Job | None = None  # None: it depends on an earlier answer

    @property
    def label(self) -> str:
        return f"{self.entry.label} on {self.name}"

    @property
    def condition(self) -> str:
        return f'if "{self.entry.needs or self.entry.unless}" is {"found" if self.entry.needs else "not found"}'


def narrowed(step: Step, earlier: Sequence[Run], failed: Sequence[str]) -> tuple[Entry | None, str]:
    """The entry on the contrasts that meet its condition, if any do; and why the others are left out.

    `failed` has the labels of the tables above it that failed on its model. What they might have found is unknown.
    """
    entry, claim = step.entry, str(step.entry.needs or step.entry.unless)
    testing = [run for run in earlier if claim in set(run.findings()["claim"])]
    found = {name for run in testing for name in found_for(run, claim)}
    tested = {name for run in testing for name in run.datasets}
    unknown = [name for name in entry.settings.contrast if failed and contrast_name(name) not in tested]
    known = [name for name in entry.settings.contrast if name not in unknown]
    kept = tuple(name for name in known if (contrast_name(name) in found) == bool(entry.needs))
    left_out, reason = [contrast_name(name) for name in known if name not in kept], ""
    if left_out and entry.needs:  # with `unless`, another entry has taken its place
        sides = {name: named for run in testing for name, named in sides_in(run).items()}
        if claim == "follows cue" and all(name in sides for name in left_out):
            varieties = " or ".join(sides[name].b if sides[name].are_named else sides[name].title for name in left_out)
            reason = f"skipped, since these pairs do not show that {step.name} follows a cue in {varieties}."
        else:
            reason = f'skipped, since "{claim}" was not found for {", ".join(left_out)} in {step.name}.'
    if unknown:
        which = f" for {', '.join(map(contrast_name, unknown))}" if known else ""
        reason = f"not measured{which}, since {' and '.join(failed)} failed.{f' Others were {reason}' * bool(reason)}"
    settings = replace(entry.settings, model=(step.model,), contrast=kept) if kept else None
    return settings and Entry(entry.label, entry.experiment, settings), reason


def on_products(entry: Entry, made: Run, label: str, folder: Path) -> Entry:
    """`entry` on a run's untuned model and on those that the run trained."""
    products = analyses()[made.experiment].products(made)
    settings = replace(entry.settings, model=(model_argument(made), *map(str, products.models)))
    if hasattr(settings, "contrast") and not entry.names_contrast:
        paths = [folder / "held-out" / made.path.name / f"{contrast.name}.jsonl" for contrast in products.contrasts]
        ranks.from_first(lambda: list(map(Contrast.save, products.contrasts, paths)))
        settings = replace(settings, contrast=tuple(map(str, paths)))
    return replace(entry, label=label, settings=settings, after=None)
