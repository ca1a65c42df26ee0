"""`dialoc heads`"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Literal

from dialoc.errors import DialocError, check_index, check_positive
from dialoc.running import inputs
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.command import run_analysis
from dialoc.running.context import Context
from dialoc.running.settings import ContrastSettings


@dataclass(frozen=True, kw_only=True)
class Settings(ContrastSettings):
    """Runs DIA-LOC's P5: how much a last-layer probe loses when each attention head is ablated."""

    method: Literal["screen", "exact"] | None = None
    """screen (the default) ranks all heads by gradient and ablates the best on held-out pairs. exact (the default
    of --protocol paper) ablates every head."""
    limit: int | None = None
    """Use only the first N pairs: by default 30, or 60 for the screen, which holds half of them out."""
    ablation: Literal["zero", "mean"] | None = None
    """By default the mean, or zero under --protocol paper."""
    top: int = 15
    """How many heads the screen ablates exactly."""
    layers: tuple[int, ...] = ()
    """Only these layers."""
    heads: tuple[int, ...] = ()
    """Only these heads of each layer, with --method exact."""


def prepare(settings: Settings) -> Experiment:
    from dialoc.contrasts.holdout import hold_out

    paper = settings.protocol == "paper"
    method = settings.method or ("exact" if paper else "screen")
    halves = 2 if method == "screen" else 1
    ablation = settings.ablation or ("zero" if paper else "mean")
    settings = replace(settings, method=method, limit=settings.limit or 30 * halves, ablation=ablation)
    check_positive(top=settings.top)
    if settings.remote and method == "screen":
        raise DialocError("The screen needs gradients, which --remote does not give. Use --method exact.")
    if settings.heads and method == "screen":
        raise DialocError("--heads needs --method exact.")
    contrasts = inputs.read_contrasts(settings.contrast, settings.limit)
    inputs.check_enough(contrasts, 5 * halves, f"--method {method}, with its 5 folds,")

    def check(context: Context) -> None:
        for layer in settings.layers:
            check_index("layer", layer, context.source.n_layers)
        for head in settings.heads:
            check_index("head", head, context.source.config.get_text_config().num_attention_heads)

    def analyse(context: Context) -> None:
        import pandas as pd

        from dialoc.probes import heads

        model = context.model()
        layers = settings.layers or model.layers_with("head")
        options = settings.pick("protocol", "ablation", "seed", "max_tokens")
        if method == "screen":
            effects = [
                heads.screen_heads(model, first, held_out=second, top=settings.top, layers=layers, **options)
                for first, second in hold_out(contrasts, 0.5, settings.seed)
            ]
        else:
            chosen = list(product(layers, settings.heads or range(model.n_heads)))
            effects = [heads.ablate_heads(model, contrast, heads=chosen, **options) for contrast in contrasts]
        context.run.record["skipped"] = {each.contrast: each.skipped for each in effects}
        context.run.write_table("heads", *(each.to_frame() for each in effects))
        clean = [(each.contrast, each.clean_accuracy, each.clean_margin, each.pairs) for each in effects]
        context.run.write_table("clean", pd.DataFrame(clean, columns=["contrast", "accuracy", "margin", "pairs"]))
        if len(effects) > 1:
            context.run.write_table("overlap", heads.head_overlap(effects))

    return Experiment("heads", settings, inputs.described(*contrasts), analyse, check)


ANALYSIS = Analysis("heads", "find the attention heads that carry a contrast", Settings, prepare)
main = partial(run_analysis, ANALYSIS)

if __name__ == "__main__":
    main()
