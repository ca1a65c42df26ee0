"""`dialoc decoupling`"""

from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, Literal

from dialoc.errors import DialocError, check_choice
from dialoc.running import translation
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.command import run_analysis
from dialoc.running.context import Context, release_model
from dialoc.running.settings import Switch

if TYPE_CHECKING:
    from dialoc.decoupling import Task
    from dialoc.decoupling.recipe import Recipe

_GEOMETRY_ROWS = 100
_TRAINING_TABLES = ("steps", "refreshes", "tracking", "validation")


@dataclass(frozen=True, kw_only=True)
class Settings(translation.TaskSettings):
    """Fine-tunes with and without online subspace decoupling, and says whether it helps."""

    cost_only = translation.TaskSettings.cost_only | {"gradient_checkpointing", "save_every"}

    model: tuple[str, ...] = ("gemma3-1b",)
    """Aliases, hub ids or folders."""
    arms: tuple[Literal["baseline", "online", "random", "static"], ...] = ("baseline", "online", "random")
    """Plain fine-tuning; the method; a random direction; the probe fitted only once."""
    seeds: tuple[int, ...] = (0, 1, 2)
    """Each arm runs once with each of these seeds. --seed fixes the split."""
    penalty_weight: tuple[float, ...] = (1e-4,)
    """Lambda. Several values make a sweep."""
    refresh_every: tuple[int, ...] = (500,)
    """Optimizer steps between fits of the probe. Several values make a sweep."""
    penalty_tokens: Literal["all", "not-first", "target"] = "all"
    """The tokens to penalise."""
    subspace: Literal["direction", "span"] = "direction"
    """The probe's one direction, or the whole span of its weights, as in the paper's table 9."""
    points: tuple[str, ...] = ()
    """The hook points to mix; by default the first block's input and every block's output."""
    learning_rate: float = 5e-5
    """For AdamW. It falls linearly to 0."""
    batch_size: int = 1
    """Examples in one pass on one device."""
    accumulate: int = 4
    """Passes in one optimizer step."""
    epochs: int = 10
    """The most epochs."""
    max_steps: int | None = None
    """The most optimizer steps, in place of --epochs."""
    patience: int = 3
    """Stop after this many epochs in which the validation loss fell by less than --threshold."""
    threshold: float = 0.01
    lora_rank: int | None = None
    """Train a LoRA adapter of this rank on every linear layer, instead of all weights."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Mixed precision. auto is bfloat16 on a GPU that has it."""
    gradient_checkpointing: Switch = False
    """Trade time for memory."""
    save_every: int = 200
    """Optimizer steps between the checkpoints that a killed run resumes from."""
    probe_sentences: int = 1000
    """The most training sentences of each class for the probe."""
    track_sentences: int = 100
    """Sentences of each variety for tracking codelength, angles and projections at each refresh. 0 turns it off."""


def _recipes(settings: Settings) -> dict[str, "Recipe"]:
    """By the name of the system's folder. A sweep adds its values to the name."""
    from dialoc.decoupling.recipe import Recipe

    swept = ("arm", "seed", "penalty_weight", "refresh_every")
    common = {field.name: getattr(settings, field.name) for field in fields(Recipe) if field.name not in swept}
    recipes: dict[str, Recipe] = {}
    for arm, weight, every in product(settings.arms, settings.penalty_weight, settings.refresh_every):
        name: str = arm
        if arm != "baseline" and len(settings.penalty_weight) > 1:
            name += f"-lambda{weight:g}"
        if arm in ("online", "random") and len(settings.refresh_every) > 1:
            name += f"-refresh{every}"
        recipes.setdefault(
            name, Recipe(arm=arm, penalty_weight=weight * (arm != "baseline"), refresh_every=every, **common)
        )
    return recipes


def _comparisons(recipes: dict[str, "Recipe"]) -> list[tuple[str, str]]:
    pairs = [(name, control) for name in ("untuned", *recipes) for control in ("copy", "untuned") if name != control]
    for (name, own), (control, other) in product(recipes.items(), repeat=2):
        matched = other.penalty_weight == own.penalty_weight and (
            own.arm == "static" or other.refresh_every == own.refresh_every
        )
        if name != control and (
            other.arm == "baseline" or (other.arm == "random" and matched and own.arm != "baseline")
        ):
            pairs.append((name, control))
    return pairs


