"""`dialoc probes`"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from dialoc.errors import DialocError
from dialoc.experiments import console
from dialoc.experiments.settings import ContrastSettings, Switch

if TYPE_CHECKING:
    from dialoc.experiments.driver import Experiment
    from dialoc.models.sources import ModelSource
    from dialoc.results import Run


@dataclass(frozen=True, kw_only=True)
class Settings(ContrastSettings):
    """Runs DIA-LOC's P1 to P4 (cosine, CKA, logit lens and linear probe), each beside its controls."""

    transfer_to: tuple[str, ...] = ()
    """Also test each contrast's probes on these contrasts, side a for a and b for b."""
    no_store: Switch = False
    """Neither read nor write the activation store."""


def prepare(settings: Settings) -> "Experiment":
    from dialoc.experiments import driver

    if settings.remote and settings.protocol == "paper":
        raise DialocError("The paper's logit lens reads the unembedding's weights, which --remote does not load.")
    every = driver.read_contrasts(list(dict.fromkeys(settings.contrast + settings.transfer_to)), settings.limit)
    by_name = dict(zip(dict.fromkeys(settings.contrast + settings.transfer_to), every, strict=True))
    driver.check_enough(every, 5, "A probe with 5 folds")
    transfers = [
        (x, y) for x in dict.fromkeys(settings.contrast) for y in dict.fromkeys(settings.transfer_to) if x != y
    ]
    for x, y in transfers:
        first, second = by_name[x][0], by_name[y][0]
        if first.lang_a == second.lang_b != first.lang_b == second.lang_a:
            raise DialocError(f"{x} and {y} have their sides in opposite order. Import one with --columns B A.")

    def analyse(source: "ModelSource", run: "Run") -> None:
        import pandas as pd

        from dialoc import probes
        from dialoc.activations import capture

        model, seed = driver.model_for(source, settings), settings.seed
        acts = {
            name: capture(
                model, data, protocol=settings.protocol, store=not settings.no_store, max_tokens=settings.max_tokens
            )
            for name, data in by_name.items()
        }
        run.record["skipped"] = {own.data.name: own.skipped for own in acts.values()}
        curves = []
        for own in [acts[name] for name in dict.fromkeys(settings.contrast)]:
            curves += [
                probes.cosine(own, seed=seed),
                probes.cka(own, seed=seed),
                probes.logit_lens(model, own, seed=seed),
            ]
            curves.append(probes.linear_probe(own, seed=seed))
        run.write_table("probes", pd.concat([each.to_frame() for each in curves]))
        run.write_table("norms", pd.concat([own.to_frame().assign(contrast=own.data.name) for own in acts.values()]))
        if transfers:
            run.write_table(
                "transfer", pd.concat([probes.transfer(acts[x], acts[y], seed=seed).to_frame() for x, y in transfers])
            )

    return driver.Experiment("probes", settings, driver.described(*every), analyse)


def main(arguments: list[str] | None = None) -> None:
    console.execute_experiment("probes", Settings, prepare, arguments)


if __name__ == "__main__":
    main()
