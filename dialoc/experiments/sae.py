"""`dialoc sae`"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Literal

from dialoc import files, ranks, work
from dialoc.errors import DialocError, check_index, check_positive
from dialoc.running import inputs
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.command import run_analysis
from dialoc.running.context import Context
from dialoc.running.settings import ContrastSettings, Switch


@dataclass(frozen=True, kw_only=True)
class Settings(ContrastSettings):
    """Trains a sparse autoencoder, checks that it is worth reading, and finds the features that mark a side."""

    layer: int | None = None
    """Train on this block's output; by default about 70% deep."""
    point: str | None = None
    """Or on any hook point, such as blocks.20.hook_mlp_out."""
    sae: str | None = None
    """Skip training, and use an SAE's folder or a pretrained RELEASE:SAE_ID of SAELens."""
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


def _point(settings: Settings, context: Context) -> str:
    from dialoc.models.points import point

    layer = round(0.73 * (context.source.n_layers - 1)) if settings.layer is None else settings.layer
    check_index("layer", layer, context.source.n_layers)
    return settings.point or point(layer)


def prepare(settings: Settings) -> Experiment:
    from dialoc import sae as saes
    from dialoc.activations.store import fingerprint
    from dialoc.contrasts import read_sentences
    from dialoc.contrasts.holdout import hold_out
    from dialoc.contrasts.sharing import sentence_key
    from dialoc.running.progress import ProgressRunner
    from dialoc.sae.loading import check_width
    from dialoc.sae.training import trained_on

    if settings.point and settings.layer is not None:
        raise DialocError("Give --layer or --point, not both.")
    check_positive(top=settings.top, read=settings.read)
    settings = replace(
        settings, architecture=settings.architecture or ("relu" if settings.protocol == "paper" else "topk")
    )
    names = ("architecture", "width", "k", "epochs", "learning_rate", "batch_size", "pooling", "seed")
    recipe = saes.Recipe(**settings.pick(*names))
    contrasts = inputs.read_contrasts(settings.contrast, settings.limit)
    inputs.check_enough(contrasts, 5, "An SAE's analysis")
    splits, data = hold_out(contrasts, settings.held_out, settings.seed), inputs.described(*contrasts)
    training, held_out = (
        [text for split in splits for p in split[n] if not p.defect for text in (p.text_a, p.text_b)] for n in (0, 1)
    )
    if not (training and held_out):
        raise DialocError("These pairs share too many sentences or documents to hold some out. Raise --limit.")
    reserved = {sentence_key(text) for text in held_out}
    for path in settings.text:
        extra = read_sentences(path)
        training += [text for text in extra.texts if sentence_key(text) not in reserved]
        data[str(path)] = {"sha256": files.digest(extra.texts), "rows": len(extra.texts)}
    given = saes.load(settings.sae) if settings.sae else None
    if given is not None:
        seen = trained_on(Path(str(settings.sae)))
        if seen:  # its own training has decided what is held out
            texts = [*training, *held_out]
            held_out = [text for text in texts if sentence_key(text) not in seen]
            training = [text for text in texts if sentence_key(text) in seen]
        if not held_out:
            raise DialocError(f"{settings.sae} was trained on all of these sentences, so its quality cannot be judged.")
        data["sae"] = {"sha256": fingerprint(given.state_dict()).hex(), "rows": given.cfg.d_sae, "provenance": {}}

    def check(context: Context) -> None:
        point, d_model = _point(settings, context), context.source.config.get_text_config().hidden_size
        if given is not None:
            own = given.cfg.metadata.hook_name
            if (settings.point or settings.layer is not None) and point != own:
                raise DialocError(f"The SAE is for {own}, not {point}. Leave out --layer and --point.")
            if "resid" in own:
                check_width(given, d_model)
        for feature in settings.features:
            check_index("feature", feature, given.cfg.d_sae if given is not None else settings.width or 8 * d_model)

    def analyse(context: Context) -> None:
        from dialoc.models.pairs import report_skipped

        model, run, store = context.model(), context.run, not settings.no_store
        limit = min(settings.max_tokens, model.max_positions or settings.max_tokens)
        long = {text: f"over {limit} tokens" for text in [*training, *held_out] if len(model.tokenize(text)) > limit}
        fitting, testing = ([text for text in part if text not in long] for part in (training, held_out))
        report_skipped("The SAE's text", long, len(fitting) + len(testing) if testing else 0)
        if given is None:
            sae = saes.train(model, fitting, _point(settings, context), run.claim("sae"), recipe, store=store)
        else:
            sae = given.to(model.device)
        run.record["point"] = sae.cfg.metadata.hook_name
        quality = saes.quality(model, sae, testing, trained_on=fitting, seed=settings.seed, store=store)
        run.write_table("quality", quality.to_frame())

        options = settings.pick("max_tokens") | {"store": store}
        results = [saes.differences(model, sae, contrast, seed=settings.seed, **options) for contrast in contrasts]
        run.record["skipped"] = {each.contrast: each.skipped for each in results}
        run.record["skipped"]["text"] = {text[:80]: why for text, why in long.items()}
        run.write_table("features", *(each.to_frame() for each in results))
        run.write_table("differences", *(each.summary() for each in results))
        run.write_table("overlap", saes.feature_overlap(results, top=settings.top))

        features = list(settings.features)
        for each, measure in product(results, ("effect_size", "difference")):
            features += list(each.table[measure].abs().nlargest(settings.read).index)
        readings = saes.read_features(model, sae, contrasts, features, **options)
        for name in ("tokens", "sentences", "sides"):
            run.write_table(f"feature_{name}", getattr(readings, name))

    def analyse_alone(context: Context) -> None:
        """One process is enough for an SAE of this size."""
        with work.using(ProgressRunner()):
            ranks.from_first(lambda: analyse(context))

    return Experiment("sae", settings, data, analyse_alone, check)


ANALYSIS = Analysis("sae", "train a sparse autoencoder, and read the features that mark a side", Settings, prepare)
main = partial(run_analysis, ANALYSIS)

if __name__ == "__main__":
    main()