def _analyse(settings: Settings, task: "Task", context: Context) -> None:
    import pandas as pd

    from dialoc import probes
    from dialoc.activations import capture
    from dialoc.decoupling.training import train_source
    from dialoc.models.sources import resolve

    judge = translation.judge_for(task, settings, context)
    task, recipes = judge.task, _recipes(settings)
    results = [({"system": "copy", "arm": "copy"}, judge.copying())]
    tables: dict[str, list[pd.DataFrame]] = {name: [] for name in (*_TRAINING_TABLES, "distances")}

    def measure(measured: Any, labels: dict[str, Any]) -> None:
        model = context.model(measured)
        results.append((labels, judge.translating(model, key=measured.revision)))
        if len(task.test) > 1:
            rows = replace(task.test, columns={name: task.test.columns[name] for name in task.varieties})
            acts = capture(model, rows[:_GEOMETRY_ROWS], store=False, **settings.pick("protocol", "max_tokens"))
            distances = probes.geometry(acts).distances
            tables["distances"].append(distances.assign(system=labels["system"], seed=labels.get("seed")))

    measure(context.source, {"system": "untuned", "arm": "untuned"})
    for seed, (name, recipe) in product(dict.fromkeys(settings.seeds), recipes.items()):
        folder = context.run.claim(name) / f"seed-{seed}"
        release_model()
        progress = train_source(context.source, task, replace(recipe, seed=seed), folder)
        for table in _TRAINING_TABLES:
            tables[table].append(pd.DataFrame(getattr(progress, table)).assign(system=name, seed=seed))
        labels = {"system": name, "arm": recipe.arm, "seed": seed, "penalty_weight": recipe.penalty_weight}
        labels["refresh_every"] = recipe.refresh_every if recipe.arm in ("online", "random") else None
        labels["validation_loss"] = min(row["validation_loss"] for row in progress.validation)
        options = settings.pick("device", "dtype", "trust_remote_code")
        measure(resolve(str(folder.absolute() / "model"), **options), labels)
    for name, frames in tables.items():
        if any(map(len, frames)):
            table = pd.concat(frames, ignore_index=True).astype({"seed": "Int64"})
            context.run.write_table(name, table[["system", "seed", *table.columns.drop(["system", "seed"])]])
    translation.write_scores(context, settings, judge, results, _comparisons(recipes))


def prepare(settings: Settings) -> Experiment:
    from dialoc import ranks

    for recipe, seed in product(_recipes(settings).values(), settings.seeds):
        replace(recipe, seed=seed)  # a recipe checks itself
    if settings.remote or settings.device_map:
        raise DialocError("Fine-tuning takes neither --remote nor --device-map. For several GPUs, use a launcher.")
    if settings.dtype == "float16":
        raise DialocError("Weights in float16 cannot be trained. Use --precision float16, which keeps them in float32.")
    if settings.device.startswith("cuda:") and settings.device != "cuda:0" and ranks.count() == 1:
        raise DialocError("Trainer uses the first visible GPU. Choose one with CUDA_VISIBLE_DEVICES.")
    task, corpus, inputs = translation.read_task(settings)

    def check(context: Context) -> None:
        from dialoc.models.torch_hooks import watchable

        for name in settings.points:
            check_choice("hook point", name, watchable(context.source.n_layers))
        if context.source.base and settings.lora_rank:
            raise DialocError("The model is itself an adapter, so a new one would not load on it. Train all weights.")

    # The number of processes multiplies the examples in a step, so it is part of what the run is.
    inputs["processes"] = ranks.count()
    if settings.precision == "auto" and settings.device != "auto":  # the device then chooses the precision
        inputs["kind of device"] = settings.device.partition(":")[0]
    copies = 1 if settings.lora_rank else 4  # the weights, their gradients and Adam's two moments
    return Experiment(settings, [corpus], partial(_analyse, settings, task), check, inputs, copies)


ANALYSIS = Analysis(
    name="decoupling",
    purpose="fine-tune with and without subspace decoupling, and say whether it helps",
    settings=Settings,
    prepare=prepare,
    view="dialoc.results.decoupling",
    method_version=3,
    trains=True,
)
main = partial(run_analysis, ANALYSIS)

if __name__ == "__main__":
    main()
