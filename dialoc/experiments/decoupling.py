"""`dialoc decoupling`"""

from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, Literal

from dialoc.decoupling.options import TrainingOptions
from dialoc.errors import DialocError, check_choice
from dialoc.running import translation
from dialoc.running.analysis import Analysis, Experiment, Products
from dialoc.running.command import run_analysis
from dialoc.running.context import Context, release_model

if TYPE_CHECKING:
    import pandas as pd

    from dialoc.decoupling import Task
    from dialoc.decoupling.recipe import Recipe
    from dialoc.models.sources import ModelSource
    from dialoc.results import Run

_GEOMETRY_ROWS = 100


@dataclass(frozen=True, kw_only=True)
class _Arms(translation.TaskSettings):
    cost_only = translation.TaskSettings.cost_only | {"gradient_checkpointing", "save_every"}
    when_given = translation.TaskSettings.when_given | {"penalty_share"}

    model: tuple[str, ...] = ("gemma3-1b",)
    """Aliases, hub ids or folders."""
    arms: tuple[Literal["baseline", "online", "random", "static"], ...] = ("baseline", "online", "random")
    """Plain fine-tuning; the method; a random direction; the probe fitted only once."""
    seeds: tuple[int, ...] = (0, 1, 2)
    """Each arm runs once with each of these seeds. --seed fixes the split."""
    penalty_share: tuple[float, ...] = ()
    """The penalty's gradient as a share of the language model's, which sets lambda: by default 0.1. Of several,
    such as 0.01 0.1 1, one is chosen on validation data."""
    penalty_weight: tuple[float, ...] = ()
    """Lambda itself, which does not carry between models. --protocol paper takes 1e-4. Several values make a sweep."""
    refresh_every: tuple[int, ...] = (500,)
    """Optimizer steps between fits of the probe. Several values make a sweep."""


@dataclass(frozen=True, kw_only=True)
class Settings(TrainingOptions, _Arms):
    """Fine-tunes with and without online subspace decoupling, and says whether it helps."""


def _systems(settings: Settings) -> dict[str, "Recipe"]:
    from dialoc.decoupling.recipe import BOTH_DOSES, Recipe
    from dialoc.decoupling.systems import systems_of

    if settings.penalty_share and settings.penalty_weight:
        raise DialocError(BOTH_DOSES)
    swept = ("arm", "seed", "penalty_weight", "penalty_share", "refresh_every")
    common = Recipe(
        **{field.name: getattr(settings, field.name) for field in fields(Recipe) if field.name not in swept}
    )
    values = {"shares": settings.penalty_share, "weights": settings.penalty_weight, "refreshes": settings.refresh_every}
    return systems_of(common, settings.arms, **values)  # type: ignore[arg-type]


def _distances(settings: Settings, task: "Task", context: Context, source: "ModelSource") -> "pd.DataFrame":
    import pandas as pd

    from dialoc import probes, work
    from dialoc.activations import capture

    def compute(_: str) -> work.Step:
        rows = replace(task.test, columns={name: task.test.columns[name] for name in task.varieties})
        options = settings.pick("protocol", "max_tokens")
        acts = capture(context.model(source), rows[:_GEOMETRY_ROWS], store=False, **options)
        return work.as_step(probes.geometry(acts).distances.to_dict("list"))

    (step,) = work.steps("Measuring distances", [source.revision], compute, key=None, whole=True)
    return pd.DataFrame(work.from_step(step))


