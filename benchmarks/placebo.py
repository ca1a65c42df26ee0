"""How often each claim is `found` where nothing is there, and where an effect is planted."""

import logging
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import product

import torch
import tyro
from placebos import real
from placebos.noise import KINDS
from placebos.trials import TRIALS

import dialoc

MOST_FALSE, FEWEST_TRUE = 0.1, 0.8


@dataclass
class Settings:
    seeds: int = 40
    first_seed: int = 1000
    """The trials were set up on lower seeds."""
    only: tuple[str, ...] = ()
    """Only the trials whose command begins with one of these."""
    planted: bool = True
    """Also run the sets with a planted effect."""
    model: tuple[str, ...] = ()
    """Real models, which get five kinds of noise as side b. By default the trials run on a small made-up language."""


def on_real_models(settings: Settings, seeds: range) -> list[str]:
    """A cell says in how many of the seeds the claim is found."""
    by_claim, commands = defaultdict(list), [name for name in real.TRIALS if name.startswith(settings.only or "")]
    print(f"| Model | Found, of {len(seeds)} | {' | '.join(KINDS)} | Untested |\n" + "|---" * (len(KINDS) + 3) + "|")
    for name in settings.model:
        model = dialoc.load_model(name)
        for command in commands:
            rows = defaultdict(lambda: defaultdict(list))
            for (kind, make), seed in product(KINDS.items(), seeds):
                for claim, outcome in real.TRIALS[command](model, make(real.PAIRS, seed), seed).items():
                    rows[claim][kind].append(outcome)
                    by_claim[claim].append(outcome)
            for claim, by_kind in rows.items():
                found = [outcomes.count("found") for outcomes in by_kind.values()]
                untested = sum(outcomes.count("untested") for outcomes in by_kind.values())
                print("|", " | ".join(map(str, [name, claim, *found, untested])), "|", flush=True)
    return [claim for claim in real.MUST_FAIL if by_claim[claim].count("found") > MOST_FALSE * len(by_claim[claim])]


def on_made_up_language(settings: Settings, seeds: range) -> list[str]:
    torch.set_num_threads(1)  # the models are too small to share out
    missed = []
    print(f"| Command | Claim | Placebo | Found, of {len(seeds)} | Untested | Planted | Found |\n" + "|---" * 7 + "|")
    for trial in [own for own in TRIALS if own.name.startswith(settings.only or "")]:
        placebo, planted = (
            Counter(outcome for seed in drawn for outcome in trial.outcomes(seed, effect).items())
            for effect, drawn in ((False, seeds), (True, seeds if settings.planted else []))
        )
        for claim in trial.claims:
            false, untested, true = placebo[claim, "found"], placebo[claim, "untested"], planted[claim, "found"]
            cells = [
                f"`{trial.name}`",
                f"`{claim}`",
                trial.placebo,
                false,
                untested,
                trial.planted,
                true if settings.planted else "",
            ]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            if false > MOST_FALSE * len(seeds) or (settings.planted and true < FEWEST_TRUE * len(seeds)):
                missed.append(f"{claim} ({trial.name})")
    return missed


def main(settings: Settings) -> None:
    logging.getLogger("dialoc").setLevel(logging.ERROR)
    seeds = range(settings.first_seed, settings.first_seed + settings.seeds)
    if missed := (on_real_models if settings.model else on_made_up_language)(settings, seeds):
        sys.exit(f"Outside the limits: {', '.join(missed)}")


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
