"""`dialoc heads`"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Literal

from dialoc.errors import DialocError, check_index, check_positive
from dialoc.protocols import protocol_of
from dialoc.running import inputs
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.command import run_analysis
from dialoc.running.context import Context
from dialoc.running.settings import ContrastSettings, Usable


@dataclass(frozen=True, kw_only=True)
class Settings(ContrastSettings):
    """Runs DIA-LOC's P5: how much a last-layer probe loses when each attention head is ablated."""

    method: Literal["screen", "exact"] | None = None
    """screen (the default) ranks all heads by gradient and ablates the best on held-out pairs. exact (the default
    of --protocol paper) ablates every head."""
    limit: int | None = None
    """Use only the first N pairs: by default 30 are drawn, or 60 for the screen, which holds half of them out."""
    ablation: Literal["zero", "mean"] | None = None
    """By default the mean, or zero under --protocol paper."""
    top: int = 15
    """How many heads the screen ablates exactly."""
    layers: tuple[int, ...] = ()
    """Only these layers."""
    heads: tuple[int, ...] = ()
    """Only these heads of each layer, with --method exact."""

    def unused(self) -> set[str]:
        return {"top"} if self.method == "exact" else set()


def prepare(settings: Settings) -> Experiment:
    from dialoc.contrasts.holdout import hold_out

    protocol = protocol_of(settings.protocol)
    method, ablation = settings.method or protocol.head_method, settings.ablation or protocol.ablation
    halves = 2 if method == "screen" else 1
    settings = replace(settings, method=method, limit=settings.limit or Usable(30 * halves), ablation=ablation)
    check_positive(top=settings.top)
    if settings.remote and method == "screen":
        raise DialocError("The screen needs gradients, which --remote does not give. Use --method exact.")
    if settings.heads and method == "screen":
        raise DialocError("--heads needs --method exact.")
    contrasts = inputs.contrasts_for(settings)
    inputs.check_enough(contrasts, 5 * halves, f"--method {method}, with its 5 folds,")

    def check(context: Context) -> None:
        for layer in settings.layers:
            check_index("layer", layer, context.source.n_layers)
        for head in settings.heads:
            check_index("head", head, context.source.config.get_text_config().num_attention_heads)

    def analyse(context: Context) -> None:
        from dialoc.probes import heads

        model = context.model()
        layers = settings.layers or model.points.layers_with("head")
        options = settings.pick("protocol", "ablation", "seed", "max_tokens")
        if method == "screen":
            effects = [
                heads.screen_heads(model, first, held_out=second, top=settings.top, layers=layers, **options)
                for first, second in hold_out(contrasts, 0.5, settings.seed, by_words=True)
            ]
        else:
            chosen = list(product(layers, settings.heads or range(model.n_heads)))
            effects = [heads.ablate_heads(model, contrast, heads=chosen, **options) for contrast in contrasts]
        context.run.record_results(effects, "skipped")
        context.run.write_table("heads", *(each.to_frame() for each in effects))
        context.run.write_table("clean", *(each.clean_frame() for each in effects))
        if len(effects) > 1:
            context.run.write_table("overlap", heads.head_overlap(effects))

    return Experiment(settings, contrasts, analyse, check)


ANALYSIS = Analysis(
    name="heads",
    purpose="find the attention heads that carry a contrast",
    settings=Settings,
    prepare=prepare,
    view="dialoc.probes.head_view",
    method_version=6,
)
main = partial(run_analysis, ANALYSIS)

if __name__ == "__main__":
    main()
