"""`dialoc probes`"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from dialoc.errors import DialocError
from dialoc.protocols import protocol_of
from dialoc.running import inputs
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.command import run_analysis
from dialoc.running.context import Context
from dialoc.running.settings import ContrastSettings, Switch


@dataclass(frozen=True, kw_only=True)
class Settings(ContrastSettings):
    """Runs DIA-LOC's P1 to P4 (cosine, CKA, logit lens and linear probe), each beside its controls."""

    by_content = ContrastSettings.by_content | {"transfer_to"}

    transfer_to: tuple[str, ...] = ()
    """Also test each contrast's probes on these contrasts, side a for a and b for b."""
    no_store: Switch = False
    """Neither read nor write the activation store."""


def prepare(settings: Settings) -> Experiment:
    if settings.remote and not protocol_of(settings.protocol).real_readout:
        raise DialocError("The paper's logit lens reads the unembedding's weights, which --remote does not load.")
    names = list(dict.fromkeys(settings.contrast + settings.transfer_to))
    every = inputs.contrasts_for(settings, names)
    by_name = dict(zip(names, every, strict=True))
    inputs.check_enough(every, 5, "A probe with 5 folds")
    transfers = [
        (x, y) for x in dict.fromkeys(settings.contrast) for y in dict.fromkeys(settings.transfer_to) if x != y
    ]
    for x, y in transfers:
        first, second = by_name[x][0], by_name[y][0]
        if first.lang_a == second.lang_b != first.lang_b == second.lang_a:
            raise DialocError(f"{x} and {y} have their sides in opposite order. Import one with --columns B A.")

    def analyse(context: Context) -> None:
        from dialoc import probes
        from dialoc.activations import capture

        model, run, seed = context.model(), context.run, settings.seed
        options = settings.pick("protocol", "max_tokens", store=not settings.no_store)
        acts = {name: capture(model, contrast, **options) for name, contrast in by_name.items()}
        run.record["skipped"] = {captured.data.name: captured.skipped for captured in acts.values()}
        measures: list[Any] = [probes.cosine, probes.cka, partial(probes.logit_lens, model), probes.linear_probe]
        curves = [measure(acts[name], seed=seed) for name in dict.fromkeys(settings.contrast) for measure in measures]
        run.write_table("probes", *(each.to_frame() for each in curves))
        run.write_table(
            "norms", *(captured.to_frame().assign(contrast=captured.data.name) for captured in acts.values())
        )
        if transfers:
            tested = [probes.transfer(acts[x], acts[y], seed=seed) for x, y in transfers]
            run.write_table("transfer", *(each.to_frame() for each in tested))

    roles = [[by_name[name].name for name in dict.fromkeys(part)] for part in (settings.contrast, settings.transfer_to)]
    return Experiment(settings, every, analyse, inputs={"transfers": roles} if settings.transfer_to else {})


ANALYSIS = Analysis(
    name="probes",
    purpose="cosine, CKA, logit lens and linear probes, beside their controls",
    settings=Settings,
    prepare=prepare,
    view="dialoc.probes.probe_view",
    method_version=6,
)
main = partial(run_analysis, ANALYSIS)

if __name__ == "__main__":
    main()
