"""`dialoc sae`"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, Literal

from dialoc import ranks, work
from dialoc.contrasts import Contrast
from dialoc.errors import DialocError, check_index, check_positive
from dialoc.pins import pinned
from dialoc.protocols import protocol_of
from dialoc.running import inputs
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.command import run_analysis
from dialoc.running.context import Context
from dialoc.running.settings import ContrastSettings, Switch

_RECIPE = ("architecture", "width", "k", "epochs", "learning_rate", "batch_size", "pooling")


@dataclass(frozen=True, kw_only=True)
class Settings(ContrastSettings):
    """Trains a sparse autoencoder, checks that it is worth reading, and finds the features that mark a side."""

    by_content = ContrastSettings.by_content | {"sae", "text"}
    when_given = ContrastSettings.when_given | {"any_model"}

    layer: int | None = None
    """Train on this block's output; by default about 70% deep."""
    point: str | None = None
    """Or on any hook point, such as blocks.20.hook_mlp_out."""
    sae: str | None = None
    """Skip training, and use an SAE's folder or a pretrained RELEASE:SAE_ID of SAELens."""
    any_model: Switch = False
    """Use that SAE though it was trained on another model, such as the one that this was fine-tuned from."""
    text: tuple[Path, ...] = ()
    """More text to train on: files with a sentence a line."""
    architecture: Literal["topk", "batchtopk", "jumprelu", "relu"] | None = None
    """By default topk. relu is the paper's recipe, and the default of --protocol paper."""
    width: int | None = None
    """The number of features; by default 8 times the activation's width."""
    k: int = 64
    """Active features for each token."""
    epochs: int | None = None
    """By default 12, or 30 for relu."""
    learning_rate: float | None = None
    """By default 1e-3, or 3e-4 for relu."""
    batch_size: int = 512
    pooling: Literal["tokens", "mean"] = "tokens"
    """Train on single tokens, or on sentence means as in the paper's section 3.4."""
    held_out: float = 0.2
    """The share of pairs that is kept from training, to measure quality on."""
    top: int = 100
    """How many top features of two contrasts to compare."""
    read: int = 5
    """Read this many features of each contrast by difference, and as many by effect size."""
    features: tuple[int, ...] = ()
    """Read these features too."""
    no_store: Switch = False
    """Neither read nor write the activation store."""

    def unused(self) -> set[str]:
        """The protocol only chooses the default architecture."""
        if self.sae:
            return {"protocol", "layer", "point", *_RECIPE}
        return {"protocol", "k"} if self.architecture == "relu" else {"protocol"}


def _point(settings: Settings, context: Context) -> str:
    from dialoc.models.points import point

    layer = round(0.73 * (context.source.n_layers - 1)) if settings.layer is None else settings.layer
    check_index("layer", layer, context.source.n_layers)
    return settings.point or point(layer)


def _recipe(settings: Settings) -> Any:
    from dialoc.sae import Recipe

    return Recipe(**settings.pick(*_RECIPE, "seed"))


def _split_texts(contrasts: list[Contrast], extra: list[str], settings: Settings) -> tuple[list[str], list[str]]:
    """The sentences to train on, and those to judge the SAE on."""
    from dialoc.contrasts.holdout import hold_out
    from dialoc.contrasts.sharing import sentence_key

    def texts_of(parts: Iterable[Contrast]) -> list[str]:
        return [text for part in parts for pair in part if not pair.defect for text in (pair.text_a, pair.text_b)]

    training, held_out = map(texts_of, zip(*hold_out(contrasts, settings.held_out, settings.seed), strict=True))
    if not (training and held_out):
        raise DialocError("These pairs share too many sentences or documents to hold some out. Raise --limit.")
    reserved = set(map(sentence_key, held_out))
    training += [text for text in extra if sentence_key(text) not in reserved]
    if settings.sae:
        from dialoc.sae.training import trained_on

        if seen := trained_on(Path(settings.sae)):  # its own training has decided what is held out
            texts = [*training, *held_out]
            held_out = [text for text in texts if sentence_key(text) not in seen]
            training = [text for text in texts if sentence_key(text) in seen]
    if not held_out:
        raise DialocError(f"{settings.sae} was trained on all of these sentences, so its quality cannot be judged.")
    return training, held_out


