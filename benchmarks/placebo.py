"""How often each claim is `found` where nothing is there, and where an effect is planted."""

import logging
import sys
from collections import Counter
from dataclasses import dataclass

import torch
import tyro
from placebos.trials import TRIALS

MOST_FALSE, FEWEST_TRUE = 0.1, 0.8


@dataclass
class Settings:
    seeds: int = 40
    first_seed: int = 1000
    """The trials were set up on lower seeds."""
    only: tuple[str, ...] = ()
    """Only the trials whose command begins with one of these."""


def main(settings: Settings) -> None:
    torch.set_num_threads(1)  # the models are too small to share out
    logging.getLogger("dialoc").setLevel(logging.ERROR)
    seeds, missed = range(settings.first_seed, settings.first_seed + settings.seeds), []
    print(f"| Command | Claim | Placebo | Found, of {len(seeds)} | Untested | Planted | Found |\n" + "|---" * 7 + "|")
    for trial in [own for own in TRIALS if own.name.startswith(settings.only or "")]:
        placebo, planted = (
            Counter(outcome for seed in seeds for outcome in trial.outcomes(seed, effect).items())
            for effect in (False, True)
        )
        for claim in trial.claims:
            false, untested, true = placebo[claim, "found"], placebo[claim, "untested"], planted[claim, "found"]
            cells = [f"`{trial.name}`", f"`{claim}`", trial.placebo, false, untested, trial.planted, true]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            if false > MOST_FALSE * len(seeds) or true < FEWEST_TRUE * len(seeds):
                missed.append(f"{claim} ({trial.name})")
    if missed:
        sys.exit(f"Outside the limits: {', '.join(missed)}")


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