def _analyse(settings: Settings, task: "Task", context: Context) -> None:
    from dialoc.decoupling.precision import precision_for
    from dialoc.decoupling.sweep import Sweep
    from dialoc.decoupling.systems import comparisons
    from dialoc.results.frames import labelled

    judge, run = translation.judge_for(task, settings, context), context.run
    precision = precision_for(run.path, settings.precision, context.source)
    systems, seeds = _systems(replace(settings, precision=precision)), list(dict.fromkeys(settings.seeds))
    distances = []

    def measure_distances(source: "ModelSource", labels: dict[str, Any]) -> None:
        if len(judge.task.test) > 1:
            table = _distances(settings, judge.task, context, source)
            distances.append(
                labelled(table, system=labels["system"], seed=labels.get("seed")).astype({"seed": "Int64"})
            )

    sweep = Sweep(
        context.source,
        judge.task,
        systems,
        seeds,
        folder_of=lambda name, seed: run.claim(name) / f"seed-{seed}",
        open_model=context.model,
        release_model=release_model,
        # Scores on the pairs that chose the dose are corrected for the whole sweep, which needs every dose.
        every_dose=not settings.penalty_share or settings.evaluate_on == "validation",
        resampling_seed=settings.seed,
    )
    sweep.run()
    results = sweep.on_test(judge, measure_distances)
    packed = {progress.packed for progress in sweep.runs.values()} - {None}  # format 1 did not record it
    run.record["training"] = {"precision": precision, "packed": all(packed) if packed else None}
    for name, table in sweep.tables().items():
        run.write_table(name, table)
    if distances:
        run.write_table("distances", *distances)
    scored = {name: systems[name] for name in sweep.scored}
    translation.write_scores(context, settings, judge, results, comparisons(scored))


def prepare(settings: Settings) -> Experiment:
    from dialoc import ranks

    for recipe, seed in product(_systems(settings).values(), settings.seeds):
        replace(recipe, seed=seed)  # a recipe checks itself
    if settings.remote or settings.device_map:
        raise DialocError("Fine-tuning takes neither --remote nor --device-map. For several GPUs, use a launcher.")
    if settings.dtype == "float16":
        raise DialocError("Weights in float16 cannot be trained. Use --precision float16, which keeps them in float32.")
    task, corpus, inputs = translation.read_task(settings)

    def check(context: Context) -> None:
        from dialoc.models.torch_hooks import watchable

        for name in settings.points:
            check_choice("hook point", name, watchable(context.source.n_layers))
        if context.source.base and settings.lora_rank:
            raise DialocError("The model is itself an adapter, so a new one would not load on it. Train all weights.")
        translation.check_comet(settings)

    # The number of processes multiplies the examples in a step, so it is part of what the run is.
    inputs["processes"] = ranks.count()
    if settings.precision == "auto" and settings.device != "auto":  # the device then chooses the precision
        inputs["kind of device"] = settings.device.partition(":")[0]
    copies = 1 if settings.lora_rank else 4  # the weights, their gradients and Adam's two moments
    return Experiment(settings, [corpus], partial(_analyse, settings, task), check, inputs, copies)


def _products(run: "Run") -> Products:
    """The first seed's models, and the test pairs from the dominant variety (or the pivot) into each other one."""
    from dialoc.contrasts import Contrast, Pair

    scores, outputs, names = run.table("scores"), run.table("outputs"), run.record["names"]
    seed = run.settings["seeds"][0]
    systems = scores["system"][scores["seed"].eq(seed).fillna(False)].unique()
    sides = {
        target: rows.drop_duplicates("pair_id").set_index("pair_id")["reference"]
        for target, rows in outputs.groupby("target", sort=False)
    }
    dominant, contrasts = run.record["dominant"], []
    for number, other in enumerate([name for name in sides if name != dominant], 1):
        languages = {"lang_a": names[dominant], "lang_b": names[other]}
        pairs = [Pair(text, sides[other][key], key, **languages) for key, text in sides[dominant].items()]
        contrasts.append(Contrast("held-out" if len(sides) == 2 else f"held-out-{number}", pairs))
    return Products([run.path / system / f"seed-{seed}" / "model" for system in systems], contrasts)


ANALYSIS = Analysis(
    name="decoupling",
    purpose="fine-tune with and without subspace decoupling, and say whether it helps",
    settings=Settings,
    prepare=prepare,
    view="dialoc.decoupling.view",
    method_version=7,
    changed_defaults=("penalty_weight",),
    trains=True,
    products=_products,
)
main = partial(run_analysis, ANALYSIS)

if __name__ == "__main__":
    main()