def prepare(settings: Settings) -> Experiment:
    from dialoc.contrasts import read_sentences

    if settings.point and settings.layer is not None:
        raise DialocError("Give --layer or --point, not both.")
    check_positive(top=settings.top, read=settings.read)
    settings = replace(settings, architecture=settings.architecture or protocol_of(settings.protocol).sae_architecture)
    contrasts = inputs.contrasts_for(settings)
    inputs.check_enough(contrasts, 5, "An SAE's analysis")
    more_text = [pinned(read_sentences, path).texts for path in settings.text]
    others = {f"text {number}": texts for number, texts in enumerate(more_text, 1)}
    if settings.sae:
        others["sae files"] = inputs.sae_content(settings.sae)

    @cache
    def loaded() -> tuple[Any, list[str], list[str]]:
        """The SAE that was given, if any, and the texts."""
        from dialoc.sae import load

        given = load(settings.sae, any_model=settings.any_model) if settings.sae else None
        return given, *_split_texts(contrasts, [text for texts in more_text for text in texts], settings)

    def check(context: Context) -> None:
        from dialoc.sae.loading import check_width

        _recipe(settings)  # a recipe checks itself
        given, _, _ = loaded()
        point, d_model = _point(settings, context), context.source.config.get_text_config().hidden_size
        if given is not None:
            trained_at = given.cfg.metadata.hook_name
            if (settings.point or settings.layer is not None) and point != trained_at:
                raise DialocError(f"The SAE is for {trained_at}, not {point}. Leave out --layer and --point.")
            if "resid" in trained_at:
                check_width(given, d_model)
        for feature in settings.features:
            check_index("feature", feature, given.cfg.d_sae if given is not None else settings.width or 8 * d_model)

    def analyse(context: Context) -> None:
        from dialoc import sae as saes
        from dialoc.models.pairs import UNREADABLE, report_skipped, token_limit

        given, training, held_out = loaded()
        model, run, store = context.model(), context.run, not settings.no_store
        limit = token_limit(model, settings.max_tokens)
        lengths = {text: len(model.encoder.own(model.encoder.whole([text])[0])) for text in [*training, *held_out]}
        unusable = {text: f"over {limit} tokens" for text, length in lengths.items() if length > limit}
        unusable |= {text: UNREADABLE for text in lengths if not model.encoder.can_read(text)}
        fitting, testing = ([text for text in part if text not in unusable] for part in (training, held_out))
        report_skipped("The SAE's text", unusable, len(fitting) + len(testing) if testing else 0)
        if given is None:
            sae = saes.train(
                model, fitting, _point(settings, context), run.claim("sae"), _recipe(settings), store=store
            )
        else:
            sae = given.to(model.device)
        run.record["point"] = sae.cfg.metadata.hook_name
        quality = saes.quality(model, sae, testing, trained_on=fitting, seed=settings.seed, store=store)
        run.write_table("quality", quality.to_frame())

        options = settings.pick("max_tokens", store=store)
        results = [saes.differences(model, sae, contrast, seed=settings.seed, **options) for contrast in contrasts]
        run.record_results(results, "skipped")
        run.record["skipped"]["text"] = {text[:80]: why for text, why in unusable.items()}
        run.write_table("features", *(each.to_frame() for each in results))
        run.write_table("differences", *(each.summary() for each in results))
        run.write_results(results, "held_out")
        run.write_table("overlap", saes.feature_overlap(results, top=settings.top))

        features = list(settings.features)
        for each, measure in product(results, ("effect_size", "difference")):
            features += list(each.table[measure].abs().nlargest(settings.read).index)
        readings = saes.read_features(model, sae, contrasts, features, **options)
        for name in ("tokens", "sentences", "sides"):
            run.write_table(f"feature_{name}", getattr(readings, name))

    def analyse_alone(context: Context) -> None:
        """One process is enough for an SAE of this size."""
        from dialoc.running.progress import ProgressRunner

        with work.using(ProgressRunner()):
            ranks.from_first(lambda: analyse(context))

    return Experiment(settings, contrasts, analyse_alone, check, others)


ANALYSIS = Analysis(
    name="sae",
    purpose="train a sparse autoencoder, and read the features that mark a side",
    settings=Settings,
    prepare=prepare,
    view="dialoc.sae.view",
    method_version=6,
)
main = partial(run_analysis, ANALYSIS)

if __name__ == "__main__":
    main()
